"""The overlap, surface and detection metrics of each structure in one scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from siteadapt.planner.data.labels import IGNORE_INDEX, Labels
from siteadapt.planner.io.scan import Array
from siteadapt.planner.metrics.lesions import LesionCounts, count_lesions
from siteadapt.planner.metrics.overlap import Overlap, compute_overlap
from siteadapt.planner.metrics.surface import (
    SURFACE_DICE_TOLERANCE,
    SurfaceScores,
    compute_surface_scores,
)

Box = tuple[slice, ...]


@dataclass(frozen=True)
class StructureScores:
    name: str
    overlap: Overlap
    surface: SurfaceScores
    lesions: LesionCounts


def score_structures(
    prediction: Array,
    reference: Array,
    labels: Labels,
    spacing: Sequence[float],
    nsd_tolerance: float = SURFACE_DICE_TOLERANCE,
) -> tuple[StructureScores, ...]:
    """Compare two arrays of class indices, except where `reference` is IGNORE_INDEX.

    Each structure is scored within its bounding box, so many classes cost little more than one.
    """
    boxes = [ndimage.find_objects(mask, len(labels.values)) for mask in (prediction, reference)]
    worst = SurfaceScores.from_empty_mask(reference.shape, spacing)
    scores = []
    for structure in labels.structures:
        indices = labels.get_class_indices(structure)
        class_boxes = [
            box for index in indices for side in boxes if index and (box := side[index - 1])
        ]
        box = _compute_enclosing_box(class_boxes, reference.ndim)
        ignored = reference[box] == IGNORE_INDEX
        predicted = _select_classes(prediction[box], indices) & ~ignored
        expected = _select_classes(reference[box], indices)
        overlap = compute_overlap(predicted, expected)
        surface = worst
        if overlap.predicted_count and overlap.expected_count:
            unannotated = ignored if ignored.any() else None
            surface = compute_surface_scores(
                predicted, expected, spacing, ignored=unannotated, nsd_tolerance=nsd_tolerance
            )
        lesions = count_lesions(predicted, expected)
        scores.append(StructureScores(structure.name, overlap, surface, lesions))
    return tuple(scores)


def _select_classes(classes: Array, indices: Sequence[int]) -> Array:
    selected = np.zeros(classes.shape, bool)
    for index in indices:
        selected |= classes == index
    return selected


def _compute_enclosing_box(boxes: Sequence[Box], ndim: int) -> Box:
    """Return the box around all `boxes`, with a one-voxel margin for the surface test."""
    if not boxes:
        return (slice(0, 1),) * ndim
    return tuple(
        slice(max(min(span.start for span in spans) - 1, 0), max(span.stop for span in spans) + 1)
        for spans in zip(*boxes, strict=True)
    )
