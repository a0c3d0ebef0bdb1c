"""The mean teacher (Tarvainen and Valpola 2017), with hard pseudo-labels of whole scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pydantic
import torch
from torch import Tensor

from siteadapt.adaptation.methods.adaptation_data import AdaptationData
from siteadapt.adaptation.methods.base import Method
from siteadapt.adaptation.methods.mean_teacher.modality_dropout import (
    apply_modality_dropout,
    find_dropout_channels,
)
from siteadapt.adaptation.methods.mean_teacher.teacher import Teacher
from siteadapt.planner.data.labels import IGNORE_INDEX
from siteadapt.planner.planning.plan import STRICT_CONFIG
from siteadapt.planner.training.method import StepContext
from siteadapt.planner.training.optimisers import compute_gaussian_ramp
from siteadapt.planner.training.sampler import Batch, Sampler

_RAMP_UP_FRACTION = 0.15  # of the run
_TARGET_AUGMENTATION_STRENGTH = 1.5


@pydantic.dataclasses.dataclass(frozen=True, config=STRICT_CONFIG)
class MeanTeacherOptions:
    """Switches for ablations. `cleaning` filters pseudo-labels; `stand_ins` is modality dropout."""

    correction: bool = True
    cleaning: bool = True
    stand_ins: bool = True
    guard: bool = True


@dataclass(frozen=True)
class MixedBatch:
    """`labels` has the classes of the first `images`, and `pseudo_labels` those of the rest."""

    images: Tensor
    labels: Tensor | None
    pseudo_labels: Tensor | None


class MeanTeacher(Method):
    Options = MeanTeacherOptions
    supports_source_free = True
    uses_reference = True
    ema_fraction = 0.05

    def __init__(self, data: AdaptationData, options: MeanTeacherOptions) -> None:
        super().__init__(data, options)
        self.target_sampler = replace(
            self.target_sampler,
            padding_class=IGNORE_INDEX,
            augmentation_strength=_TARGET_AUGMENTATION_STRENGTH,
        )
        self.supervised_loss = data.task.make_loss(force_batch_dice=True)
        self._teacher = Teacher(data, options.correction, options.cleaning)
        self._dropout_channels = find_dropout_channels(data.plan) if options.stand_ins else []

    def prepare_step(self, step: StepContext) -> None:
        self._teacher.update_pseudo_labels(step)
        step.scalars["plausible_share"] = self._teacher.plausible_fraction

    def sample_batch(self, step: StepContext) -> MixedBatch | None:
        source = self._sample_patches(self.source_sampler, step)
        target_sampler = replace(self.target_sampler, volumes=self._teacher.volumes)
        target = self._sample_patches(target_sampler, step)
        if source and target:
            images = torch.cat([source.images, target.images])
            return MixedBatch(images, source.classes, target.classes)
        if source:
            return MixedBatch(source.images, source.classes, None)
        return MixedBatch(target.images, None, target.classes) if target else None

    def compute_loss(self, batch: MixedBatch, step: StepContext) -> Tensor:
        logits = step.compute_logits(batch.images, self.supervised_loss.output_count)
        loss = logits[0].new_zeros((), dtype=torch.float32)
        if batch.labels is not None:
            source_logits = [output[: len(batch.labels)] for output in logits]
            loss = self.supervised_loss(source_logits, batch.labels, step.process_group)
            step.scalars["source_loss"] = loss.detach()
        if batch.pseudo_labels is not None:
            target_logits = logits[0][-len(batch.pseudo_labels) :]
            consistency_loss = self.supervised_loss(
                [target_logits], batch.pseudo_labels, step.process_group
            )
            step.scalars["consistency_loss"] = consistency_loss.detach()
            weight = compute_gaussian_ramp(step.progress / _RAMP_UP_FRACTION)
            loss = loss + weight * consistency_loss
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        return self._teacher.state.to_tensors()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._teacher.state.load_tensors(state)

    def get_corroborations(self) -> Sequence[float]:
        """Return each site's agreement of the corrected source U-Net with the reference."""
        return self._teacher.state.agreements

    def get_min_zoom(self) -> float:
        return float(self._teacher.state.min_zoom)

    def _sample_patches(self, sampler: Sampler, step: StepContext) -> Batch | None:
        """Return a batch with modality dropout, or None if `sampler` has no volumes."""
        if not sampler.volumes:
            return None
        batch = step.sample_batch(sampler)
        if not self._dropout_channels:
            return batch
        rngs = step.process_group.get_shard(step.rng.spawn(self.data.plan.training.batch))
        images = [
            apply_modality_dropout(image, self._dropout_channels, rng)
            for image, rng in zip(batch.images, rngs, strict=True)
        ]
        return Batch(torch.stack(images), batch.classes)
