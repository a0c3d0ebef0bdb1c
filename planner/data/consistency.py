"""Detect the problems that appear only when cases are compared with each other."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.records import CaseRecord
from siteadapt.planner.runtime.errors import Problem

_OUTLIER_SPACING_RATIO = 8


def find_training_cases(dataset: Dataset) -> tuple[tuple[Case, ...], list[Problem]]:
    """Return the cases of the labelled sites, and a warning for each other site."""
    labelled_sites = {case.site for case in dataset.cases if case.label and not case.held_out}
    test_sites = {case.site for case in dataset.cases if case.held_out}
    warnings = [
        Problem(site, "is a test set, so training leaves it out", "Use it to evaluate the model")
        if site in test_sites
        else Problem(site, "has no labels, so training leaves it out", "Use it as a target")
        for site in dataset.sites
        if site not in labelled_sites
    ]
    return tuple(case for case in dataset.cases if case.site in labelled_sites), warnings


def find_missing_labels(cases: Sequence[Case]) -> list[Problem]:
    """Return a problem for each of the training `cases` that has no label."""
    return [
        Problem(
            str(case.images[0]),
            f"has no label, though other cases of {case.site} have",
            f"To train on this site, add a label for {case.name} or list the others in a manifest",
        )
        for case in cases
        if case.label is None
    ]


def find_undeclared_structures(cases: Sequence[Case]) -> list[Problem]:
    """Return a problem for each training site whose dataset.json lacks an expected structure."""
    problems = (
        Problem(
            case.site,
            f"has other labels than expected: its dataset.json does not declare "
            f"{', '.join(names)}, which training would learn as background",
            "Declare it in that dataset.json if it is really absent there, or leave that site out",
        )
        for case in cases
        if (names := case.unannotated_structures) and case.label and not case.held_out
    )
    return list(dict.fromkeys(problems))


def find_missing_foreground(dataset: Dataset, records: Sequence[CaseRecord]) -> list[Problem]:
    """Return a problem if no label has a foreground voxel."""
    values = {value for record in records for value in record.label_values}
    if not values or values - {0, dataset.labels.ignore if dataset.labels else 0}:
        return []
    return [Problem(str(dataset.root), "every label is all background", "Export the labels again")]


def find_missing_instances(dataset: Dataset, records: Sequence[CaseRecord]) -> list[Problem]:
    """Return a problem if the task is instance segmentation but no label has two ids."""
    max_instance_count = max((sum(map(bool, record.label_values)) for record in records), default=0)
    if max_instance_count != 1 or not dataset.has_instances:
        return []
    cause = "no label has two ids, so no boundary between instances is annotated"
    return [Problem(str(dataset.root), cause, "Give each instance its own value, or drop --task")]


def infer_channel_count(records: Sequence[CaseRecord]) -> int:
    """Return the most common channel count. Grey 2D images among colour ones count as colour."""
    counts = Counter(record.channel_count for record in records)
    if counts.keys() == {1, 3} and not any(
        r.is_volumetric or len(r.case.images) > 1 for r in records
    ):
        return 3
    return max(counts, key=lambda count: (counts[count], count), default=0)


def find_incompatible_cases(dataset: Dataset, records: Sequence[CaseRecord]) -> list[Problem]:
    """Return a problem for each case whose dimensions or channel count differ from the majority."""
    channel_count = infer_channel_count(records)
    is_volumetric = 2 * sum(record.is_volumetric for record in records) >= len(records)
    problems = []
    for record in records:
        name = str(record.case.images[0])
        if record.is_volumetric != is_volumetric:
            kinds = (
                ("a single slice", "volumes") if is_volumetric else ("a volume", "single slices")
            )
            cause = f"is {kinds[0]}, while other cases are {kinds[1]}"
            problems.append(Problem(name, cause, "Keep 2D and 3D scans in separate datasets"))
        elif record.channel_count != channel_count and (
            is_volumetric or (record.channel_count, channel_count) != (1, 3)
        ):
            cause = f"has {record.channel_count} channels, while other cases have {channel_count}"
            problems.append(Problem(name, cause, "Give every case the same channels"))
    declared_count = len(dataset.channel_names or ())
    if (
        records
        and declared_count not in (0, channel_count)
        and (is_volumetric or {declared_count, channel_count} != {1, 3})
    ):
        cause = f"declares {declared_count} channels, but its images have {channel_count}"
        problems.append(Problem(str(dataset.root), cause, "Correct the names or add the files"))
    return problems


def find_spacing_outliers(records: Sequence[CaseRecord]) -> list[Problem]:
    """Return a warning for each case whose smallest spacing is far from the median."""
    min_spacings = [min(r.spacing if r.is_volumetric else r.spacing[1:]) for r in records]
    median_spacing = median(min_spacings) if min_spacings else 1.0
    return [
        Problem(
            str(record.case.images[0]),
            f"has a spacing of {spacing:.3g} mm where {median_spacing:.3g} mm is usual",
            "Check the spacing and its unit in the header",
        )
        for record, spacing in zip(records, min_spacings, strict=True)
        if not 1 / _OUTLIER_SPACING_RATIO < spacing / median_spacing < _OUTLIER_SPACING_RATIO
    ]


def merge_duplicate_subjects(
    records: Sequence[CaseRecord],
) -> tuple[list[CaseRecord], list[Problem]]:
    """Merge the subjects that have an identical scan, and return a warning for each duplicate."""
    records_by_hash: dict[str, list[CaseRecord]] = defaultdict(list)
    for record in records:
        records_by_hash[record.content_hash].append(record)
    parents: dict[str, str] = {}

    def find_root(subject: str) -> str:
        while subject in parents:
            subject = parents[subject]
        return subject

    warnings = []
    for first, *others in records_by_hash.values():
        root, *merged = sorted({find_root(record.subject) for record in (first, *others)})
        parents.update(dict.fromkeys(merged, root))
        warnings += [
            Problem(
                f"{other.case.site}/{other.case.name}",
                f"is the same scan as {first.case.site}/{first.case.name}",
                "Check that this is intended; both stay on one side of every split",
            )
            for other in others
        ]
    return [replace(record, subject=find_root(record.subject)) for record in records], warnings
