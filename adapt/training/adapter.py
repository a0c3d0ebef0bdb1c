"""Running an adaptation method on every network of a model, and deciding what to deliver."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.methods.adaptation_data import AdaptationData
from siteadapt.adaptation.methods.base import Method, NoOptions
from siteadapt.adaptation.methods.fine_tuning import FineTuning
from siteadapt.adaptation.methods.mean_teacher.method import MeanTeacher
from siteadapt.adaptation.methods.registry import MethodSpec
from siteadapt.adaptation.quality.novelty import compute_feature_statistics
from siteadapt.adaptation.training import retuning, schedule
from siteadapt.adaptation.training.comparison import CaseChange, compare_models
from siteadapt.adaptation.training.earlier_sites import find_earlier_sites, needs_retention
from siteadapt.adaptation.training.guard import (
    GUARD_PASSED,
    GUARD_REVERTED,
    describe_guard_intervention,
)
from siteadapt.adaptation.training.inputs import AdaptationCase, AdaptationInputs
from siteadapt.adaptation.training.target_reference import (
    TargetReference,
    check_encoder_availability,
    is_cross_fitted,
    needs_new_head,
)
from siteadapt.adaptation.training.verdict import is_adapted_better
from siteadapt.planner.inference.cascade import attach_priors
from siteadapt.planner.inference.segmenter import Segmenter
from siteadapt.planner.model.calibration import Calibration
from siteadapt.planner.model.history import HistoryEvent, count_site_scans, get_utc_date
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.networks.build import Weights, interpolate_weights, load_network
from siteadapt.planner.pipeline.planning import PlanOptions
from siteadapt.planner.pipeline.reference_fitting import ReferenceTrainer
from siteadapt.planner.pipeline.training_run import TrainingRun
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.preprocessing.prepare import prepare_cases
from siteadapt.planner.preprocessing.volumes import Volume
from siteadapt.planner.reference.reference import Blend
from siteadapt.planner.reference.settings import SETTINGS
from siteadapt.planner.runtime.time_budget import (
    ENCODING_WORK_RATIO,
    MAX_REFERENCE_WORK,
    MIN_COMPARISON_TIME_FRACTION,
    NEW_HEAD_WORK_RATIO,
    SELF_LABELLING_TILES_PER_PATCH,
    TILES_PER_TRAINED_PATCH,
    VALIDATION_WORK_RATIO,
    compute_default_minutes,
)
from siteadapt.planner.tasks.task import make_task
from siteadapt.planner.training.loop import TrainingResult
from siteadapt.planner.training.method import seed_global_generators
from siteadapt.planner.training.throughput import measure_throughput

log = logging.getLogger(__name__)

_FEATURE_SCAN_COUNT = 8

_StageData = tuple[AdaptationData, dict[AdaptationCase, Volume]]


class Adapter:
    """Adapts `inputs.model` within `run`. A guarded method and a report both need a comparison."""

    def __init__(
        self, inputs: AdaptationInputs, spec: MethodSpec, run: TrainingRun, with_report: bool
    ) -> None:
        check_encoder_availability(inputs, run.process_group)
        self._inputs, self._spec, self._run, self._model = inputs, spec, run, inputs.model
        self._sites = schedule.split_target(inputs.target, is_cross_fitted(inputs))
        self._is_taught = spec.method_class.uses_reference and any(s.teaching for s in self._sites)
        self._is_compared = spec.is_guarded or with_report
        earlier_sites = find_earlier_sites(self._model.history, inputs.target)
        self._is_retaining = spec.is_guarded and needs_retention(self._model.history, earlier_sites)
        self._blend_work_ratio = schedule.compute_blend_work_ratio(self._model)
        self._stages = self._model.stages
        self._network_count = sum(len(stage.folds) for stage in self._stages)
        self._target: TargetReference | None = None
        self._reserved_seconds = 0.0
        self._min_zoom = 1.0
        self._stage_data: dict[EnsembleMember, AdaptationData] = {}
        self._results: list[TrainingResult] = []
        self._corroborations: Sequence[float] = ()

    def make_plans(self) -> tuple[Plan, ...]:
        """Return each stage's plan, with its training retuned for adaptation within the budget."""
        budget, device = self._run.time_budget, self._run.device
        world_size = self._run.process_group.world_size
        memory = PlanOptions().get_memory_budget(device.memory_gb) if device.memory_gb else None
        channel_count = self._model.labels.output_channel_count
        plans = [stage.plan for stage in self._stages]
        if self._is_taught:
            records = [case.record for case in self._inputs.target]
            plans = [retuning.match_resolution(plan, self._model, records) for plan in plans]
        limits = [
            (plan, retuning.compute_max_batch_size(plan, memory, channel_count, world_size))
            for plan in plans
        ]
        if budget.steps:
            return tuple(retuning.retune_for_steps(plan, budget.steps, n) for plan, n in limits)
        throughput = measure_throughput(device, world_size)
        if budget.is_unspecified:
            source_seconds = float(self._model.history[0].details.get("training_seconds") or 0)
            budget.set_default_minutes(compute_default_minutes(source_seconds))
        other_ratio = (
            self._is_taught * (ENCODING_WORK_RATIO + self._blend_work_ratio)
            + self._is_compared * VALIDATION_WORK_RATIO
            + (self._needs_reference and needs_new_head(self._inputs)) * NEW_HEAD_WORK_RATIO
        )
        seconds = budget.get_training_seconds() / (1 + other_ratio) / self._network_count
        return tuple(
            retuning.retune_for_seconds(plan, throughput, seconds, max_batch_size, world_size)
            for plan, max_batch_size in limits
        )

    def adapt_model(self, plans: Sequence[Plan]) -> tuple[Model, list[CaseChange]]:
        """Return the model to deliver, and the comparison of the adapted one with the original.

        `plans` come from `make_plans`. Only rank zero compares, and its model is the one to save.
        """
        pairs = zip(plans, self._stages, strict=True)
        work = sum(schedule.compute_training_work(plan) * len(stage.folds) for plan, stage in pairs)
        cases = schedule.select_validation_cases(
            self._sites, self._model, VALIDATION_WORK_RATIO * work
        )
        if self._needs_reference:
            trainer = ReferenceTrainer(self._run, plans[0], self._model.labels, self._model.source)
            self._target = TargetReference(self._inputs, self._sites, trainer, work)
            self._prepare_reference(self._target, plans[0])
        self._reserved_seconds = self._estimate_reserved_seconds(work, cases)
        members = tuple(self._adapt_member(member, plans) for member in self._model.members)

        reference = self._target.reference if self._target else self._model.reference
        if reference and self._corroborations:
            reference = replace(reference, corroboration=min(self._corroborations))
        before = replace(self._model, reference=reference)
        if self._target and reference and self._is_taught:
            data = self._stage_data[members[0]]
            inferer = data.load_inferer(members[0].folds[0], self._run.device)
            blend = self._target.fit_blend(data, inferer, self._is_retaining)
            reference = replace(reference, blend=blend)
        elif reference and reference.blend and any(site.labelled for site in self._sites):
            # The validating head has just been fitted on the target's labels.
            reference = replace(reference, blend=Blend(reference.head, reference.blend.weight))
        calibration = self._update_calibration(members[0])
        after = replace(before, members=members, calibration=calibration, reference=reference)

        changes, guard = [], None
        if self._is_compared and reference and self._run.process_group.is_rank_zero:
            changes = compare_models(before, after, cases, self._run.device)
            if self._spec.is_guarded:
                guard = GUARD_PASSED if is_adapted_better(changes, reference) else GUARD_REVERTED
        event = self._make_history_event(guard, len(cases))
        if intervention := describe_guard_intervention(event.details):
            log.warning("The guard %s.", intervention)
        delivered = before if guard == GUARD_REVERTED else after
        return replace(delivered, history=(*self._model.history, event)), changes

    @property
    def _needs_reference(self) -> bool:
        return self._is_taught or self._is_compared

    def _prepare_reference(self, target: TargetReference, plan: Plan) -> None:
        data, volumes = self._prepare_data(plan, first_stage=None)
        target.fit_validator(data, volumes, self._stages[0].folds[0])
        if self._is_taught:
            target.predict_target()

    def _adapt_member(self, member: EnsembleMember, plans: Sequence[Plan]) -> EnsembleMember:
        """Adapt every fold. A cascade's second stage gets the priors of its adapted first stage."""
        previous = member.previous and self._adapt_member(member.previous, plans)
        index = self._stages.index(member)
        data, volumes = self._prepare_data(plans[index], previous)
        if self._target and self._is_taught:
            data = self._target.attach_to_data(data, volumes)
        folds = tuple(
            self._adapt_network(f"{index}-{member.plan.configuration}-fold{fold}", weights, data)
            for fold, weights in enumerate(member.folds)
        )
        plan = replace(member.plan, preprocessing=plans[index].preprocessing)
        plan = make_task(plan, self._model.labels).scale_object_length(1 / self._min_zoom)
        adapted = EnsembleMember(plan, folds, previous)
        self._stage_data[adapted] = data
        return adapted

    def _adapt_network(self, name: str, weights: Weights, data: AdaptationData) -> Weights:
        method = self._create_method(name, data)
        result = self._run.trainer.train(
            name,
            load_network(data.plan, data.labels, weights),
            method,
            method.configure_training(data.plan.training),
            self._network_count,
            len(self._results),
            self._reserved_seconds,
        )
        self._results.append(result)
        self._min_zoom = min(self._min_zoom, method.get_min_zoom())
        if isinstance(method, MeanTeacher):
            self._corroborations = self._corroborations or method.get_corroborations()
        if self._is_retaining:
            return interpolate_weights(weights, result.weights, SETTINGS.update_fraction)
        return result.weights

    def _create_method(self, name: str, data: AdaptationData) -> Method:
        if not data.unlabelled:
            log.info("Every target scan is labelled, so training is supervised.")
            return FineTuning(data, NoOptions())
        # A method may initialise auxiliary modules, which must follow --seed.
        seed = self._run.trainer.derive_seed(name, "method")
        with seed_global_generators(seed, self._run.device.torch_device):
            return self._spec.method_class(data, self._spec.options)

    def _estimate_reserved_seconds(self, work: float, cases: Sequence[AdaptationCase]) -> float:
        """Return the time that the blend's head and the comparison need after training."""
        if not self._run.time_budget.minutes:
            return 0.0
        later_work = 0.0
        if self._is_taught:
            later_work += min(self._blend_work_ratio * work, MAX_REFERENCE_WORK)
            later_work += work * SELF_LABELLING_TILES_PER_PATCH / TILES_PER_TRAINED_PATCH
        if self._is_compared:
            later_work += sum(schedule.list_comparison_work(self._sites, self._model, cases))
        seconds = later_work / measure_throughput(self._run.device).work_per_second
        min_fraction = self._is_compared * MIN_COMPARISON_TIME_FRACTION
        return max(seconds, self._run.time_budget.get_reserved_seconds(min_fraction))

    def _make_history_event(self, guard: str | None, compared_count: int) -> HistoryEvent:
        details = self._run.summarise_training(self._results)
        details |= {"method": self._spec.name, "source_free": not self._inputs.source}
        details |= {"guard": guard, "compared_scans": compared_count}
        details |= {"update_fraction": SETTINGS.update_fraction} if self._is_retaining else {}
        sites = list(count_site_scans(case.record.case.site for case in self._inputs.target))
        taught = [index for index, site in enumerate(self._sites) if site.teaching]
        for index, corroboration in zip(taught, self._corroborations, strict=False):
            sites[index] = replace(sites[index], corroboration=round(corroboration, 4))
        details |= self._spec.serialise_options()
        cases = self._inputs.cases
        trained = {case.record.content_hash for case in cases if case.label_hash}
        adapted = {case.record.content_hash for case in cases if not case.label_hash}
        cases_by_site = group_by(self._inputs.target, lambda case: case.record.case.site)
        return HistoryEvent(
            self._run.command,
            details,
            tuple(sorted(trained)),
            tuple(sorted(adapted)),
            sites=tuple(sites),
            date=get_utc_date(),
            site_scans=tuple(
                tuple(sorted(case.record.content_hash for case in site_cases))
                for _, site_cases in sorted(cases_by_site.items())
            ),
        )

    def _update_calibration(self, member: EnsembleMember) -> Calibration | None:
        """Recompute the feature statistics with `member`, and keep the linear calibrations."""
        if self._model.calibration is None:
            return None
        data = self._stage_data[member]
        volumes = data.labelled if data.source else data.unlabelled or data.labelled
        inferer = Segmenter(member, self._model.labels, self._run.device).inferer
        statistics = compute_feature_statistics(inferer, volumes, _FEATURE_SCAN_COUNT)
        return replace(self._model.calibration, familiar=statistics)

    def _prepare_data(self, plan: Plan, first_stage: EnsembleMember | None) -> _StageData:
        """Return the data of one stage, and the volume of each target case."""
        source = self._prepare_volumes(self._inputs.source, plan, first_stage)
        target = self._prepare_volumes(self._inputs.target, plan, first_stage)
        volumes = dict(zip(self._inputs.target, target, strict=True))
        sites: dict[str, list[Volume]] = defaultdict(list)
        labelled_target = []
        for case, volume in volumes.items():
            if case.label_hash:
                labelled_target.append(volume)
            else:
                sites[case.record.case.site].append(volume)
        labels, profile = self._model.labels, self._model.source
        data = AdaptationData(plan, labels, profile, source, list(sites.values()), labelled_target)
        return data, volumes

    def _prepare_volumes(
        self, cases: Sequence[AdaptationCase], plan: Plan, first_stage: EnsembleMember | None
    ) -> list[Volume]:
        run, labels, preprocessing = self._run, self._model.labels, plan.preprocessing
        input_spec = InputSpec.from_plan(plan, self._model.source)
        pairs = [(case.record, case.label_hash) for case in cases]
        volumes = prepare_cases(
            pairs, input_spec, preprocessing, labels, run.cache, run.process_group
        )
        if first_stage is None:
            return volumes
        stages = [first_stage] * len(volumes)
        return attach_priors(
            volumes, pairs, stages, input_spec, preprocessing, labels, run.cache, run.device
        )
