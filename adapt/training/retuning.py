"""Deriving the training configuration for adaptation from the source model's.

An adaptation step has `batch` labelled patches and as many unlabelled ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from siteadapt.planner.data.records import CaseRecord
from siteadapt.planner.model.model import Model
from siteadapt.planner.planning.budget import StepBudget, Throughput, compute_patch_work
from siteadapt.planner.planning.memory import MemoryBudget
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.runtime.time_budget import EQUAL_WORK_STEP_RATIO, TEACHER_TIME_FRACTION

_LEARNING_RATE_FACTOR = 0.4  # of the source's learning rate
_LEARNING_RATE_AFTER_SGD = 3e-4
_MIN_SIZE_RATIO = 1.25  # the augmentation covers smaller changes of scale


def retune_for_steps(plan: Plan, steps: int, max_batch_size: int) -> Plan:
    """Return `plan` with `steps`, and the batch size of a source training of equal work."""
    budget = StepBudget(round(steps / EQUAL_WORK_STEP_RATIO))
    return _retune_plan(plan, _compute_batch_size(plan, budget, max_batch_size), steps)


def retune_for_seconds(
    plan: Plan, throughput: Throughput, seconds: float, max_batch_size: int, world_size: int
) -> Plan:
    """Return `plan` with a batch size and an estimated step count that fill `seconds`."""
    seconds *= 1 - TEACHER_TIME_FRACTION
    batch_size = _compute_batch_size(plan, throughput.compute_step_budget(seconds), max_batch_size)
    batch_size = math.ceil(batch_size / world_size) * world_size
    step_work = 2 * batch_size * compute_patch_work(plan)
    step_seconds = max(step_work / throughput.work_per_second, throughput.min_step_seconds)
    return _retune_plan(plan, batch_size, max(1, round(seconds / step_seconds)))


def match_resolution(plan: Plan, model: Model, target: Sequence[CaseRecord]) -> Plan:
    """Return `plan` with whole images scaled to the source's size, if the target's size differs.

    That applies where the reference scales them too. Without it, a patch of a finer image would
    lack the context that the U-Net was trained with.
    """
    reference, source = model.reference, model.source
    if not (reference and reference.is_independent and source and source.look):
        return plan
    has_pixel_sizes = source.pixel_size and all(record.pixel_size for record in target)
    if reference.geometry.pixel_size or has_pixel_sizes:
        return plan
    side = math.sqrt(math.prod(source.look.extent[1:]))
    sides = (math.sqrt(math.prod(r.shape[1:]) * math.prod(r.spacing[1:])) for r in target)
    if median(abs(math.log(each / side)) for each in sides) < math.log(_MIN_SIZE_RATIO):
        return plan
    return replace(plan, preprocessing=replace(plan.preprocessing, image_side=side))


def compute_max_batch_size(
    plan: Plan, memory: MemoryBudget | None, output_channel_count: int, world_size: int
) -> int:
    """Return the source's batch size, or less if twice as many patches exceed a GPU's `memory`."""
    if memory is None:
        return plan.training.batch
    patch_count = memory.compute_max_batch_size(plan.network, plan.patch, output_channel_count)
    return min(plan.training.batch, world_size * max(1, int(patch_count / 2)))


def _compute_batch_size(plan: Plan, budget: StepBudget, max_batch_size: int) -> int:
    return min(max(1, round(budget.work_per_step / compute_patch_work(plan))), max_batch_size)


def _retune_plan(plan: Plan, batch_size: int, steps: int) -> Plan:
    source = plan.training
    learning_rate = _LEARNING_RATE_FACTOR * source.learning_rate
    training = replace(
        source,
        batch=batch_size,
        steps=steps,
        optimiser="muon" if source.optimiser == "muon" else "adamw",
        learning_rate=_LEARNING_RATE_AFTER_SGD if source.optimiser == "sgd" else learning_rate,
        augmentation="scanner",
    )
    return replace(plan, training=training)
