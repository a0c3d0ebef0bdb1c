"""Reading and validating the source and target cases of an adaptation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from siteadapt.adaptation.review.decisions import read_decisions, select_reviewed_labels
from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.consistency import find_missing_instances
from siteadapt.planner.data.discovery import DataSource, find_cases
from siteadapt.planner.data.inspection import inspect_dataset
from siteadapt.planner.data.loading import LoadedCase
from siteadapt.planner.data.records import CaseRecord
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.model.matching import match_to_model
from siteadapt.planner.model.model import Model
from siteadapt.planner.planning.image_statistics import ImageStatistics
from siteadapt.planner.planning.measure import compute_label_hash
from siteadapt.planner.planning.source import analyse_dataset
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.preprocessing.spatial_transform import SpatialTransform
from siteadapt.planner.runtime.errors import InputError, Problem, collect_problems, raise_problems

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class AdaptationCase:
    """`label_hash` is None if the case has no label, or one that must not be opened."""

    record: CaseRecord
    label_hash: str | None
    image_statistics: ImageStatistics | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        return *self.record.identity, self.label_hash, *(self.record.pixel_size or ())


@dataclass(frozen=True)
class AdaptationInputs:
    """The model and the cases of both domains. `source` is empty in source-free mode.

    An imported `model` has been given its source's orientation and profile. Its labels have an
    ignore value if the source's or the target's have one.
    """

    model: Model
    source: tuple[AdaptationCase, ...]
    target: tuple[AdaptationCase, ...]

    @property
    def cases(self) -> tuple[AdaptationCase, ...]:
        return self.source + self.target


def read_inputs(
    model: Model,
    target: DataSource,
    sites: Sequence[str] | None,
    source: DataSource | None,
    use_labels: bool,
    accept_predictions: bool = False,
    selection: Selection | None = None,
) -> AdaptationInputs:
    """Inspect `target` and `source`, and raise the problems of both in one `InputError`."""
    dataset = _remove_test_labels(
        find_cases(target, sites, accept_predictions, selection, with_labels=use_labels)
    )
    if use_labels:
        dataset = select_reviewed_labels(dataset, read_decisions(target, dataset))
    dataset = match_to_model(dataset, model, labels=model.labels if use_labels else None)
    model = replace(model, labels=dataset.labels or model.labels)
    inspection = inspect_dataset(
        dataset, "optional" if use_labels else "unread", partial(_inspect_target_case, model=model)
    )
    for warning in inspection.warnings:
        log.warning("%s", warning)
    problems: list[Problem] = [
        *inspection.problems,
        *find_missing_instances(inspection.dataset, inspection.records),
    ]
    target_cases = tuple(
        AdaptationCase(record, *result)
        for record, result in zip(inspection.records, inspection.results, strict=True)
    )

    source_cases: tuple[AdaptationCase, ...] = ()
    if source is not None:
        with collect_problems(problems):
            dataset = match_to_model(find_cases(source, None, accept_predictions, selection), model)
            dataset = _select_source_cases(dataset, model, inspection.records)
            analysed = analyse_dataset(match_to_model(dataset, model, labels=model.labels))
            model = replace(model, labels=analysed.contents.labels)
            model = model if model.source else model.attach_source(analysed)
            hashes = [result.label_hash for result in analysed.inspection.results]
            source_cases = tuple(map(AdaptationCase, analysed.inspection.records, hashes))
    raise_problems(problems)
    if use_labels and not any(case.label_hash for case in target_cases):
        raise InputError(
            inspection.dataset.root, "has no labels", "Add them in labels/, or drop --use-labels"
        )
    return AdaptationInputs(model, source_cases, target_cases)


def _remove_test_labels(target: Dataset) -> Dataset:
    cases = (
        replace(case, label=None, label_problems=()) if case.held_out else case
        for case in target.cases
    )
    return replace(target, cases=tuple(cases))


def _inspect_target_case(loaded: LoadedCase, model: Model) -> tuple[str | None, ImageStatistics]:
    """Check that every member accepts the image, and return its label hash and statistics."""
    name = str(loaded.case.images[0])
    for member in model.members:
        image = InputSpec.from_plan(member.plan, model.source).conform_scan(loaded.image, name)
        SpatialTransform.from_scan(image, member.plan.preprocessing, name)
    label_hash = compute_label_hash(loaded.label) if loaded.label else None
    return label_hash, ImageStatistics.from_scan(loaded.image)


def _select_source_cases(source: Dataset, model: Model, target: Sequence[CaseRecord]) -> Dataset:
    """Return the cases that trained `model` or, if it records none, those not in `target`.

    Only images are compared, so no label of a held-out or a target scan is opened.
    """
    records = inspect_dataset(source, "unread").records
    hashes = {record.case: record.content_hash for record in records}
    selected = {case for case in hashes if model.get_scan_role(hashes[case]) == "trained"}
    has_training_record = bool(selected)
    if not has_training_record:
        target_hashes = {record.content_hash for record in target}
        selected = {case for case in hashes if hashes[case] not in target_hashes}
    if hashes and not selected:
        cause = "holds only the target's scans"
        raise InputError(source.root, cause, "Give --source the scans that trained the model")
    if hashes and not has_training_record:
        log.warning(
            "%s: the model has no record of training on any scan of --source, so all of them are "
            "used as its source. If that is not intended, give the scans that trained the model, "
            "or --source-free.",
            source.root,
        )
    if excluded_count := len(hashes) - len(selected):
        reason = "did not train the model" if has_training_record else "are also at the target"
        log.info("Leaving out %d scans of --source that %s.", excluded_count, reason)
    # An unreadable scan may be a training scan, so it is kept and its problem is reported.
    sites = {case.site for case in selected} or set(source.sites)
    cases = (
        case
        for case in source.cases
        if case in selected or (case not in hashes and case.site in sites)
    )
    return replace(source, cases=tuple(cases), label_problems=())
