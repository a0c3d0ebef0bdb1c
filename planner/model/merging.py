"""Averaging models that were adapted from one parent. Every model has the same weight."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from siteadapt.planner.model.calibration import Calibration, FeatureStatistics
from siteadapt.planner.model.history import MERGE_COMMAND, HistoryEvent, get_utc_date
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.networks.build import Weights
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.reference.reference import Blend, Reference
from siteadapt.planner.reference.weights_file import PRETRAINED_ENCODER
from siteadapt.planner.runtime.errors import InputError, Problem, raise_problems

log = logging.getLogger(__name__)

_MIN_BLEND_WEIGHT = 0.1  # a lower one barely changes a mask, and still costs the encoder's time
_SAME_PARENT_REMEDY = "Give only models that `adapt` made from one model; see describe-model"


class _RunningMean:
    """The mean of state dicts, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self._sums: Weights = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._count = 0

    def add_weights(self, weights: Weights) -> None:
        self._count += 1
        for name, tensor in weights.items():
            self._sums[name] = self._sums.get(name, 0) + tensor.double()
            self._dtypes[name] = tensor.dtype

    def compute_mean(self) -> Weights:
        sums = self._sums.items()
        return {name: (total / self._count).to(self._dtypes[name]) for name, total in sums}


def check_common_parent(models: Mapping[str, Model]) -> None:
    """Refuse, by its key, each model that is not an adaptation of the parent that most have."""
    problems, adapted = [], {}
    for name, model in models.items():
        command = model.history[-1].command if model.history else "an unknown command"
        if command != "adapt":
            cause = f"was made by {command}, not by adapt"
            problems.append(Problem(name, cause, _SAME_PARENT_REMEDY))
        elif not _can_identify_parent(model):
            cause = "was adapted from an imported model, by a release that did not record which"
            problems.append(Problem(name, cause, "Adapt the imported model again"))
        else:
            adapted[name] = model
    sibling_counts = {
        name: sum(_have_same_parent(model, other) for other in adapted.values())
        for name, model in adapted.items()
    }
    expected_name = max(sibling_counts, key=sibling_counts.__getitem__, default="")
    for name, model in adapted.items():
        expected = adapted[expected_name]
        if not _have_same_parent(model, expected):
            cause = f"was adapted from another model than {expected_name}"
            problems.append(Problem(name, cause, _SAME_PARENT_REMEDY))
        elif _get_fixed_settings(model) != _get_fixed_settings(expected):
            cause = f"has other channels, structures or plans than {expected_name}"
            problems.append(Problem(name, cause, "Give each model as `adapt` wrote it"))
    raise_problems(problems)


def average_models(named_models: Iterable[tuple[str, Model]], checksums: Sequence[str]) -> Model:
    """Return the mean of models that pass `check_common_parent`, with `checksums` as its parents.

    `named_models` is consumed one model at a time, so it can load each when it is needed.
    """
    means: list[list[_RunningMean]] = []
    models: dict[str, Model] = {}
    for name, model in named_models:
        means = means or [[_RunningMean() for _ in stage.folds] for stage in model.stages]
        for stage, fold_means in zip(model.stages, means, strict=True):
            for weights, mean in zip(stage.folds, fold_means, strict=True):
                if not all(tensor.isfinite().all() for tensor in weights.values()):
                    raise InputError(name, "has weights that are not finite", "Leave it out")
                mean.add_weights(weights)
        models[name] = replace(model, members=tuple(map(_drop_weights, model.members)))
    _warn_about_differences(models)

    first = next(iter(models.values()))
    stage_groups = zip(*(model.stages for model in models.values()), strict=True)
    merged: dict[EnsembleMember, EnsembleMember] = {}
    for group, fold_means in zip(stage_groups, means, strict=True):
        merged[group[0]] = EnsembleMember(
            _merge_plans([stage.plan for stage in group]),
            tuple(mean.compute_mean() for mean in fold_means),
            group[0].previous and merged[group[0].previous],
        )
    event = HistoryEvent(MERGE_COMMAND, parents=tuple(checksums), date=get_utc_date())
    return replace(
        first,
        members=tuple(merged[member] for member in first.members),
        history=(*first.history[:-1], *(model.history[-1] for model in models.values()), event),
        calibration=_merge_calibrations([model.calibration for model in models.values()]),
        reference=_merge_references({name: model.reference for name, model in models.items()}),
    )


def _can_identify_parent(model: Model) -> bool:
    """Without a parent's checksum, only the measured time tells two trainings apart."""
    *earlier_events, event = model.history
    return bool(event.parents) or any("training_seconds" in e.details for e in earlier_events)


