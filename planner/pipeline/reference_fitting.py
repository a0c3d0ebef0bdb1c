"""Fitting a reference model within a training command."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.records import CaseRecord
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer
from siteadapt.planner.networks.build import Weights, load_network
from siteadapt.planner.pipeline.training_run import TrainingRun
from siteadapt.planner.planning.budget import compute_patch_work
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.preprocessing.resample import zip_slabs
from siteadapt.planner.preprocessing.volumes import Volume, select_evenly_spaced
from siteadapt.planner.reference.agreement import (
    blend_logits,
    compute_agreement,
    compute_confidence,
    compute_mean_score,
    resize_logits,
)
from siteadapt.planner.reference.encoders import MindEncoder
from siteadapt.planner.reference.fitting import HeadFitter
from siteadapt.planner.reference.inference import ReferencePredictor, compute_stack_work
from siteadapt.planner.reference.reference import Blend, HoldoutScores, Reference
from siteadapt.planner.reference.settings import SETTINGS
from siteadapt.planner.reference.stacks import plan_geometry, prepare_stacks
from siteadapt.planner.reference.weights_file import PRETRAINED_ENCODER, find_encoder_file
from siteadapt.planner.runtime.atomic import write_tensors
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.time_budget import (
    HOLDOUT_WORK_FRACTION,
    MAX_REFERENCE_WORK,
    MIN_REFERENCE_WORK,
    REFERENCE_WORK_FRACTION,
)
from siteadapt.planner.tasks.decode import decode_classes
from siteadapt.planner.tasks.semantic import Task
from siteadapt.planner.training.throughput import measure_throughput

log = logging.getLogger(__name__)

LabelledCase = tuple[CaseRecord, str | None]  # with the hash of its label, if that may be opened

_EARLY_PREFIX = "early."
_SCORED_WEIGHTS = (0, 0.25, 0.5, 0.75, 1)


@dataclass(frozen=True)
class ReferenceTrainer:
    """Fits heads on rank zero, and keeps each one so that a resumed run does not fit it again."""

    run: TrainingRun
    plan: Plan
    labels: Labels
    profile: SourceProfile | None

    def plan_reference(self, volumes: Sequence[Volume]) -> Reference:
        """Return a reference without a head, on the best encoder that all processes have."""
        group = self.run.process_group
        group.run_on_rank_zero(find_encoder_file)  # one download serves a shared cache
        path = find_encoder_file()
        if not all(group.map_items(lambda _: bool(path), range(group.world_size))):
            path = None
        encoder = PRETRAINED_ENCODER if path else MindEncoder.name
        geometry = plan_geometry(volumes, self.labels, self.profile)
        return Reference(encoder, geometry, head={}, encoder_path=path)

    def prepare_stacks(self, reference: Reference, cases: Sequence[LabelledCase]) -> list[Volume]:
        return prepare_stacks(
            cases, self.plan, self.profile, self.labels, reference.geometry, self.run.cache
        )

    def sample_cases[T](self, reference: Reference, cases: Sequence[T], work: float) -> list[T]:
        """Return no more of `cases` than `work` pays views for, so that no other is read."""
        fitter = HeadFitter(reference, self.plan, self.labels, self.run.device, self.run.seed)
        return select_evenly_spaced(cases, fitter.count_views(work))

    def fit_head(
        self,
        name: str,
        reference: Reference,
        load_stacks: Callable[[], Sequence[Volume]],
        work: float,
        holdout: Sequence[Volume] = (),
    ) -> tuple[Weights, Weights]:
        """Return the result of `HeadFitter.fit_head`. `name` is unique within the run."""
        trainer = self.run.trainer
        digest = compute_digest([reference.encoder, reference.geometry])
        path = trainer.workspace.scratch_directory / f"{name}-{digest}.safetensors"

        def load_or_fit() -> Weights:
            if not path.exists():
                seed = trainer.derive_seed(name)
                fitter = HeadFitter(reference, self.plan, self.labels, self.run.device, seed)
                final, early = fitter.fit_head(load_stacks(), work, holdout)
                copies = {_EARLY_PREFIX + key: early[key].clone() for key in early}
                write_tensors(path, final | copies)
            return load(path.read_bytes())

        tensors = self.run.process_group.run_on_rank_zero(load_or_fit)
        keys = [key for key in tensors if not key.startswith(_EARLY_PREFIX)]
        return {k: tensors[k] for k in keys}, {k: tensors[_EARLY_PREFIX + k] for k in keys}


@dataclass(frozen=True)
class SourceReference:
    """A fitted reference, with the logits that it gave held-out scans before it saw them."""

    reference: Reference
    holdout: Sequence[tuple[Volume, Tensor]]

    def compare_with_network(
        self, weights: Weights, plan: Plan, labels: Labels, run: TrainingRun
    ) -> Reference:
        """Add the held-out scores, and a blend if it is clearly better than the U-Net alone.

        `weights` are the U-Net's from before it saw the held-out scans.
        """
        network = run.device.move_module(load_network(plan, labels, weights))
        inferer = SlidingWindowInferer([network], plan, labels, run.device)
        rows = []
        for volume, logits in self.holdout:
            rows.append(_score_scan(inferer, volume, logits))
            if len(rows) > 1 and run.time_budget.get_remaining_seconds() <= 0:
                break
        label_agreement, confidence, *dice = map(compute_mean_score, zip(*rows, strict=True))
        scores = HoldoutScores(label_agreement, dice[-1], dice[0], confidence)
        reference = replace(self.reference, holdout=scores)
        blend_dice = np.interp(reference.weight, _SCORED_WEIGHTS, dice)
        message = "Dice on %d held-out scans: U-Net %.3f, reference model %.3f, their blend %.3f."
        log.info(message, len(rows), scores.network_dice, scores.reference_dice, blend_dice)
        if labels.instances or blend_dice < scores.network_dice + SETTINGS.min_blend_gain:
            return reference
        return replace(reference, blend=Blend(reference.head, reference.weight))


def _score_scan(
    inferer: SlidingWindowInferer, volume: Volume, logits: Tensor
) -> list[float | None]:
    """Return the label's agreement, the confidence, and the Dice at each of `_SCORED_WEIGHTS`."""
    labels, expected = inferer.labels, volume.read_classes()
    masks: list[list[Tensor]] = [[] for _ in _SCORED_WEIGHTS]
    streams = [inferer.predict_logits(volume.read_image()), resize_logits(logits, volume.shape)]
    for slab, other in zip_slabs(streams):
        for mask, weight in zip(masks, _SCORED_WEIGHTS, strict=True):
            (blended,) = blend_logits([slab], other, other.shape[1:], weight)
            mask.append(decode_classes(blended, labels, threshold=0))
    task = Task(inferer.plan, labels)  # instances are compared as one foreground
    dice = [(task.compute_scores(torch.cat(mask), expected) or {}).get("dice") for mask in masks]
    return [compute_agreement(expected, logits, labels), compute_confidence(logits, labels), *dice]


