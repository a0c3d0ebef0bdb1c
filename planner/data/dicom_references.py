"""Attach DICOM SEG and RTSTRUCT files to the cases whose series they refer to."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset, LabelPart
from siteadapt.planner.data.dicom_series import (
    is_undecided,
    list_case_candidates,
    restrict_candidates,
)
from siteadapt.planner.data.listing import is_output_directory
from siteadapt.planner.data.name_matching import compute_structure_key
from siteadapt.planner.io.dicom_index import Header, Series, read_headers
from siteadapt.planner.io.dicom_labels import References, open_dicom_label
from siteadapt.planner.io.formats import DICOM, detect_format, get_stem
from siteadapt.planner.runtime.errors import InputError, Problem


@dataclass(frozen=True, eq=False)
class _Label:
    header: Header
    structure_keys: frozenset[str]
    references: References
    is_unedited_output: bool

    @property
    def path(self) -> Path:
        return self.header.path

    def rank_reference(self, series: Series) -> int:
        """Return 2 if it refers to `series`, 1 if only to its frame of reference, and else 0."""
        instances = self.references.instances
        if series.first.series_uid in self.references.series or (
            instances and any(header.instance_uid in instances for header in series.headers)
        ):
            return 2
        return int(series.first.frame_of_reference_uid in self.references.frames_of_reference)


def attach_dicom_labels(dataset: Dataset, roots: Sequence[Path], rater: str | None) -> Dataset:
    """Give each case the labels below `roots` that refer to it, and let them choose its series.

    A label that has the case's name, or that a manifest lists for it, takes precedence.
    """
    candidates = [list_case_candidates(case) for case in dataset.cases]
    problems: list[Problem] = []

    @cache
    def read_label(header: Header) -> _Label | None:
        try:
            label = open_dicom_label(header.path)
        except InputError as error:
            problems.extend(error.problems)
            return None
        keys = frozenset(map(compute_structure_key, label.names.values()))
        return _Label(header, keys, label.references, label.is_unedited_output)

    def read_labels(path: Path | None) -> list[_Label]:
        headers = read_headers(path) if path and detect_format(path) == DICOM else []
        return [label for h in headers if h.kind == "label" and (label := read_label(h))]

    has_volumes = any(series.first.has_position for group in candidates for series in group)
    found = [
        label
        for root in roots
        if has_volumes
        for label in _exclude_outputs(root, read_labels(root))
    ]
    index = _ReferenceIndex(candidates)
    referring = defaultdict(list)
    for label in found:
        for case_index in index.find_cases(label):
            referring[case_index].append(label)

    cases, attached = [], set[Path]()
    for case_index, (case, series) in enumerate(zip(dataset.cases, candidates, strict=True)):
        named = read_labels(case.label) if series else []
        labels = [item for item in named if _belongs_to_case(item, case, series, case_index, index)]
        if not (labels or case.is_listed or (case.label and not named)):
            labels = referring[case_index]
        if labels:
            attached.update(path for label in labels for path in (label.path, *label.path.parents))
            case = _attach_labels(case, labels, series, rater)
        elif named and not case.is_listed and all(map(index.find_cases, named)):
            case = replace(case, label=None, label_parts=(), label_problems=())
        elif named:
            case = replace(case, label_problems=(_describe_foreign_label(named[0], case),))
        cases.append(case)
    remaining = [p for p in dataset.label_problems if Path(p.subject) not in attached]
    return replace(dataset, cases=tuple(cases), label_problems=(*remaining, *problems))


class _ReferenceIndex:
    """Finds the cases that a label refers to, without a search through all series."""

    def __init__(self, candidates: Sequence[Sequence[Series]]) -> None:
        self._cases: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._patient_cases: dict[str, set[int]] = defaultdict(set)
        for index, group in enumerate(candidates):
            for series in group:
                first = series.first
                self._patient_cases[first.patient_id].add(index)
                self._cases["series", first.series_uid].add(index)
                self._cases["frame", first.frame_of_reference_uid].add(index)
                for header in series.headers:
                    self._cases["instance", header.instance_uid].add(index)

    def find_cases(self, label: _Label) -> set[int]:
        """Return the indices of the cases that match the most specific kind of reference."""
        references = label.references
        for kind, uids in (
            ("series", references.series),
            ("instance", references.instances),
            ("frame", references.frames_of_reference),
        ):
            indices = {index for uid in uids for index in self._cases.get((kind, uid), ())}
            # Anonymisers may give several patients one UID.
            own = indices & self._patient_cases.get(label.header.patient_id, set())
            if own or (indices and kind != "frame"):
                return own or indices
        return set()


def _exclude_outputs(root: Path, labels: list[_Label]) -> Iterator[_Label]:
    """Yield the labels that are not in the output directory of a command."""
    for label in labels:
        directories = label.path.parents[: len(label.path.relative_to(root).parts) - 1]
        if not any(map(is_output_directory, directories)):
            yield label


def _belongs_to_case(
    label: _Label, case: Case, candidates: Sequence[Series], case_index: int, index: _ReferenceIndex
) -> bool:
    """Whether the references of a label that is named after `case`, or listed for it, agree."""
    if not candidates or label.references == References(frozenset(), frozenset(), frozenset()):
        return True
    if indices := index.find_cases(label):
        return case_index in indices
    return case.is_listed or any(map(label.rank_reference, candidates))


def _describe_foreign_label(label: _Label, case: Case) -> Problem:
    return Problem(
        str(label.path),
        f"refers to another series and frame of reference than {case.name} has",
        "Add the series on which it was drawn. If anonymisation changed the UIDs, list the scan "
        "and the label in one row of a manifest",
    )


def _attach_labels(
    case: Case, labels: Sequence[_Label], candidates: Sequence[Series], rater: str | None
) -> Case:
    labels = list({item.header.instance_uid or item.path: item for item in labels[::-1]}.values())
    if rater:
        labels = [label for label in labels if _is_by_rater(label, rater)] or labels
    # An export may also hold predictions that were sent to the archive.
    labels = [label for label in labels if not label.is_unedited_output] or labels
    if candidates:
        max_rank = max(label.rank_reference(series) for label in labels for series in candidates)
        labels = [
            label for label in labels if max(map(label.rank_reference, candidates)) == max_rank
        ]
        if is_undecided(case):
            matches = [
                series
                for series in candidates
                if any(label.rank_reference(series) == max_rank for label in labels)
            ]
            case = restrict_candidates(case, matches)
    paths = sorted(label.path for label in labels)
    # Discovery may have told raters apart by the files' names.
    if {part.path for part in case.label_parts if part.rater} == set(paths):
        return case
    problems = []
    counts = Counter(key for label in labels for key in label.structure_keys)
    if max(counts.values(), default=0) > 1:
        problems.append(
            Problem(
                str(paths[0]),
                f"has the same structures for {case.name} as {', '.join(map(str, paths[1:]))}",
                "Choose one with --rater TEXT, where TEXT is part of its name, its directory's "
                "name or its series description, or list it in a manifest",
            )
        )
    parts = tuple(map(LabelPart, paths)) if len(paths) > 1 else ()
    return replace(case, label=paths[0], label_parts=parts, label_problems=tuple(problems))


def _is_by_rater(label: _Label, rater: str) -> bool:
    names = (get_stem(label.path), label.path.parent.name, label.header.description)
    return any(rater.casefold() in name.casefold() for name in names)
