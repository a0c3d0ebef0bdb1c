"""Turn named, possibly overlapping masks into classes or regions, the same for all cases.

The masks are a file per structure, Slicer's layers, or the segments of a DICOM object.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cache
from itertools import count
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset, LabelPart
from siteadapt.planner.data.label_parts import (
    NonBinaryMaskError,
    group_by_rater,
    list_part_segments,
    overlay_masks,
    read_binary_mask,
)
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.data.loading import make_image_reader
from siteadapt.planner.data.name_matching import (
    compute_structure_key,
    count_specific_names,
    normalise_name,
)
from siteadapt.planner.data.nesting import Intersections, Pair, find_conflicts, find_nested_pairs
from siteadapt.planner.data.selection import STRUCTURES_SYNTAX, StructureRequest
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.io.segments import ImageReader, Segment, is_label_map, list_segments
from siteadapt.planner.runtime.errors import InputError, Problem, collect_problems
from siteadapt.planner.runtime.limits import MAX_CLASSES
from siteadapt.planner.runtime.progress import track_progress

_MIN_NAME_SIMILARITY = 0.8
_DISTINCTION = r"\d+|left$|right$"  # rib_left_1 is neither rib_left_2 nor rib_right_1
_MAX_LISTED_NAMES = 30
_PICK_REMEDY = f"Pick the structures by name, with any other spellings, as in {STRUCTURES_SYNTAX}"


@dataclass
class _CaseMasks:
    """What is known of one case. `indices` maps a segment's name to the index of its structure."""

    case: Case
    numbers: dict[str, int | None]
    indices: dict[str, int] = field(default_factory=dict)
    intersections: list[Intersections] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def has_values(self, values: dict[int, int]) -> bool:
        """Return whether the file itself numbers its structures with `values`."""
        return all(values.get(i) in (None, self.numbers[name]) for name, i in self.indices.items())


def resolve_named_masks(dataset: Dataset, expected: Labels | None = None) -> Dataset:
    """Set `segment_values` and `declared_labels` of the cases whose labels are named masks.

    The structures are those of `--structures`, else those that `expected` or a dataset.json
    names, else all. The voxels are read if a case has several, to find how they overlap.
    """
    dataset = replace(dataset, cases=tuple(map(_split_label_map, dataset.cases)))
    declarations = (case.declared_labels for case in dataset.cases if case.label)
    reference = expected or dataset.labels or next(filter(None, declarations), None)
    requests = next((case.structures for case in dataset.cases if case.structures), ())
    if has_instances := expected.instances if expected else dataset.has_instances:
        dataset = replace(dataset, cases=tuple(map(_refuse_instance_votes, dataset.cases)))
    items = _list_named_cases(dataset.cases, reference)
    if not items:
        return _warn_of_unnamed_labels(dataset) if requests else dataset
    if has_instances:
        return _replace_cases(dataset, items, [_number_instances(item, requests) for item in items])
    if is_requested := bool(requests):
        dataset = replace(dataset, labels=None)
    requests = requests or _choose_structures(items, reference)
    find_index = cache(lambda name: _find_request(requests, name))
    for item in items:
        item.indices = {name: i for name in item.numbers if (i := find_index(name)) is not None}
    if not _check_names(items, requests, is_requested or reference is not None):
        return _replace_cases(dataset, items, [item.case for item in items])
    if len(requests) > 1:
        for item in track_progress(items, "Reading masks"):
            with collect_problems(item.problems):
                _measure_intersections(item, is_requested)
    names = {index: request.name for index, request in enumerate(requests)}
    if not is_requested:
        names = _drop_empty_structures(names, items, reference)
    values = _assign_values(names, items, reference, is_requested)
    cases = [
        replace(
            case, has_arbitrary_values=not (is_requested or reference or item.has_values(values))
        )
        for item, case in zip(items, _declare_structures(items, names, values), strict=True)
    ]
    return _replace_cases(dataset, items, cases)


def _warn_of_unnamed_labels(dataset: Dataset) -> Dataset:
    if all(case.segment_values is not None or not case.label for case in dataset.cases):
        return dataset
    warning = Problem(
        str(dataset.root),
        "has labels without structure names, so --structures does not apply to them",
        "Name their values in a dataset.json, or as in --structures liver=1,spleen=2",
    )
    return replace(dataset, warnings=tuple(dict.fromkeys((*dataset.warnings, warning))))


