"""Semantic segmentation, which is also the base class of the other tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from siteadapt.planner.data.labels import IGNORE_INDEX, Labels
from siteadapt.planner.io.scan import Array
from siteadapt.planner.metrics.overlap import compute_structure_dice
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.tasks.decode import decode_classes
from siteadapt.planner.tasks.loss import SegmentationLoss


@dataclass(frozen=True)
class Task:
    """Trains and decodes a class per voxel. Any task's class channels come first."""

    plan: Plan
    labels: Labels

    mask_dtype: ClassVar[type] = np.uint8
    metrics: ClassVar[tuple[str, ...]] = ("dice",)
    tuning_metric: ClassVar[str] = "dice"
    can_detect_scale: ClassVar[bool] = False  # with `compute_output_consistency`
    supports_ensembles: ClassVar[bool] = True
    supports_nnunet_export: ClassVar[bool] = True
    has_decoding_variants: ClassVar[bool] = False  # in `list_decoding_variants`
    has_instance_ids: ClassVar[bool] = False  # its masks need wide integers and an object table

    @property
    def output_channels(self) -> int:
        return self.labels.output_channel_count

    def make_loss(
        self, force_batch_dice: bool = False, cross_entropy: bool = True
    ) -> SegmentationLoss:
        """Return the training loss. `force_batch_dice` overrides `plan.training.batch_dice`."""
        return SegmentationLoss(self._make_loss_plan(force_batch_dice), self.labels, cross_entropy)

    def unflip_logits(self, logits: Tensor, axes: Sequence[int]) -> Tensor:
        """Undo a flip along the spatial `axes` in (sample, channel, *patch) logits."""
        return logits.flip([2 + axis for axis in axes]) if axes else logits

    def decode_logits(self, slabs: Iterable[Tensor], mask: Array, spacing: Array) -> None:
        """Fill the zeroed `mask` from consecutive slabs of logits."""
        for slab in slabs:
            mask[: slab.shape[1]] = decode_classes(slab, self.labels, threshold=0).cpu().numpy()
            mask = mask[slab.shape[1] :]

    def decode_to_classes(
        self, slabs: Iterable[Tensor], shape: Sequence[int], spacing: Array
    ) -> Tensor:
        """Return a mask of class indices, encoded like the training labels."""
        mask: Array = np.zeros(shape, self.mask_dtype)
        self.decode_logits(slabs, mask, spacing)
        return torch.from_numpy(self._encode_as_classes(mask))

    def compute_scores(self, prediction: Tensor, reference: Tensor) -> dict[str, float] | None:
        """Return `metrics` and `tuning_metric` for two class masks, or None if both are empty.

        Dice is the mean over the structures in `reference`, and 0 if there is none.
        """
        dice = compute_structure_dice(
            prediction.numpy(), reference.numpy(), self.labels, score_false_positives=False
        )
        if not dice and not prediction[reference != IGNORE_INDEX].any():
            return None
        return {"dice": float(np.mean(list(dice.values()) or 0))}

    @staticmethod
    def select_ignored_voxels(is_uncertain: Array, classes: Array) -> Array:
        """Return the uncertain voxels of the pseudo-label `classes` to leave out of the loss."""
        return is_uncertain

    @staticmethod
    def select_patch_centres(classes: Array) -> Array:
        """Return `classes` with 0 wherever no foreground patch should be centred."""
        return classes

    def list_decoding_variants(self) -> list[Plan]:
        """Return a plan for each set of decoding parameters to try on labelled scans."""
        return [self.plan]

    def compute_output_consistency(self, tiles: Sequence[Tensor]) -> float:
        """Return how well the output channels of `tiles` agree with each other, from 0 to 1."""
        return 1.0

    def scale_object_length(self, factor: float) -> Plan:
        """Return the plan for a network that was also trained on objects scaled by `factor`."""
        return self.plan

    def _encode_as_classes(self, mask: Array) -> Array:
        return mask

    def _make_loss_plan(self, force_batch_dice: bool) -> Plan:
        training = self.plan.training
        return replace(
            self.plan,
            training=replace(training, batch_dice=force_batch_dice or training.batch_dice),
        )
