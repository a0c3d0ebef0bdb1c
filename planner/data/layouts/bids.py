"""The BIDS layout, with masks beside the scans or in derivatives/."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset, LabelPart
from siteadapt.planner.data.directories import (
    find_subdirectory,
    get_site_name,
    is_site,
    list_data_directories,
)
from siteadapt.planner.data.filenames import (
    find_mask_words,
    split_rater,
)
from siteadapt.planner.data.label_files import attach_labels, join_structure_name
from siteadapt.planner.data.layouts.detector import LayoutReader
from siteadapt.planner.data.listing import list_scans
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.sequences import attach_sequences, filter_names
from siteadapt.planner.io.formats import get_stem
from siteadapt.planner.runtime.errors import Problem

_SUBJECT = re.compile(r"sub-[a-zA-Z0-9]+")
_SCAN_ENTITY = re.compile("sub|ses|sample|task|acq|ce|trc|stain|rec|dir|run|voi|chunk")
_NON_ANATOMICAL_DIRECTORIES = {"func", "fmap", "dwi", "perf"}
_NATIVE_SPACES = {"orig", "native", "individual", "scanner", "other"}
_MANUAL_PIPELINE = re.compile(r"labels?|manual.*|.*masks?|ground.?truth|gt|annotations?", re.I)
_AUTOMATIC_PIPELINE = re.compile(r".*(prep|surfer|mriqc|synthseg|softseg|siteadapt).*", re.I)


@dataclass(frozen=True)
class _File:
    """A file whose name is split into the `entities` that identify a scan and the other `words`.

    `pipeline` is its directory in derivatives/.
    """

    path: Path
    entities: dict[str, str]
    words: tuple[str, ...]
    pipeline: str | None = None

    @property
    def sequence(self) -> str:
        return "_".join(self.words)

    @property
    def is_mask(self) -> bool:
        if self.pipeline and _MANUAL_PIPELINE.fullmatch(self.pipeline):
            return True
        return bool(find_mask_words(f"0_{self.sequence}")) or "roi" in self.words


def detect_bids(root: Path, reader: LayoutReader) -> Dataset | None:
    """Read a dataset whose sub-* directories hold files that are named after their subject."""
    raw_root = find_subdirectory(root, ["rawdata"]) or root
    subjects = [path for path in list_data_directories(raw_root) if _SUBJECT.fullmatch(path.name)]
    if any(map(is_site, subjects)):
        return None
    files = [file for directory in subjects for file in _list_files(directory)]
    scans = [file for file in files if not file.is_mask]
    if not scans:
        return None
    masks = [file for file in (*files, *_list_derivatives(root)) if file.is_mask]
    sequences = {word for scan in scans for word in scan.words}
    masks = [mask for mask in masks if _is_annotation(mask, sequences)]
    return _build_dataset(root, scans, masks, sequences, reader.selection)


def _build_dataset(
    root: Path, scans: list[_File], masks: list[_File], sequences: set[str], selection: Selection
) -> Dataset:
    named = {frozenset(_find_sequences(mask, sequences)) for mask in masks}
    selected = _select_scans(scans, named, selection.series)
    # Sequences that have masks of their own are separate cases, and otherwise channels.
    has_own_masks = len(named - {frozenset()}) > 1
    groups: dict[tuple[object, ...], list[_File]] = defaultdict(list)
    for scan in selected or scans:
        groups[*scan.entities.items(), has_own_masks and scan.sequence].append(scan)
    unmatched_series = None if selected else selection.series
    cases, warnings = _build_cases(get_site_name(root), list(groups.values()), unmatched_series)
    case_names, scans_by_subject = {}, defaultdict(list)
    for case, (first, *_) in zip(cases, groups.values(), strict=True):
        case_names[first.path] = case.name
        scans_by_subject[first.entities["sub"]].append(first)
    if omitted := sorted({scan.entities["sub"] for scan in scans} - scans_by_subject.keys()):
        cause = f"is skipped with {len(omitted) - 1} other subject(s), which lack the sequences"
        warnings.append(
            Problem(str(root / f"sub-{omitted[0]}"), cause, "Pick others with --series")
        )

    parts: dict[str, list[LabelPart]] = defaultdict(list)
    problems = []
    has_pipelines = len({mask.pipeline for mask in masks}) > 1
    for mask in masks:
        words = _find_sequences(mask, sequences) if has_own_masks else set()
        owners = _find_owners(mask, scans_by_subject[mask.entities["sub"]], words)
        names = [case_names[scan.path] for scan in owners]
        if len(names) == 1:
            parts[names[0]].append(_parse_mask(mask, sequences, has_pipelines))
        elif names:
            cause = f"may belong to any of {', '.join(names)}"
            problems.append(Problem(str(mask.path), cause, "Pick one with --series"))
        elif not selection.series:
            remedy = "Give it the entities of its scan, or add that scan"
            problems.append(Problem(str(mask.path), "is a label without an image", remedy))
    cases, label_warnings = attach_labels(cases, parts, selection)
    return Dataset(
        root, tuple(cases), label_problems=tuple(problems), warnings=(*warnings, *label_warnings)
    )


def _list_files(directory: Path, pipeline: str | None = None) -> Iterator[_File]:
    for paths in list_scans(directory, nested=True, by_name=True).values():
        for path in filter(lambda path: _SUBJECT.match(path.name) and path.is_file(), paths):
            entities, words = {}, []
            for word in get_stem(path).split("_"):
                key, _, value = word.partition("-")
                if value and _SCAN_ENTITY.fullmatch(key):
                    entities[key] = value
                else:
                    words.append(word)
            yield _File(path, entities, tuple(words), pipeline)


def _list_derivatives(root: Path) -> list[_File]:
    """Return the files of the manual pipelines or, without any, of all but preprocessing ones."""
    derivatives = find_subdirectory(root, ["derivatives"])
    files: list[_File] = []
    for directory in list_data_directories(derivatives) if derivatives else ():
        if not _AUTOMATIC_PIPELINE.fullmatch(directory.name):
            pipeline = None if _SUBJECT.fullmatch(directory.name) else directory.name
            files += _list_files(directory, pipeline)
    return [file for file in files if _MANUAL_PIPELINE.fullmatch(file.pipeline or "")] or files


def _is_annotation(mask: _File, sequences: set[str]) -> bool:
    """Exclude the brain masks, probability maps and template spaces that pipelines write."""
    spaces = {word.removeprefix("space-") for word in mask.words if word.startswith("space-")}
    is_derived = not {"desc-brain", "probseg", "softseg", "defacemask"}.isdisjoint(mask.words)
    return spaces <= _NATIVE_SPACES | sequences and not is_derived


def _find_sequences(mask: _File, sequences: set[str]) -> set[str]:
    """Return the words of a mask's name that identify its scan, such as T2w."""
    return sequences.intersection(word.removeprefix("space-") for word in mask.words)