def fit_source_reference(
    trainer: ReferenceTrainer,
    cases: Sequence[LabelledCase],
    volumes: Sequence[Volume],
    holdout_indices: Sequence[int],
    work: float,
) -> SourceReference:
    """Fit a reference on the labelled `cases`, whose `volumes` are on the U-Net's grid."""
    run = trainer.run
    reference = trainer.plan_reference(volumes)
    log.info("Fitting a reference model on the encoder %s.", reference.encoder)
    holdout = trainer.prepare_stacks(reference, [cases[index] for index in holdout_indices])
    others = [case for index, case in enumerate(cases) if index not in holdout_indices]
    stack_work = [compute_stack_work(s, reference.encoder, reference.geometry) for s in holdout]
    count = max(2, int(np.searchsorted(np.cumsum(stack_work), HOLDOUT_WORK_FRACTION * work)))
    head, early_head = trainer.fit_head(
        "reference",
        reference,
        lambda: trainer.prepare_stacks(reference, trainer.sample_cases(reference, others, work)),
        max(work - sum(stack_work[:count]), work / 2),
        holdout,
    )
    reference = replace(reference, head=head)
    predictor = ReferencePredictor(reference, trainer.labels, run.device, early_head)
    pairs = list(zip(holdout_indices, holdout, strict=True))[:count]
    return SourceReference(
        reference, [(volumes[index], predictor.predict_stack(stack)) for index, stack in pairs]
    )


def compute_reference_work(run: TrainingRun, plan: Plan) -> float:
    """Return the reference's part of the run's work. With --steps, it adds to the steps.

    It is 0 if the budget is too short for a reference.
    """
    if minutes := run.time_budget.minutes:
        work = (
            REFERENCE_WORK_FRACTION * 60 * minutes * measure_throughput(run.device).work_per_second
        )
    else:
        network_work = plan.training.steps * plan.training.batch * compute_patch_work(plan)
        work = network_work * REFERENCE_WORK_FRACTION / (1 - REFERENCE_WORK_FRACTION)
    return min(work, MAX_REFERENCE_WORK) if work >= MIN_REFERENCE_WORK else 0
