"""Label-free signals of mask quality: agreement and plausibility."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer, list_flip_axes
from siteadapt.planner.inference.zoom import predict_zoomed_logits
from siteadapt.planner.io.scan import Array
from siteadapt.planner.ops.components import compute_largest_component_fraction
from siteadapt.planner.planning.plan import InferenceConfig, Plan
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.reference.agreement import (
    compute_agreement,
    compute_confidence,
    compute_mean_score,
)
from siteadapt.planner.reference.cleaning import clean_logits
from siteadapt.planner.reference.settings import SETTINGS
from siteadapt.planner.tasks.decode import compute_structure_probabilities

_TTA_PASSES = 1.5  # the cost of the test-time augmentations, in unmirrored passes
# Enlargement and intensity transforms also change correct masks, so they are not used.
_TTA_ZOOMS = (1.0, 0.7)
_UNMIRRORED_TTA_ZOOMS = (0.85, 0.7)
_VOLUME_TOLERANCE_STDS = 1.5


@dataclass(frozen=True)
class QualitySignals:
    """The signals of one mask. Each is from 0 to 1, and is a mean over the structures.

    `raw_scores` has, for each metric, the product of the agreement and both plausibilities.
    """

    raw_scores: dict[str, float]
    agreement: float
    volume_plausibility: float
    shape_plausibility: float
    volumes: tuple[float, ...]
    reference_confidence: float | None = None

    @classmethod
    def from_blocks(
        cls, blocks: Sequence[Self], voxel_counts: Array, total_voxel_count: int
    ) -> Self:
        """Average `blocks` of an image, weighted by their foreground `voxel_counts`."""

        def compute_mean(values: list[float]) -> float:
            return float(np.average(values, weights=voxel_counts))

        volumes = (
            np.sum([block.volumes for block in blocks], axis=0)
            * total_voxel_count
            / voxel_counts.sum()
        )
        return cls(
            {
                metric: compute_mean([block.raw_scores[metric] for block in blocks])
                for metric in blocks[0].raw_scores
            },
            compute_mean([block.agreement for block in blocks]),
            compute_mean([block.volume_plausibility for block in blocks]),
            compute_mean([block.shape_plausibility for block in blocks]),
            tuple(volumes.tolist()),
            compute_mean_score(block.reference_confidence for block in blocks) or None,
        )

    def add_object_scores(self, own: Self) -> Self:
        """Add the metrics that only the model's `own` signals have, such as AP.

        They are lowered by as much as the reference lowers the foreground's Dice.
        """
        factor = min(1, self.raw_scores["dice"] / max(own.raw_scores["dice"], 1e-6))
        scores = {metric: factor * score for metric, score in own.raw_scores.items()}
        return replace(self, raw_scores=scores | self.raw_scores)


@dataclass(frozen=True)
class SegmentedScan:
    """A scan and its mask of classes, on the network's grid."""

    image: Tensor
    prior: Tensor | None
    classes: Tensor
    spacing: Array


def count_assessment_passes(plan: Plan) -> float:
    """Return the number of forward passes over a scan to predict and assess its mask."""
    return len(list_flip_axes(plan)) + _TTA_PASSES


def compute_quality_signals(
    inferer: SlidingWindowInferer,
    scan: SegmentedScan,
    profile: SourceProfile | None,
    uncertainty: Tensor | None = None,
) -> QualitySignals:
    """Return the signals, and fill `uncertainty` if given. An empty mask always scores 0."""
    labels, task = inferer.labels, inferer.task
    lookup_tables, voxel_counts = _count_structure_voxels(scan, labels)
    tta_logits = list(_predict_tta_logits(inferer, scan))
    intersections, probability_sums = np.zeros((2, len(tta_logits), len(lookup_tables)))

    def accumulate_agreement(tta_index: int) -> Iterator[Tensor]:
        offset = 0
        for slab in tta_logits[tta_index]:
            rows = slice(offset, offset := offset + slab.shape[1])
            classes, max_difference = scan.classes[rows].int(), torch.zeros(slab.shape[1:])
            for index, probabilities in enumerate(compute_structure_probabilities(slab, labels)):
                inside = lookup_tables[index][classes]
                intersections[tta_index, index] += float((probabilities * inside).sum())
                probability_sums[tta_index, index] += float(probabilities.sum())
                if uncertainty is not None:
                    torch.maximum(
                        max_difference, (probabilities - inside.float()).abs(), out=max_difference
                    )
            if uncertainty is not None:
                uncertainty[rows] += max_difference / len(tta_logits)
            yield slab

    tta_masks = (
        task.decode_to_classes(accumulate_agreement(v), scan.classes.shape, scan.spacing)
        for v in range(len(tta_logits))
    )
    scores = [task.compute_scores(tta_mask, scan.classes) or {} for tta_mask in tta_masks]
    agreement = (2 * intersections / np.maximum(voxel_counts + probability_sums, 1)).mean(axis=0)
    volumes = voxel_counts * float(scan.spacing.prod())
    volume, shape = _compute_plausibility(scan, lookup_tables.numpy(), volumes, profile)
    compute_mean = partial(_compute_structure_mean, volumes=volumes, profile=profile)
    raw = {
        m: compute_mean(np.mean([s.get(m, 0) for s in scores]) * volume * shape)
        for m in task.metrics
    }
    raw["dice"] = compute_mean(agreement * volume * shape)  # soft Dice reflects confidence
    return QualitySignals(
        raw,
        compute_mean(agreement),
        compute_mean(volume),
        compute_mean(shape),
        tuple(volumes.tolist()),
    )


