"""Match all cases to one channel order and one set of label values: a model's, or their own.

A contradiction becomes a problem of its cases, so that loading them fails.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.labels import BINARY_FOREGROUNDS, Labels, Structure
from siteadapt.planner.data.name_matching import (
    count_specific_names,
    find_channel_order,
    is_generic_name,
    normalise_name,
)
from siteadapt.planner.data.named_masks import resolve_named_masks
from siteadapt.planner.data.sequences import describe_sequences, select_sequences
from siteadapt.planner.data.structure_matching import (
    choose_free_value,
    match_structures,
    merge_declarations,
)
from siteadapt.planner.io.segments import read_segment_names
from siteadapt.planner.runtime.errors import InputError, Problem

_RENAME_REMEDY = (
    "Give one structure one name in dataset.json and in the segment headers. If the structures "
    "differ, declare all of them in dataset.json"
)


def match_cases(dataset: Dataset, *, with_labels: bool) -> Dataset:
    """Match the cases with each other, unless they are `is_matched` already."""
    if dataset.is_matched:
        return dataset
    dataset = inherit_declarations(dataset)
    declared = [dataset.channel_names, *(case.channel_names for case in dataset.cases)]
    if names := max(filter(None, declared), key=count_specific_names, default=None):
        dataset = replace(match_channels(dataset, names, "other cases have"), channel_names=names)
    return replace(match_labels(dataset) if with_labels else dataset, is_matched=True)


def inherit_declarations(dataset: Dataset) -> Dataset:
    """Copy the dataset's channel names and labels to its cases, if none has its own."""
    if dataset.is_matched:
        return dataset
    cases = dataset.cases
    if not any(case.channel_names for case in cases):
        cases = tuple(replace(case, channel_names=dataset.channel_names) for case in cases)
    if not any(case.declared_labels for case in cases) and not dataset.has_instances:
        cases = tuple(replace(case, declared_labels=dataset.labels) for case in cases)
    return replace(dataset, cases=cases)


def match_channels(dataset: Dataset, expected: Sequence[str], context: str) -> Dataset:
    """Set each case's `channel_order`. `context` introduces `expected` in a message."""
    cases = []
    for case in dataset.cases:
        case = select_sequences(case, expected)
        actual, order = case.channel_names or (), None
        if len(actual) == len(expected):
            order = find_channel_order(actual, expected)
            is_contradiction = order is None
        else:  # one name may denote a colour image, so the loaded channels decide
            is_contradiction = min(count_specific_names(actual), count_specific_names(expected)) > 0
        if is_contradiction:
            problem = Problem(
                case.site,
                f"has the channels [{', '.join(actual)}], but {context} [{', '.join(expected)}]",
                "Provide those channels, under those names in dataset.json or the manifest",
            )
            if case.has_inferred_channels:
                problem = describe_sequences(case, f"{context} [{', '.join(expected)}]")
            case = replace(case, problems=tuple(dict.fromkeys((*case.problems, problem))))
        is_reordered = order is not None and order != tuple(sorted(order))
        cases.append(replace(case, channel_order=order if is_reordered else None))
    return replace(dataset, cases=tuple(cases))


def match_labels(
    dataset: Dataset, expected: Labels | None = None, context: str = "the model has"
) -> Dataset:
    """Set each case's `value_map` and the dataset's `labels`. This opens the label headers.

    Without `expected`, the labels are the union of what the cases declare. `labels.ignore` is set
    if any case has an ignore value.
    """
    dataset = resolve_named_masks(dataset, expected)
    if expected.instances if expected else dataset.has_instances:
        cases = tuple(map(_map_background, dataset.cases))
        return replace(dataset, cases=cases, labels=expected or dataset.labels)
    stored = {case: _read_stored_labels(case) for case in dataset.cases if case.label}
    counts = Counter(item.labels for item in stored.values() if item.labels)
    declarations = sorted(
        counts, key=lambda d: (-count_specific_names(d.names), -len(d.names), -counts[d])
    )
    labels = expected
    if labels is None:
        site_declarations = (case.declared_labels for case in stored)
        first = dataset.labels or next(filter(None, [*site_declarations, *declarations]), None)
        labels, context = first and merge_declarations(first, declarations), "other cases have"
    if labels is None:
        return dataset
    if labels.ignore is None and (ignores := [d.ignore for d in declarations if d.ignore]):
        labels = replace(labels, ignore=choose_free_value(ignores[0], labels))
    matcher = _LabelMatcher(stored, declarations, labels, context, is_pooled=expected is None)
    cases = tuple(matcher.match_case(case) if case.label else case for case in dataset.cases)
    is_informative = any(case.value_map or case.declared_labels for case in cases)
    if not (expected or is_informative or count_specific_names(labels.names)):
        return dataset  # generated segment names add nothing to the values
    warnings = tuple(dict.fromkeys((*dataset.warnings, *matcher.list_warnings())))
    return replace(dataset, cases=cases, labels=labels, warnings=warnings)