def _select_scans(
    scans: list[_File], named: Set[frozenset[str]], series: re.Pattern[str] | None
) -> list[_File]:
    """Keep the sequences that `series` matches, else those `named` by masks, else anatomy."""
    if series:
        names = {scan.path: get_stem(scan.path).partition("_")[2] for scan in scans}
        matched = set(filter_names({scan.sequence for scan in scans}, series))
        selected = [scan for scan in scans if scan.sequence in matched]
        return selected or [scan for scan in scans if series.search(names[scan.path])]
    if named and all(named):
        return [scan for scan in scans if any(words <= set(scan.words) for words in named)]
    return [s for s in scans if s.path.parent.name not in _NON_ANATOMICAL_DIRECTORIES]


def _build_cases(
    site: str, groups: Sequence[Sequence[_File]], series: re.Pattern[str] | None
) -> tuple[list[Case], list[Problem]]:
    """Return a case for each group of scans, and warnings."""
    candidates = []
    for group in groups:
        scans = {scan.sequence: scan.path for scan in group}
        name = "_".join(f"{key}-{value}" for key, value in group[0].entities.items())
        cause = "has the same name as another scan of its subject"
        conflict = Problem(str(group[0].path), cause, "List the scans in a manifest")
        problems = (conflict,) if len(scans) < len(group) else ()
        candidates.append((Case(site, name, (group[0].path,), None, "", problems), scans))
    cases, warnings = attach_sequences(candidates, series)
    return [c if c.images[1:] else replace(c, name=get_stem(c.images[0])) for c in cases], warnings


def _find_owners(mask: _File, scans: Sequence[_File], words: Set[str]) -> list[_File]:
    """Return the scans that have the entities of `mask` and `words`, preferring an exact match."""
    owners = [
        scan
        for scan in scans
        if mask.entities.items() <= scan.entities.items() and words <= set(scan.words)
    ]
    return [scan for scan in owners if scan.entities == mask.entities] or owners


def _parse_mask(mask: _File, sequences: set[str], has_pipelines: bool) -> LabelPart:
    words = [word for word in mask.words if word not in sequences and not word.startswith("space-")]
    if has_pipelines and mask.pipeline:
        words.append(mask.pipeline)
    rater, text = split_rater("/".join(word.removeprefix("desc-") for word in words))
    return LabelPart(mask.path, join_structure_name(text.split("/")), rater)
