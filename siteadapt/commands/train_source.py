"""`train-source`: train a model on labelled scans."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from siteadapt.adaptation.quality.calibration import Calibrator, can_calibrate
from siteadapt.adaptation.quality.novelty import compute_feature_statistics
from siteadapt.planner.data.discovery import DataSource, find_cases
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.splits import Split, select_holdout, split_folds
from siteadapt.planner.inference.segmenter import Segmenter
from siteadapt.planner.model.annotations import Annotations
from siteadapt.planner.model.calibration import Calibration
from siteadapt.planner.model.history import HistoryEvent, count_site_scans, get_utc_date
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.model.subject_record import write_subject_record
from siteadapt.planner.pipeline.fine_tuning import (
    FineTuning,
    check_fine_tuning_options,
    prepare_fine_tuning,
)
from siteadapt.planner.pipeline.planning import PlanOptions, load_stages, plan_stages
from siteadapt.planner.pipeline.reference_fitting import (
    ReferenceTrainer,
    SourceReference,
    compute_reference_work,
    fit_source_reference,
)
from siteadapt.planner.pipeline.training_run import TrainingRun
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.planning.source import SourceDataset, analyse_source
from siteadapt.planner.runtime.device import find_device
from siteadapt.planner.runtime.distributed import join_process_group
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.time_budget import CALIBRATION_TIME_FRACTION, TimeBudget
from siteadapt.planner.runtime.workspace import check_output_conflicts
from siteadapt.planner.selection.fitting import CASCADE_CONFIGURATION, FoldTrainer
from siteadapt.planner.tasks.task import get_task_type

log = logging.getLogger(__name__)

COMMAND = "train-source"


def train_source(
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
    from_model: str | Path | None = None,
    network: str | None = None,
    config: str | None = None,
    plan: str | Path | Plan | Sequence[Plan] | None = None,
    like_nnunet: bool = False,
    preset: str | None = None,
    gpu_memory: float | None = None,
    fold: int | None = None,
    task: str | None = None,
    accept_predictions: bool = False,
    device: str = "auto",
    note: str | None = None,
    site_name: str | None = None,
) -> Path:
    """Plan and train a network, and return the model directory. The same call again resumes.

    `plan` is a plan file, or what `siteadapt.plan` returns. With `from_model`, training continues
    from that model's weights and plan; `data` must label its structures, and may add others.
    """
    time_budget, compute_device = TimeBudget(minutes, steps), find_device(device)
    output_directory = Path(out)
    parent_directory = None if from_model is None else Path(from_model)
    options = PlanOptions(config, like_nnunet, preset, gpu_memory, network)
    if parent_directory:
        check_fine_tuning_options(parent_directory, output_directory, options, plan is not None)
    if plan is not None and (preset or gpu_memory):
        raise InputError("--plan", "fixes the network already", "Drop --preset and --gpu-memory")
    group = join_process_group(compute_device.torch_device)
    group.run_on_rank_zero(lambda: check_output_conflicts(output_directory, COMMAND))

    selection = Selection.from_options(series, structures, rater)
    dataset = find_cases(data, sites, accept_predictions, selection)
    fine_tuning, given_stages = None, None
    if parent_directory:
        fine_tuning = prepare_fine_tuning(load_model(parent_directory), dataset, config, task)
        source, config = fine_tuning.source, fine_tuning.member.plan.configuration
    else:
        source = analyse_source(dataset, task=task)
    if plan is not None:
        given_stages = load_stages(plan, config, source)
        config = given_stages[-1].configuration
    inputs = _TrainingInputs(source, _split_cases(source, config, fold), fold, fine_tuning)

    annotations = Annotations.from_options(note, site_name, inputs.scan_sites)
    request = _describe_request(inputs, options, given_stages)
    if parent_checksum := parent_directory and compute_model_digest(parent_directory):
        request["--from"] = parent_checksum
    with TrainingRun(
        COMMAND, output_directory, request, time_budget, compute_device, seed, group
    ) as run:
        if not run.is_finished:
            stages = run.load_plans() or run.store_plans(
                _make_plans(inputs, options, given_stages, run)
            )
            model = _train_model(inputs, stages, run)
            run.save_model(model.record_parent(parent_checksum) if parent_checksum else model)
        group.run_on_rank_zero(lambda: annotations.write_to_model(output_directory))
    if group.is_rank_zero:
        write_subject_record(output_directory, source.inspection.records, parent_directory)
    return output_directory


@dataclass(frozen=True)
class _TrainingInputs:
    source: SourceDataset
    splits: Sequence[Split]
    fold: int | None
    fine_tuning: FineTuning | None

    @property
    def training_indices(self) -> Sequence[int]:
        if self.fold is None:
            return range(self.source.contents.cases)
        return self.splits[self.fold].train

    @property
    def scan_sites(self) -> list[str]:
        """The site of each training scan."""
        return [self.source.inspection.records[i].case.site for i in self.training_indices]


def _split_cases(source: SourceDataset, config: str | None, fold: int | None) -> Sequence[Split]:
    """Return the folds, which only `fold` and a cascade's first stage need."""
    if fold is None and config != CASCADE_CONFIGURATION:
        return ()
    splits = split_folds(source.inspection)
    if fold is not None and not 0 <= fold < len(splits):
        raise InputError("--fold", f"is {fold}", f"Give a number from 0 to {len(splits) - 1}")
    return splits