def _split_label_map(case: Case) -> Case:
    """Give a label map a part for each named value, so that --structures can pick among them."""
    if not (case.structures and case.label) or case.segment_values is not None:
        return case
    if labels := case.declared_labels:
        values = {s.name: tuple(map(labels.swap_background, s.members)) for s in labels.structures}
        if labels.ignore:
            values["ignore"] = (labels.swap_background(labels.ignore),)
    else:
        names = [name for item in case.structures for name in (item.name, *item.aliases)]
        values = {name: (int(name),) for name in names if name.isdecimal()}
    groups = group_by_rater(case)
    with suppress(InputError):  # loading the label reports it
        if values and not any(group[1:] or list_segments(group[0].path) for group in groups):
            parts = (
                LabelPart(g[0].path, n, g[0].rater, v) for g in groups for n, v in values.items()
            )
            return replace(case, label_parts=tuple(parts))
    return case


def _list_named_cases(cases: Sequence[Case], reference: Labels | None) -> list[_CaseMasks]:
    """Return the unresolved cases with named masks, except at sites that label maps serve."""
    items_by_site, is_needed = defaultdict(list), False
    for case in cases:
        if not case.label or case.segment_values is not None:
            continue
        with suppress(InputError):  # loading the label reports it
            segments = [s for parts in group_by_rater(case) for _, s in list_part_segments(parts)]
            if segments:
                item = _CaseMasks(case, {segment.name: segment.number for segment in segments})
                items_by_site[case.site].append(item)
                is_needed = is_needed or bool(case.structures) or not is_label_map(case.label)
    items = []
    for site_items in items_by_site.values():
        if not _has_only_label_maps(site_items, reference):
            items += site_items
    return items if is_needed or any(item.case.label_parts for item in items) else []


def _has_only_label_maps(items: Sequence[_CaseMasks], reference: Labels | None) -> bool:
    """Return whether each label is one file, whose name may denote anything, as `drawn.nii` does.

    Such a name counts only if the file is binary and a structure of that name is expected.
    """
    groups = [group for item in items for group in group_by_rater(item.case)]
    parts = [group[0] for group in groups]
    if any(group[1:] for group in groups) or any(
        part.values or not part.structure or list_segments(part.path) for part in parts
    ):
        return False
    requests = items[0].case.structures or list(
        map(StructureRequest, reference.names if reference else ())
    )
    if all(_find_request(requests, part.structure or "") is None for part in parts):
        return True
    try:
        for part in parts:
            read_binary_mask(part.path)
    except InputError as error:
        return isinstance(error, NonBinaryMaskError)
    return False


def _replace_cases(dataset: Dataset, items: Sequence[_CaseMasks], cases: Sequence[Case]) -> Dataset:
    resolved = {
        id(item.case): replace(case, label_problems=(*case.label_problems, *item.problems))
        for item, case in zip(items, cases, strict=True)
    }
    warnings = {warning.cause: warning for item in items[::-1] for warning in item.warnings}
    return replace(
        dataset,
        cases=tuple(resolved.get(id(case), case) for case in dataset.cases),
        warnings=(*dataset.warnings, *warnings.values()),
    )


def _refuse_instance_votes(case: Case) -> Case:
    if not case.label or len(group_by_rater(case)) == 1:
        return case
    cause = "has instance ids by several raters, which have no majority"
    problem = Problem(str(case.label), cause, "Pick one rater with --rater")
    return replace(case, label_problems=(*case.label_problems, problem))


def _number_instances(item: _CaseMasks, requests: Sequence[StructureRequest]) -> Case:
    names = [
        name
        for name in item.numbers
        if not _is_reserved(name) and (not requests or _find_request(requests, name) is not None)
    ]
    return replace(item.case, segment_values=tuple(zip(names, count(1))))


def _is_reserved(name: str) -> bool:
    return normalise_name(name) in ("background", "ignore")


def _find_request(requests: Sequence[StructureRequest], name: str) -> int | None:
    return next((i for i, request in enumerate(requests) if request.matches_name(name)), None)


