"""`select`: find the best configuration, or pair of configurations, by cross-validation."""

import logging
from collections.abc import Sequence
from pathlib import Path

from siteadapt.adaptation.quality.calibration import Calibrator, can_calibrate
from siteadapt.planner.data.discovery import DataSource, find_cases
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.splits import Split, split_folds
from siteadapt.planner.model.annotations import Annotations
from siteadapt.planner.model.history import HistoryEvent, count_site_scans, get_utc_date
from siteadapt.planner.model.model import Model
from siteadapt.planner.model.subject_record import write_subject_record
from siteadapt.planner.pipeline.planning import PlanOptions, plan_candidates
from siteadapt.planner.pipeline.training_run import TrainingRun
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.planning.source import SourceDataset, analyse_source
from siteadapt.planner.runtime.device import find_device
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.time_budget import SELECT_CALIBRATION_TIME_FRACTION, TimeBudget
from siteadapt.planner.runtime.workspace import check_output_conflicts
from siteadapt.planner.selection.choice import Trial, choose_best_candidate
from siteadapt.planner.selection.fitting import FoldTrainer
from siteadapt.planner.selection.table import (
    SelectionRow,
    read_selection_table,
    write_selection_table,
)
from siteadapt.planner.selection.validation import CrossValidation, list_candidates

log = logging.getLogger(__name__)

COMMAND = "select"


def select(
    data: DataSource,
    out: str | Path,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    sites: Sequence[str] | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    rater: str | None = None,
    like_nnunet: bool = False,
    preset: str | None = None,
    gpu_memory: float | None = None,
    accept_predictions: bool = False,
    device: str = "auto",
    note: str | None = None,
    site_name: str | None = None,
) -> tuple[SelectionRow, ...]:
    """Write the best candidate's folds to `out` as one model, and return every candidate's score.

    `minutes` is for the whole command, `steps` for each network. The same call again resumes.
    """
    time_budget, compute_device = TimeBudget(minutes, steps), find_device(device)
    output_directory = Path(out)
    options = PlanOptions(None, like_nnunet, preset, gpu_memory)
    check_output_conflicts(output_directory, COMMAND)
    selection = Selection.from_options(series, structures, rater)
    source = analyse_source(find_cases(data, sites, accept_predictions, selection))
    splits = split_folds(source.inspection)
    if not any(split.validation for split in splits):
        root = source.inspection.dataset.root
        raise InputError(root, "has no second subject to validate on", "Use train-source")

    scan_sites = (record.case.site for record in source.inspection.records)
    annotations = Annotations.from_options(note, site_name, scan_sites)
    request = {
        "data": [source.case_identities, source.contents, source.fingerprint.orientation, splits],
        "plan options": options,
    }
    with TrainingRun(COMMAND, output_directory, request, time_budget, compute_device, seed) as run:
        if not run.is_finished:
            validation = CrossValidation(source, run.cache, run.trainer)
            plans = run.load_plans() or run.store_plans(
                plan_candidates(source, options, time_budget, compute_device, len(splits))
            )
            fold_trainer = _cross_validate(source, plans, splits, validation, run)
            candidates = list_candidates([plan.configuration for plan in plans])
            best, trials = choose_best_candidate(
                candidates, validation.iterate_masks, source.contents.labels
            )
            write_selection_table(output_directory, trials, best)
            run.save_model(_assemble_model(source, splits, fold_trainer, best, run))
        annotations.write_to_model(output_directory)
    write_subject_record(output_directory, source.inspection.records)
    return read_selection_table(output_directory)


def _cross_validate(
    source: SourceDataset,
    plans: Sequence[Plan],
    splits: Sequence[Split],
    validation: CrossValidation,
    run: TrainingRun,
) -> FoldTrainer:
    """Train every fold of every plan, and add its out-of-fold masks to `validation`."""
    names: list[str] = [plan.configuration for plan in plans]
    log.info("Cross-validating %s in %d folds on %s.", ", ".join(names), len(splits), run.device)
    network_count = len(plans) * len(splits)
    fold_trainer = FoldTrainer(source, plans, splits, run.trainer, run.cache, network_count)
    case_count = sum(len(split.validation) for split in splits)
    calibration_seconds = run.time_budget.get_reserved_seconds(SELECT_CALIBRATION_TIME_FRACTION)
    for fold, split in enumerate(splits):
        validation_seconds = validation.estimate_remaining_seconds(case_count)
        fold_trainer.reserved_seconds = validation_seconds + calibration_seconds
        members = {name: fold_trainer.train_member(name, [fold]) for name in names}
        validation.add_fold(members, split.validation)
    return fold_trainer


def _assemble_model(
    source: SourceDataset,
    splits: Sequence[Split],
    fold_trainer: FoldTrainer,
    best: Trial,
    run: TrainingRun,
) -> Model:
    """Return the folds of `best` as a model, with a quality calibration from the first fold."""
    details = run.summarise_training(fold_trainer.results.values())
    details |= {"cross_validated_dice": best.dice, **source.storage_details}
    trained = source.get_content_hashes(index for split in splits for index in split.train)
    members = tuple(fold_trainer.train_member(name, range(len(splits))) for name in best.candidate)
    plan, weights, calibration = members[0].plan, members[0].folds[0], None
    if can_calibrate(plan) and splits[0].validation:
        training_volumes = fold_trainer.load_volumes(plan.configuration, splits[0].train)
        holdout = fold_trainer.load_volumes(plan.configuration, splits[0].validation)
        calibrator = Calibrator(plan, source.contents.labels, source.profile, run.trainer)
        calibration = calibrator.fit_calibration(weights, holdout, weights, training_volumes)
    sites = count_site_scans(record.case.site for record in source.inspection.records)
    return Model(
        source.contents.channel_names,
        source.contents.labels,
        members,
        (HistoryEvent(COMMAND, details, trained, sites=sites, date=get_utc_date()),),
        best.keep_largest,
        source.profile,
        calibration,
        source.has_channel_names,
    )
