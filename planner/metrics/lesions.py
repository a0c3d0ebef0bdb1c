"""Lesion-wise detection: matching the connected components of two masks."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from siteadapt.planner.io.scan import Array
from siteadapt.planner.ops.components import label_connected_components
from siteadapt.planner.ops.instances import count_pairs

LESION_IOU_THRESHOLD = 0.1  # low, as a shift of one voxel halves the IoU of a small lesion


@dataclass(frozen=True)
class LesionCounts:
    expected: int
    predicted: int
    detected: int


def count_lesions(prediction: Array, reference: Array) -> LesionCounts:
    """Count the components of two boolean arrays, and the most one-to-one matches among them.

    Two components can match if their IoU exceeds LESION_IOU_THRESHOLD.
    """
    is_foreground = prediction | reference
    predicted_ids, expected_ids = (
        label_connected_components(mask)[is_foreground] for mask in (prediction, reference)
    )
    predicted_sizes, expected_sizes = (
        np.bincount(ids, minlength=1) for ids in (predicted_ids, expected_ids)
    )
    is_shared = (predicted_ids > 0) & (expected_ids > 0)
    rows, columns, intersection = count_pairs(predicted_ids[is_shared], expected_ids[is_shared])
    iou = intersection / (predicted_sizes[rows] + expected_sizes[columns] - intersection)
    graph = csr_array((iou, (rows, columns)), (len(predicted_sizes), len(expected_sizes)))
    matches = maximum_bipartite_matching(graph > LESION_IOU_THRESHOLD)
    return LesionCounts(
        len(expected_sizes) - 1, len(predicted_sizes) - 1, int(np.sum(matches >= 0))
    )
