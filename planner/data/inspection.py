"""Read a dataset once, and collect every problem before any long computation starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, cast

from siteadapt.planner.data import consistency
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.label_values import find_label_warnings, find_labels
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.loading import LoadedCase, load_case
from siteadapt.planner.data.masks import describe_mask_image
from siteadapt.planner.data.matching import match_cases
from siteadapt.planner.data.records import CaseRecord, build_case_record
from siteadapt.planner.data.task_inference import is_task_known
from siteadapt.planner.io.reading import read_label
from siteadapt.planner.runtime.errors import InputError, Problem
from siteadapt.planner.runtime.progress import track_progress

if TYPE_CHECKING:
    import pandas as pd

_DATAFRAME_COLUMNS = (
    *("site", "case", "subject", "held_out", "image", "label", "channel_count", "shape"),
    *("spacing", "orientation", "label_values", "is_readable"),
)


@dataclass(frozen=True)
class DatasetInspection[T]:
    """The result of reading every case of a dataset.

    `records` and `results` are parallel, and hold the cases that could be read and visited.
    """

    dataset: Dataset
    records: tuple[CaseRecord, ...]
    results: tuple[T, ...]
    labels: Labels | None
    problems: tuple[Problem, ...]
    warnings: tuple[Problem, ...]

    @property
    def channel_count(self) -> int:
        """The number of channels to train with."""
        return consistency.infer_channel_count(self.records)

    @property
    def subjects(self) -> int:
        """The number of subjects, after merging those that have an identical scan."""
        merged_subjects = {record.case.subject: record.subject for record in self.records}
        return len({merged_subjects.get(case.subject, case.subject) for case in self.dataset.cases})

    def to_dataframe(self) -> "pd.DataFrame":
        """Return a row per case. The measurements of a case that is not readable are missing.

        `shape` and `spacing` (mm) are in nibabel's axis order, width first, which `orientation`
        describes. `image` is the first channel's path, and `label_values` are those in the file.
        """
        import pandas as pd

        records = {record.case: record for record in self.records}
        rows = [_build_row(case, records.get(case)) for case in self.dataset.cases]
        return pd.DataFrame(rows, columns=list(_DATAFRAME_COLUMNS))


def _build_row(case: Case, record: CaseRecord | None) -> dict[str, object]:
    row: dict[str, object] = {
        "site": case.site,
        "case": case.name,
        "subject": record.subject if record else case.subject,
        "held_out": case.held_out,
        "image": str(case.images[0]),
        "label": str(case.label) if case.label else None,
        "is_readable": record is not None,
    }
    if record:
        row |= {
            "channel_count": record.channel_count,
            "shape": record.shape[::-1],
            "spacing": record.spacing[::-1],
            "orientation": record.orientation[::-1] if record.orientation else None,
            "label_values": tuple(case.find_stored_values(record.label_values)),
        }
    return row


def inspect_dataset[T](
    dataset: Dataset,
    labels: Literal["required", "optional", "unread"],
    visit: Callable[[LoadedCase], T] | None = None,
) -> DatasetInspection[T]:
    """Read each case once and keep only its record and what `visit` returns.

    With "required", for training, unlabelled sites and test sets are left out, also of `dataset`.
    The cases are matched with each other by name, unless `dataset` is matched already.
    """
    with_labels = labels != "unread"
    problems = [*dataset.problems, *(dataset.label_problems if with_labels else ())]
    if labels == "required":
        dataset = select_training_cases(dataset)
        if not dataset.cases:
            remedy = "Put them in labels/ beside images/, or in a manifest's label column"
            problems.append(Problem(str(dataset.root), "has no labels to train on", remedy))
    dataset = match_cases(dataset, with_labels=with_labels)
    if with_labels:
        problems += consistency.find_undeclared_structures(dataset.cases)
    warnings = list(dataset.warnings)

    with_geometry = not is_task_known(dataset)
    records, results = [], []
    for case in track_progress(dataset.cases, "Reading"):
        try:
            record, result = _inspect_case(case, with_labels, with_geometry, visit)
        except InputError as error:
            problems += error.problems
            problems += _find_label_file_problems(case, error) if with_labels else ()
        else:
            records.append(record)
            results.append(result)

    problems += _find_masks_among_scans(records)
    records, duplicate_warnings = consistency.merge_duplicate_subjects(records)
    summaries = [record.label_summary for record in records if record.label_summary]
    resolved_labels, value_problems = find_labels(dataset, summaries)
    warnings += (
        duplicate_warnings
        + consistency.find_spacing_outliers(records)
        + find_label_warnings(resolved_labels, summaries)
    )
    unique_problems = tuple(dict.fromkeys(problems + value_problems))
    inspection = DatasetInspection(
        dataset, tuple(records), tuple(results), resolved_labels, unique_problems, tuple(warnings)
    )
    return add_training_checks(inspection) if labels == "required" else inspection


def select_training_cases(dataset: Dataset) -> Dataset:
    """Return the matched cases of the labelled sites, with a warning for each other site."""
    cases, skipped_sites = consistency.find_training_cases(dataset)
    warnings = (*dataset.warnings, *(skipped_sites if cases else ()))
    return match_cases(replace(dataset, cases=cases, warnings=warnings), with_labels=True)


def add_training_checks[T](inspection: DatasetInspection[T]) -> DatasetInspection[T]:
    """Add the problems that would stop training, and a warning for each site that it would skip."""
    cases, skipped_sites = consistency.find_training_cases(inspection.dataset)
    problems = (
        *consistency.find_missing_labels(cases),
        *consistency.find_incompatible_cases(inspection.dataset, inspection.records),
        *consistency.find_missing_foreground(inspection.dataset, inspection.records),
        *consistency.find_missing_instances(inspection.dataset, inspection.records),
    )
    warnings = (*inspection.warnings, *(skipped_sites if cases else ()))
    return replace(inspection, problems=inspection.problems + problems, warnings=warnings)


def _inspect_case[T](
    case: Case, with_label: bool, with_geometry: bool, visit: Callable[[LoadedCase], T] | None
) -> tuple[CaseRecord, T]:
    loaded = load_case(case, with_label=with_label)
    record = build_case_record(loaded, with_geometry=with_geometry)
    return record, cast(T, visit(loaded) if visit else None)


def _find_masks_among_scans(records: Sequence[CaseRecord]) -> list[Problem]:
    """Return a problem for each image that looks like a mask, unless all do.

    If all do, they are phantoms or binary inputs.
    """
    if all(record.is_mask_like for record in records):
        return []
    masks = [record.case for record in records if record.is_probable_mask]
    return [describe_mask_image(case, "unlike the other images") for case in masks]


def _find_label_file_problems(case: Case, image_error: InputError) -> tuple[Problem, ...]:
    """Read the label of an unreadable image, so that one run lists the problems of both."""
    if case.label_parts or case.segment_values is not None or case.label_problems:
        return ()
    if case.label and all(problem.subject != str(case.label) for problem in image_error.problems):
        try:
            read_label(case.label)
        except InputError as error:
            return error.problems
    return ()