def _make_plans(
    inputs: _TrainingInputs,
    options: PlanOptions,
    given_stages: tuple[Plan, ...] | None,
    run: TrainingRun,
) -> tuple[Plan, ...]:
    if inputs.fine_tuning:
        return inputs.fine_tuning.make_plans(run.time_budget)
    if given_stages:
        return options.apply_network(given_stages)
    source, process_count = inputs.source, run.process_group.world_size
    return plan_stages(
        source.fingerprint, source.contents, options, run.time_budget, run.device, process_count
    )


def _train_model(inputs: _TrainingInputs, stages: Sequence[Plan], run: TrainingRun) -> Model:
    source, fine_tuning, plan = inputs.source, inputs.fine_tuning, stages[-1]
    patch = " × ".join(map(str, plan.patch))
    log.info("Training %s with patches of %s on %s.", plan.configuration, patch, run.device)
    indices = inputs.training_indices
    unseen = fine_tuning.list_unseen_cases(indices) if fine_tuning else indices
    holdout = select_holdout(source.inspection.records, unseen) if can_calibrate(plan) else []
    fold_trainer = FoldTrainer(
        source,
        stages,
        inputs.splits,
        run.trainer,
        run.cache,
        network_count=1 + len(inputs.splits) if len(stages) > 1 else 1,
        holdout_indices=holdout,
        initial_member=fine_tuning.member if fine_tuning else None,
    )
    fitted = _fit_reference(inputs, plan, fold_trainer, holdout, run)
    if holdout or get_task_type(source.contents.labels).has_decoding_variants:
        reserved_seconds = run.time_budget.get_reserved_seconds(CALIBRATION_TIME_FRACTION)
        fold_trainer.reserved_seconds = reserved_seconds
    member = fold_trainer.train_member(plan.configuration, [inputs.fold])
    calibration, reference = None, fitted.reference if fitted else None
    if run.process_group.is_rank_zero:  # the only process that saves its model
        if fitted and fitted.holdout and (weights := fold_trainer.holdout_weights):
            reference = fitted.compare_with_network(weights, plan, source.contents.labels, run)
            if reference.blend:
                log.info("Predictions blend in the reference, with weight %.2f.", reference.weight)
        member, calibration = _calibrate_member(member, inputs, fold_trainer, holdout, run)

    details = run.summarise_training(fold_trainer.results.values())
    details |= {"fold": inputs.fold, **source.storage_details}
    parent = fine_tuning.model if fine_tuning else None
    if parent:
        details["fine_tuned"] = True
    event = HistoryEvent(
        COMMAND,
        details,
        trained=source.get_content_hashes(indices),
        sites=count_site_scans(inputs.scan_sites),
        date=get_utc_date(),
    )
    return Model(
        source.contents.channel_names,
        source.contents.labels,
        (member,),
        (*parent.history, event) if parent else (event,),
        source=source.profile,
        calibration=calibration,
        channels_named=parent.channels_named if parent else source.has_channel_names,
        reference=reference,
    )