def _choose_structures(
    items: Sequence[_CaseMasks], reference: Labels | None
) -> tuple[StructureRequest, ...]:
    """Return the structures that `reference` names or, if its names are generic, all."""
    numbers: dict[str, tuple[int, str]] = {}
    for item in items:
        for name, number in item.numbers.items():
            if not _is_reserved(name):
                numbers.setdefault(compute_structure_key(name), (number or 0, name))
    names = [name for _, name in sorted(numbers.values(), key=lambda x: (x[0], x[1].casefold()))]
    if reference and count_specific_names(reference.names) == len(reference.names):
        known = [name for name in reference.names if compute_structure_key(name) in numbers]
        if known or count_specific_names(names) == len(names):
            names = known or list(reference.names)
    return tuple(map(StructureRequest, names))


def _check_names(
    items: Sequence[_CaseMasks], requests: Sequence[StructureRequest], is_selected: bool
) -> bool:
    """Report the structures that a case lacks, and return whether the masks can be read."""
    if len(requests) > MAX_CLASSES:
        cause = f"has {len(requests)} structure names, more than the limit of {MAX_CLASSES}"
        remedy = f"If each mask is one object, pass --task instance. Otherwise: {_PICK_REMEDY}"
        for item in items:
            item.problems.append(Problem(items[0].case.site, cause, remedy))
        return False
    for index, request in enumerate(requests):
        lacking = [item for item in items if index not in item.indices.values()]
        # A name that occurs beside the structure denotes something else.
        distinct = {n for item in items if index in item.indices.values() for n in item.numbers}
        sites = {item.case.site for item in items if index in item.indices.values()}
        for item in lacking:
            unused = [n for n in item.numbers if n not in item.indices and not _is_reserved(n)]
            # Without a selection, two spellings of one structure would become two classes.
            candidates = unused if is_selected else item.numbers
            similar = [n for n in candidates if n not in distinct and _is_similar(n, request.name)]
            problem = Problem(
                str(item.case.label),
                f"has no structure named {request.name}, but has "
                + _format_names(similar or item.numbers),
                _PICK_REMEDY,
            )
            if similar or (unused and not item.indices) or len(lacking) == len(items):
                item.problems.append(problem)
            elif item.case.site in sites:  # otherwise it is not annotated there
                cause = f"has no structure named {request.name}, which counts as empty"
                if len(lacking) > 1:
                    cause += f", as in {len(lacking) - 1} other label(s)"
                item.warnings.append(replace(problem, cause=cause))
    return True


def _is_similar(first: str, second: str) -> bool:
    first, second = sorted(map(compute_structure_key, (first, second)), key=len)
    if re.findall(_DISTINCTION, first) != re.findall(_DISTINCTION, second):
        return False
    return first in second or SequenceMatcher(None, first, second).ratio() >= _MIN_NAME_SIMILARITY


def _format_names(names: Iterable[str]) -> str:
    names = list(names)
    remainder = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (
        f" and {remainder} more" if remainder > 0 else ""
    )


def _measure_intersections(item: _CaseMasks, is_requested: bool) -> None:
    read_image = make_image_reader(item.case)
    for parts in group_by_rater(item.case):
        segments = [s for s in list_part_segments(parts) if s[1].name in item.indices]
        masks = _iterate_masks(item, segments, read_image, skip_label_maps=not is_requested)
        if overlay := overlay_masks(masks, read_image):
            item.intersections.append(Intersections.from_combinations(overlay.count_voxels()))


def _iterate_masks(
    item: _CaseMasks,
    segments: Sequence[tuple[Path, Segment]],
    read_image: ImageReader,
    *,
    skip_label_maps: bool,
) -> Iterator[tuple[int, Path, Scan]]:
    """Yield the masks. One label map among them is taken to be their merged form."""
    for path, segment in segments:
        try:
            yield item.indices[segment.name], path, segment.read_mask(read_image)
        except NonBinaryMaskError:
            if not skip_label_maps or len(segments) < 3:
                raise
            skip_label_maps = False
            del item.indices[segment.name]
            cause = "has several values, so it is skipped as a merged form of the binary masks"
            item.warnings.append(Problem(str(path), cause, "Check that this is intended"))


def _drop_empty_structures(
    names: dict[int, str], items: Sequence[_CaseMasks], reference: Labels | None
) -> dict[int, str]:
    """Drop the structures that are empty in every case, unless `reference` names them."""
    used = {index for item in items for label in item.intersections for index, _ in label.counts}
    known = reference.names if reference else ()
    return {index: name for index, name in names.items() if index in used or name in known} or names