def is_renumbered(case: Case, labels: Labels) -> bool:
    """Whether a matched case stores one of several classes under another value than `labels`."""
    return len(labels.values) > 2 and (
        case.has_arbitrary_values
        or any(
            new in labels.values[1:] and labels.swap_background(new) != stored
            for stored, new in case.value_map
        )
    )


def describe_matching(*datasets: Dataset) -> dict[str, object]:
    """Return the entry of a request for what matching changes. It is absent if nothing changes."""
    maps = [(case.channel_order, case.value_map) for dataset in datasets for case in dataset.cases]
    return {"channel and structure names": maps} if any(map(any, maps)) else {}


@dataclass(frozen=True)
class _StoredLabels:
    """The labels that a file declares: those of its site's dataset.json, or else of its header.

    `values` maps the file's values to those of `labels`. `extra_names` are the segments that the
    site's dataset.json lacks.
    """

    labels: Labels | None = None
    values: tuple[tuple[int, int], ...] = ()
    extra_names: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()


def _read_stored_labels(case: Case) -> _StoredLabels:
    assert case.label is not None
    declared = case.declared_labels
    try:
        names = read_segment_names(case.label) if case.segment_values is None else {}
    except InputError:  # loading the label reports it
        names = {}
    # Slicer's "Grow from seeds" needs a segment for the background.
    backgrounds = {v: 0 for v, name in names.items() if normalise_name(name) == "background"}
    header = _parse_segments({v: name for v, name in names.items() if v not in backgrounds})
    if header is None or declared is None:
        labels = declared or header
        if labels is None:
            return _StoredLabels()
        known = (*labels.values, *filter(None, [labels.ignore]))
        values = {labels.swap_background(value): value for value in known} | backgrounds
        return _StoredLabels(labels, tuple(values.items()))
    match = match_structures(header, declared)
    values = {0: 0} | backgrounds | match.values
    if declared.ignore and declared.ignore not in values:
        values[declared.ignore] = declared.ignore
    if header.ignore and declared.ignore:
        values[header.ignore] = declared.ignore
    extra = tuple(item.name for item in match.extra if not is_generic_name(item.name))
    problem = _describe_contradiction(str(case.label), header, "its dataset.json has", declared)
    problems = (problem,) if match.is_contradiction else ()
    return _StoredLabels(declared, tuple(values.items()), extra, problems)


def _parse_segments(names: dict[int, str]) -> Labels | None:
    """Return a structure for each segment name. Segments with one name are one structure."""
    values_by_name = defaultdict(list)
    for value, name in sorted(names.items()):
        values_by_name[normalise_name(name) or str(value)].append(value)
    ignore = values_by_name.pop("ignore", [None])[0]
    structures = tuple(
        Structure(names[values[0]] or key, tuple(values), values[0])
        for key, values in values_by_name.items()
        if values[0]
    )
    return Labels(structures, ignore=ignore) if structures else None