def _fit_reference(
    inputs: _TrainingInputs,
    plan: Plan,
    fold_trainer: FoldTrainer,
    holdout_indices: Sequence[int],
    run: TrainingRun,
) -> SourceReference | None:
    if not can_calibrate(plan):
        return None
    work = run.process_group.run_on_rank_zero(lambda: compute_reference_work(run, plan))
    if not work:
        log.info("The budget is too short for a reference model; `adapt` will fit one.")
        return None
    source, indices = inputs.source, list(inputs.training_indices)
    records, results = source.inspection.records, source.inspection.results
    return fit_source_reference(
        ReferenceTrainer(run, plan, source.contents.labels, source.profile),
        [(records[index], results[index].label_hash) for index in indices],
        fold_trainer.load_volumes(plan.configuration, indices),
        list(map(indices.index, holdout_indices)),
        work,
    )


def _calibrate_member(
    member: EnsembleMember,
    inputs: _TrainingInputs,
    fold_trainer: FoldTrainer,
    holdout_indices: Sequence[int],
    run: TrainingRun,
) -> tuple[EnsembleMember, Calibration | None]:
    """Return `member` with tuned thresholds, and the calibration of its quality estimate."""
    labels, weights = inputs.source.contents.labels, member.folds[0]
    volumes = fold_trainer.load_volumes(member.plan.configuration, inputs.training_indices)
    calibrator = Calibrator(member.plan, labels, inputs.source.profile, run.trainer)
    calibrator.choose_thresholds(weights, volumes)
    member = replace(member, plan=calibrator.plan)
    if holdout_weights := fold_trainer.holdout_weights:
        holdout = fold_trainer.load_volumes(member.plan.configuration, holdout_indices)
        return member, calibrator.fit_calibration(holdout_weights, holdout, weights, volumes)
    # Without a holdout, the parent's calibration is kept only for the same structures.
    parent = inputs.fine_tuning.model if inputs.fine_tuning else None
    if parent and parent.calibration and len(parent.labels.names) == len(labels.names):
        statistics = compute_feature_statistics(
            Segmenter(member, labels, run.device).inferer, volumes
        )
        return member, replace(parent.calibration, familiar=statistics)
    return member, None


def _describe_request(
    inputs: _TrainingInputs, options: PlanOptions, given_stages: tuple[Plan, ...] | None
) -> dict[str, object]:
    source, orientation = inputs.source, inputs.source.fingerprint.orientation
    stages = given_stages and tuple(_describe_plan(plan, source) for plan in given_stages)
    return {
        "data": [source.case_identities, source.contents, orientation, inputs.splits],
        "plan options": [options, stages],
        "--fold": inputs.fold,
    }


def _describe_plan(plan: Plan, source: SourceDataset) -> Plan:
    """Return `plan` as requests hold it since format 1: without a frame that the data implies."""
    fingerprint, preprocessing = source.fingerprint, plan.preprocessing
    implied = fingerprint.plan_orientation, fingerprint.frame
    if (preprocessing.orientation, preprocessing.frame) != implied:
        return plan
    preprocessing = replace(preprocessing, orientation=fingerprint.orientation, frame=None)
    return replace(plan, preprocessing=preprocessing)