def compute_reference_signals(
    inferer: SlidingWindowInferer,
    scan: SegmentedScan,
    profile: SourceProfile | None,
    logits: Tensor,
    is_blended: bool,
) -> QualitySignals:
    """Return the signals with the reference model's `logits`. Only their agreement is scored.

    A mask that `is_blended` with a head agrees with the reference by construction, so the
    U-Net's own mask counts for half.
    """
    labels = inferer.labels
    confidence = compute_confidence(logits, labels)
    if profile:
        logits = clean_logits(logits, scan.spacing * scan.classes.shape, labels, profile)
    masks = [scan.classes]
    if is_blended:
        plan = replace(inferer.plan, inference=InferenceConfig(inferer.plan.inference.overlap))
        slabs = replace(inferer, plan=plan).predict_logits(scan.image, scan.prior)
        masks.append(inferer.task.decode_to_classes(slabs, scan.classes.shape, scan.spacing))
    lookup_tables, voxel_counts = _count_structure_voxels(scan, labels)
    may_be_empty = profile is not None and max(profile.presence) < SETTINGS.min_required_presence
    agreements = (compute_agreement(mask, logits, labels) for mask in masks)
    agreement = float(np.mean([may_be_empty if each is None else each for each in agreements]))
    scores = {"dice": agreement if voxel_counts.any() else 0.0}
    volumes = voxel_counts * float(scan.spacing.prod())
    volume, shape = (
        _compute_structure_mean(values, volumes, profile)
        for values in _compute_plausibility(scan, lookup_tables.numpy(), volumes, profile)
    )
    return QualitySignals(
        scores,
        agreement,
        volume,
        shape,
        tuple(volumes.tolist()),
        confidence,
    )


def _count_structure_voxels(scan: SegmentedScan, labels: Labels) -> tuple[Tensor, Array]:
    """Return a table of the class indices of each structure, and each structure's voxel count."""
    lookup_tables = torch.zeros(len(labels.structures), 256, dtype=torch.bool)
    for table, structure in zip(lookup_tables, labels.structures, strict=True):
        table[list(labels.get_class_indices(structure))] = True
    class_counts = torch.bincount(scan.classes.flatten(), minlength=256)
    return lookup_tables, (lookup_tables * class_counts).sum(1).numpy()


def _compute_structure_mean(values: Array, volumes: Array, profile: SourceProfile | None) -> float:
    """Return the mean of `values` over the structures that are predicted or always present."""
    presence = profile.presence if profile else 0
    is_counted = (volumes > 0) | np.greater_equal(presence, SETTINGS.min_required_presence)
    return float(values[is_counted].mean()) if is_counted.any() else 0.0


def _predict_tta_logits(
    inferer: SlidingWindowInferer, scan: SegmentedScan
) -> Iterator[Iterator[Tensor]]:
    plan = replace(inferer.plan, inference=InferenceConfig(inferer.plan.inference.overlap))
    mirrored = replace(inferer, plan=plan, flip_axes=plan.training.mirror_axes)
    for zoom in _TTA_ZOOMS if mirrored.flip_axes else _UNMIRRORED_TTA_ZOOMS:
        yield predict_zoomed_logits(mirrored, scan.image, scan.prior, zoom)


def _compute_plausibility(
    scan: SegmentedScan, lookup_tables: Array, volumes: Array, profile: SourceProfile | None
) -> tuple[Array, Array]:
    """Return the volume and shape plausibility of each structure.

    These are the best possible Dice against a mask of a typical volume, and the fraction of voxels
    in the largest connected component.
    """
    volume, shape = np.ones((2, len(lookup_tables)))
    if profile is None:
        return volume, shape
    expected_volumes = profile.compute_expected_volumes(
        float(np.prod(scan.spacing * scan.classes.shape))
    )
    for index in np.flatnonzero(volumes * expected_volumes):
        if profile.spreads:
            distance = abs(math.log(volumes[index] / expected_volumes[index]))
            excess = max(0, distance - _VOLUME_TOLERANCE_STDS * profile.spreads[index])
            volume[index] = 2 / (1 + math.exp(excess))
        if profile.single_piece[index]:
            split_volume = expected_volumes[index] if profile.single_lobe[index] else None
            shape[index] = compute_largest_component_fraction(
                lookup_tables[index][scan.classes.numpy()], scan.spacing, split_volume
            )
    return volume, shape
