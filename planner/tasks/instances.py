"""Instance segmentation: an id for each object."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from siteadapt.planner.data.labels import IGNORE_INDEX
from siteadapt.planner.io.scan import Array
from siteadapt.planner.metrics.matching import match_objects
from siteadapt.planner.ops.instances import (
    colour_instances,
    find_touching_instances,
    label_coloured_instances,
)
from siteadapt.planner.planning.objects import compute_voxel_volume
from siteadapt.planner.planning.plan import InstanceConfig, Plan
from siteadapt.planner.runtime.device import upload_tensor
from siteadapt.planner.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from siteadapt.planner.tasks.boundary import BoundaryRepresentation
from siteadapt.planner.tasks.flows import FlowRepresentation
from siteadapt.planner.tasks.loss import SegmentationLoss
from siteadapt.planner.tasks.representation import InstanceRepresentation
from siteadapt.planner.tasks.semantic import Task
from siteadapt.planner.tasks.tiling import decode_instances_in_blocks

_REPRESENTATIONS = {"boundary": BoundaryRepresentation, "flows": FlowRepresentation}
_BACKGROUND_WEIGHT = 0.05  # a predicted mask may extend beyond its object
_TOUCHING_WEIGHT = 5  # isolated objects are separated correctly whatever their maps
_BLOCK_MARGIN = 2  # in units of `InstanceConfig.length`


@dataclass(frozen=True)
class InstanceTask(Task):
    """The output channels are background, foreground, and then the representation's maps."""

    mask_dtype = np.uint32
    metrics = ("dice", "ap50")
    tuning_metric = "mean_ap"  # on few scans, AP at one IoU is too noisy
    can_detect_scale = True
    supports_ensembles = False
    supports_nnunet_export = False
    has_decoding_variants = True
    has_instance_ids = True

    @property
    def output_channels(self) -> int:
        return self.labels.output_channel_count + self._representation.output_channels

    def make_loss(
        self, force_batch_dice: bool = False, cross_entropy: bool = True
    ) -> SegmentationLoss:
        return _InstanceLoss(self, self._make_loss_plan(force_batch_dice), cross_entropy)

    def unflip_logits(self, logits: Tensor, axes: Sequence[int]) -> Tensor:
        logits = super().unflip_logits(logits, axes)
        for channel in self._representation.get_negated_channels(axes):
            logits[:, self.labels.output_channel_count + channel].neg_()
        return logits

    def decode_logits(self, slabs: Iterable[Tensor], mask: Array, spacing: Array) -> None:
        config = self._instance_config
        # A 2D image arrives as one slice, or row by row.
        singleton_axis = mask.shape.index(1) if self.plan.ndim == 2 and 1 in mask.shape[:2] else ()

        def separate_block(logits: Array) -> Array:
            maps = np.moveaxis(np.moveaxis(logits, 0, -1).squeeze(singleton_axis), -1, 0).astype(
                np.float32
            )
            foreground = maps[1] - maps[0] > logit(config.object_threshold)
            ids = self._representation.separate_instances(
                foreground, maps[2:], np.delete(spacing, singleton_axis)
            )
            # Instance norm amplifies an empty tile's noise into low-confidence objects.
            voxel_ids, probabilities = (
                ids[foreground],
                expit(maps[1][foreground] - maps[0][foreground]),
            )
            is_confident = np.bincount(voxel_ids, probabilities - config.least_sureness, 1) >= 0
            return (ids * is_confident[ids]).reshape(logits.shape[1:])

        decode_instances_in_blocks(
            (slab.half().numpy() for slab in slabs),
            mask,
            separate_block,
            margins=np.ceil(_BLOCK_MARGIN * config.length / spacing).astype(int),
            min_voxels=config.smallest / compute_voxel_volume(mask.shape, spacing),
        )

    def compute_scores(self, prediction: Tensor, reference: Tensor) -> dict[str, float] | None:
        if not (scores := super().compute_scores(prediction, reference)):
            return None
        matching = match_objects(
            label_coloured_instances(prediction.numpy()),
            label_coloured_instances(reference.numpy()),
        )
        return scores | {"ap50": matching.ap[0], "mean_ap": matching.mean_ap}

    @staticmethod
    def select_ignored_voxels(is_uncertain: Array, classes: Array) -> Array:
        """Ignore only background voxels, since a hole in an object would train a false boundary."""
        return is_uncertain & (classes == 0)

    @staticmethod
    def select_patch_centres(classes: Array) -> Array:
        """Keep only the instances that touch another, if any do: they are rare and difficult."""
        is_touching = find_touching_instances(_label_annotated_instances(classes))
        return classes * is_touching if is_touching.any() else classes

    def list_decoding_variants(self) -> list[Plan]:
        config = self._instance_config
        choices = product(
            (config.smallest, 2 * config.smallest),
            (0.5, 0.35, 0.65),
            self._representation.marker_thresholds,
        )
        variants = (
            replace(config, smallest=size, object_threshold=threshold, marker_threshold=marker)
            for size, threshold, marker in choices
        )
        return [replace(self.plan, objects=variant) for variant in variants]

    def compute_output_consistency(self, tiles: Sequence[Tensor]) -> float:
        """Compare the predicted maps with the targets of the objects that they decode to.

        At a wrong scale the foreground may be confident, but the maps describe no whole objects.
        """
        representation, spacing = self._representation, np.array(self.plan.preprocessing.spacing)
        residuals = []
        for tile in tiles:
            logits = tile.float().reshape(-1, *self.plan.patch).numpy()
            foreground, maps = logits[1] > logits[0], logits[2:]
            targets = representation.compute_targets(
                representation.separate_instances(foreground, maps, spacing), spacing
            )
            residuals.append(representation.compute_residuals(maps, targets)[foreground])
        all_residuals = np.concatenate(residuals)
        return max(0.0, 1 - float(all_residuals.sum()) / max(all_residuals.size, 1))

    def scale_object_length(self, factor: float) -> Plan:
        objects = replace(self._instance_config, length=factor * self._instance_config.length)
        return replace(self.plan, objects=objects)

    def compute_geometry_loss(
        self, logits: Tensor, classes: Tensor, process_group: ProcessGroup
    ) -> Tensor:
        """Return the loss of the maps. Targets are computed after the patch's augmentation."""
        colours = classes.cpu().numpy()
        spacing = np.array(self.plan.preprocessing.spacing)

        def compute_patch_targets(patch: Array) -> tuple[Array, Array]:
            ids = _label_annotated_instances(patch)
            return self._representation.compute_targets(ids, spacing), find_touching_instances(ids)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            # A GPU would idle meanwhile. The patches of a CPU's plan are too small for threads.
            results = list((pool.map if logits.is_cuda else map)(compute_patch_targets, colours))
        targets, is_touching = (
            torch.stack([upload_tensor(torch.from_numpy(each), logits.device) for each in arrays])
            for arrays in zip(*results, strict=True)
        )
        losses = self._representation.compute_voxel_losses(
            logits[:, self.labels.output_channel_count :].float(), targets
        )
        weights = torch.where(classes > 0, 1, _BACKGROUND_WEIGHT) * (classes != IGNORE_INDEX)
        weights = torch.where(is_touching, _TOUCHING_WEIGHT, weights)
        return process_group.all_reduce_sum(
            (losses * weights).sum()
        ) / process_group.all_reduce_sum(weights.sum()).clamp(min=1)

    def _encode_as_classes(self, mask: Array) -> Array:
        return colour_instances(mask)

    @property
    def _instance_config(self) -> InstanceConfig:
        assert self.plan.objects is not None
        return self.plan.objects

    @cached_property
    def _representation(self) -> InstanceRepresentation:
        return _REPRESENTATIONS[self._instance_config.representation](
            self._instance_config, self.plan.ndim
        )


def _label_annotated_instances(colours: Array) -> Array:
    return label_coloured_instances(np.where(colours == IGNORE_INDEX, 0, colours))


class _InstanceLoss(SegmentationLoss):
    def __init__(self, task: InstanceTask, plan: Plan, cross_entropy: bool) -> None:
        super().__init__(plan, task.labels, cross_entropy)
        self._task = task

    def __call__(
        self,
        logits: Sequence[Tensor],
        classes: Tensor,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> Tensor:
        foreground = torch.where(classes == IGNORE_INDEX, classes, classes.clamp(max=1))
        foreground_loss = super().__call__(
            [output[:, :2] for output in logits], foreground, process_group
        )
        return foreground_loss + self._task.compute_geometry_loss(logits[0], classes, process_group)