class _LabelMatcher:
    """Matches each case's labels with `labels`, and detects ambiguities among the cases."""

    def __init__(
        self,
        stored: dict[Case, _StoredLabels],
        declarations: Sequence[Labels],
        labels: Labels,
        context: str,
        *,
        is_pooled: bool,
    ) -> None:
        self._stored, self._labels, self._owner = stored, labels, context
        self._is_pooled = is_pooled
        self._matches = {d: match_structures(d, labels, declarations) for d in declarations}
        self._indices_by_site: dict[str, set[int]] = defaultdict(set)
        for case, item in stored.items():
            if item.labels:
                self._indices_by_site[case.site].update(self._matches[item.labels].pairs.values())
        self._site_counts = Counter(chain.from_iterable(self._indices_by_site.values()))
        compute_value_map = cache(self._compute_value_map)
        self._mapped = {
            case: replace(case, value_map=compute_value_map(item, bool(case.declared_labels)))
            for case, item in stored.items()
        }
        self._renumbered = {c.site: c for c in self._mapped.values() if is_renumbered(c, labels)}
        self._inconsistent_names = self._find_inconsistent_names()

    def match_case(self, case: Case) -> Case:
        stored = self._stored[case]
        unannotated = self._find_unannotated_structures(case)
        problems = (*stored.problems, *self._find_problems(case, stored.labels))
        return _add_problems(
            replace(self._mapped[case], unannotated_structures=unannotated), problems
        )

    def list_warnings(self) -> Iterator[Problem]:
        for case, stored in self._stored.items():
            if stored.labels is None or self._matches[stored.labels].is_contradiction:
                continue
            match = self._matches[stored.labels]
            extra = [
                *stored.extra_names,
                *(s.name for s in match.extra if match.values.get(s.value) == 0),
            ]
            if extra:
                cause = f"has the extra structures {', '.join(extra)}, which count as background"
                yield Problem(case.site, cause, "If one is a synonym, correct its name")
            if missing := self._find_unannotated_structures(case):
                cause = f"does not declare {', '.join(missing)}, which is not scored at that site"
                yield Problem(case.site, cause, "If it was annotated, add it to dataset.json")

    def _find_unannotated_structures(self, case: Case) -> tuple[str, ...]:
        declared = case.declared_labels
        if declared is None or declared.regions != self._labels.regions:
            return ()
        return tuple(item.name for item in self._matches[declared].missing)

    def _compute_value_map(
        self, stored: _StoredLabels, is_declared: bool
    ) -> tuple[tuple[int, int], ...]:
        labels = self._labels
        if stored.labels is None:
            return _swap_values(labels.background)
        new_values = {0: 0} | self._matches[stored.labels].values
        if stored.labels.ignore and labels.ignore:
            new_values[stored.labels.ignore] = labels.ignore
        values = {old: new_values[value] for old, value in stored.values if value in new_values}
        # An unmatched value must not be read as the class that has the same value in `labels`.
        unknown = set(labels.values) if is_declared else {old for old, _ in stored.values}
        unknown = unknown & set(labels.values) - values.keys()
        if labels.is_binary_mask and stored.labels.is_binary_mask:
            unknown -= BINARY_FOREGROUNDS
        start = max(255, *labels.values, *values, labels.ignore or 0) + 1
        values |= {old: new for new, old in enumerate(sorted(unknown), start)}
        return tuple(sorted((old, new) for old, new in values.items() if old != new))

    def _find_inconsistent_names(self) -> set[str]:
        """Return the names that pairing by value would assign to several structures."""
        matched_indices = defaultdict(set)
        for declaration, match in self._matches.items():
            for index, name in enumerate(declaration.names):
                if not is_generic_name(name):
                    matched_indices[normalise_name(name)].add(match.pairs.get(index))
        return {name for name, indices in matched_indices.items() if len(indices) > 1}

    def _find_problems(self, case: Case, actual: Labels | None) -> Iterator[Problem]:
        location = case.site if case.declared_labels else str(case.label)
        if actual is None:
            other = self._renumbered.get(case.site)
            if self._is_pooled:
                other = other or next(iter(self._renumbered.values()), None)
            if other:
                yield Problem(
                    location,
                    f"has no structure names, and its values are ambiguous because {other.label} "
                    f"does not use the values {self._labels.describe()}",
                    "Declare the values of its site in a dataset.json",
                )
        elif self._matches[actual].is_contradiction:
            yield _describe_contradiction(location, actual, self._owner, self._labels)
        elif not self._has_shared_structure(case.site):
            cause = f"has the structures {actual.describe()}, and none in common with "
            others = "the other sites" if self._is_pooled else self._labels.describe()
            yield Problem(case.site, cause + others, _RENAME_REMEDY)
        elif names := [n for n in actual.names if normalise_name(n) in self._inconsistent_names]:
            yield Problem(
                location,
                f"gives {', '.join(names)} another value than other cases do, and {self._owner} "
                f"no names to match them with: {self._labels.describe()}",
                "Give each structure the same value in all label files",
            )

    def _has_shared_structure(self, site: str) -> bool:
        """Whether `site` has a structure of the expected labels or, if pooled, of another site."""
        min_site_count = 2 if self._is_pooled and len(self._indices_by_site) > 1 else 1
        return any(self._site_counts[i] >= min_site_count for i in self._indices_by_site[site])


def _map_background(case: Case) -> Case:
    background = case.declared_labels.background if case.declared_labels else 0
    return replace(case, value_map=_swap_values(background))


def _swap_values(background: int) -> tuple[tuple[int, int], ...]:
    return ((0, background), (background, 0)) if background else ()


def _add_problems(case: Case, problems: tuple[Problem, ...]) -> Case:
    return replace(case, label_problems=tuple(dict.fromkeys(case.label_problems + problems)))


def _describe_contradiction(
    location: str, actual: Labels, context: str, expected: Labels
) -> Problem:
    cause = f"has the structures {actual.describe()}, but {context} {expected.describe()}"
    return Problem(location, cause, _RENAME_REMEDY)