def _have_same_parent(first: Model, second: Model) -> bool:
    first_parents, second_parents = first.history[-1].parents, second.history[-1].parents
    if first_parents and second_parents:
        return first_parents == second_parents
    return first.history[:-1] == second.history[:-1]


def _get_fixed_settings(model: Model) -> tuple[object, ...]:
    """Return the settings that `adapt` never changes."""
    stages = [(_retune_plan(s.plan, None, 1), len(s.folds)) for s in model.stages]
    return model.channels, model.labels, model.keep_largest, stages


def _drop_weights(member: EnsembleMember) -> EnsembleMember:
    return EnsembleMember(member.plan, (), member.previous and _drop_weights(member.previous))


def _retune_plan(plan: Plan, image_side: float | None, object_length: float) -> Plan:
    return replace(
        plan,
        preprocessing=replace(plan.preprocessing, image_side=image_side),
        objects=plan.objects and replace(plan.objects, length=object_length),
    )


def _merge_plans(plans: Sequence[Plan]) -> Plan:
    """Return a plan that serves every site.

    `image_side` is the source's size wherever it is set, and `length` is an upper bound.
    """
    image_side = max(plan.preprocessing.image_side or 0 for plan in plans) or None
    object_length = max(plan.objects.length if plan.objects else 0 for plan in plans)
    return _retune_plan(plans[0], image_side, object_length)


def _warn_about_differences(models: Mapping[str, Model]) -> None:
    names_by_scans: dict[tuple[str, ...], str] = {}
    for name, model in models.items():
        event = model.history[-1]
        if event.details.get("guard") == "reverted":
            log.warning("%s has its parent's weights, as the guard kept them. They count.", name)
        if event.adapted and (other := names_by_scans.setdefault(event.adapted, name)) != name:
            log.warning("%s and %s were adapted to the same scans, which count twice.", other, name)
    unscaled = [n for n, m in models.items() if not m.members[0].plan.preprocessing.image_side]
    if 0 < len(unscaled) < len(models):
        message = "The merged model scales each image to the source's size, unlike %s."
        log.warning(message, ", ".join(unscaled))


def _merge_calibrations(calibrations: Sequence[Calibration | None]) -> Calibration | None:
    """Keep the parent's lines, and pool the feature statistics, so that no site's are novel."""
    first = calibrations[0]
    statistics = [each.familiar for each in calibrations if each and each.familiar]
    if first is None or not statistics:
        return first
    means = np.array([each.mean for each in statistics])
    variance = np.mean(np.square([each.spread for each in statistics]), 0) + means.var(0)
    mean, spread = (tuple(each.round(5).tolist()) for each in (means.mean(0), np.sqrt(variance)))
    return replace(first, familiar=FeatureStatistics(mean, spread))


def _merge_references(by_name: Mapping[str, Reference | None]) -> Reference | None:
    """Average the heads of one origin. A model with another origin counts as having no blend."""
    selected = _select_references(by_name)
    if omitted := [name for name, each in by_name.items() if each and name not in selected]:
        log.warning(
            "The reference model of %s was fitted separately, so it cannot be averaged. %s",
            ", ".join(omitted),
            f"The merged model has that of {', '.join(selected)}."
            if selected
            else "The merged model has none, and the next `adapt` fits one.",
        )
    references = list(selected.values())
    if not references:
        return None
    blends = [each.blend for each in references if each.blend]
    weight = fmean([each.weight for each in blends] + [0] * (len(by_name) - len(blends)))
    blend = None
    if weight >= _MIN_BLEND_WEIGHT:
        blend = Blend(_average_heads(each.head for each in blends), weight)
    corroborations = [each.corroboration for each in references if each.corroboration is not None]
    return replace(
        references[0],
        head=_average_heads(each.head for each in references),
        blend=blend,
        corroboration=min(corroborations, default=None),
        encoder_path=next((each.encoder_path for each in references if each.encoder_path), None),
    )


def _select_references(by_name: Mapping[str, Reference | None]) -> dict[str, Reference]:
    """Return the best set of references whose heads were trained from one initial head."""
    references = {name: each for name, each in by_name.items() if each}
    independent = {name: each for name, each in references.items() if each.is_independent}
    if not independent:
        # A head that learnt one site's own masks says nothing about the other sites.
        is_shared = len({each and each.origin for each in by_name.values()}) == 1
        return references if is_shared else {}
    counts = Counter(each.origin for each in independent.values())
    best = max(
        independent.values(),
        key=lambda each: (each.encoder == PRETRAINED_ENCODER, counts[each.origin]),
    )
    return {name: each for name, each in independent.items() if each.origin == best.origin}


def _average_heads(heads: Iterable[Weights]) -> Weights:
    mean = _RunningMean()
    for head in heads:
        mean.add_weights(head)
    return mean.compute_mean()