def _assign_values(
    names: dict[int, str], items: Sequence[_CaseMasks], reference: Labels | None, is_requested: bool
) -> dict[int, int]:
    """Return each structure's value: that of its name in `reference`, its number, or a free one."""
    numbers = defaultdict(set)
    for item in items:
        for name, index in item.indices.items():
            numbers[index].add(item.numbers[name])
    stated = {
        index: number
        for index in names
        if len(numbers[index]) == 1 and (number := next(iter(numbers[index])))
    }
    has_numbers = len(set(stated.values())) == len(names)
    if reference and count_specific_names(reference.names):
        by_key = {compute_structure_key(s.name): s.value for s in reference.structures}
        values = {i: by_key[k] for i in names if (k := compute_structure_key(names[i])) in by_key}
        if values or count_specific_names(list(names.values())):
            free_values = count(max(*reference.values, reference.ignore or 0) + 1)
            return {index: values.get(index) or next(free_values) for index in names}
    if has_numbers and not is_requested:
        return stated
    if reference and len(names) > 1 and not is_requested:
        problem = Problem(
            items[0].case.site,
            f"has the structures {_format_names(names.values())}, which cannot be matched by name "
            f"with {reference.describe()}",
            "List them with --structures, in the order of those values",
        )
        for item in items:
            item.problems.append(problem)
    known_values = reference.values[1:] if reference else ()
    free_values = count(max(known_values, default=0) + 1)
    return dict(zip(names, [*known_values, *(next(free_values) for _ in names)], strict=False))


def _declare_structures(
    items: Sequence[_CaseMasks], names: dict[int, str], values: dict[int, int]
) -> Iterator[Case]:
    """Yield each case with the structures of its site, and report its conflicting masks."""
    labels = [label for item in items for label in item.intersections]
    nested = find_nested_pairs(labels)
    depths = {index: sum(inner == index for inner, _ in nested) for index in names}
    annotated: dict[str, set[int]] = defaultdict(set)
    for item in items:
        annotated[item.case.site].update(names.keys() & item.indices.values())
    has_ignore = any(normalise_name(name) == "ignore" for item in items for name in item.numbers)
    ignore = max(values.values(), default=0) + 1 if has_ignore else None

    @cache
    def declare_site(site: str) -> Labels | None:
        structures = []
        for index in sorted(annotated[site], key=lambda i: (depths[i], values[i])):
            members = {values[inner] for inner, outer in nested if outer == index}
            members.add(values[index])
            structures.append(Structure(names[index], tuple(sorted(members)), values[index]))
        return Labels(tuple(structures), bool(nested), ignore) if structures else None

    for item in items:
        for label in item.intersections:
            for pair, is_small in find_conflicts(label, nested, annotated[item.case.site]):
                problem = _describe_conflict(
                    item.case, label, pair, names, pair in nested, is_small
                )
                (item.warnings if is_small else item.problems).append(problem)
        # Later segments are painted over earlier ones: inner over outer, small over large.
        order = sorted(
            (depths[index], -sum(label.get_size(index) for label in item.intersections), name)
            for name, index in item.indices.items()
            if index in names
        )
        segment_values = [(name, values[item.indices[name]]) for *_, name in order]
        if ignore:
            segment_values += [(n, ignore) for n in item.numbers if normalise_name(n) == "ignore"]
        yield replace(
            item.case,
            segment_values=tuple(segment_values),
            declared_labels=declare_site(item.case.site),
        )


def _describe_conflict(
    case: Case,
    label: Intersections,
    pair: Pair,
    names: dict[int, str],
    is_nested: bool,
    is_small: bool,
) -> Problem:
    inner, outer = (names[index] for index in pair)
    if is_small:
        cause = (
            f"has a few voxels of {inner} outside {outer}, which count as both"
            if is_nested
            else f"has a few voxels in both {inner} and {outer}, which count as {inner}"
        )
        return Problem(str(case.label), cause, "Check that this is intended")
    shared = f"{label.counts[pair]:,} of the {label.get_size(pair[0]):,} voxels of {inner}"
    cause = (
        f"has only {shared} inside {outer}, whereas other labels nest the two"
        if is_nested
        else f"has the overlapping structures {inner} and {outer}, and neither contains the other "
        f"({shared} are in both)"
    )
    remedy = (
        "Pick structures that are disjoint or nested with --structures, or merge the two with "
        f'--structures "NAME={inner}|{outer}". If they are raters, pass --rater majority'
    )
    return Problem(str(case.label), cause, remedy)
