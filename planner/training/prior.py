"""Augmenting a cascade's first-stage mask, so that the second stage does not learn to copy it."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from siteadapt.planner.io.scan import Array
from siteadapt.planner.ops.components import label_connected_components
from siteadapt.planner.training.spatial import list_present_classes

_MORPHOLOGICAL_OPERATIONS = (("dilate",), ("erode",), ("erode", "dilate"), ("dilate", "erode"))
_MAX_RADIUS = 8
_MAX_DELETED_FRACTION = 0.15  # of the crop


def augment_prior_mask(prior: Tensor, rng: Generator) -> Tensor:
    """Randomly dilate, erode, open or close classes, and delete small connected components."""
    classes = prior.numpy().copy()
    class_indices = np.setdiff1d(list_present_classes(prior), [0])
    if rng.random() < 0.4:
        for class_index in rng.permutation(class_indices[rng.random(len(class_indices)) < 0.5]):
            radius = rng.uniform(1, _MAX_RADIUS)
            region = _crop_to_class(classes, class_index, margin=2 * _MAX_RADIUS)
            mask = region == int(class_index)
            region[mask] = 0
            for operation in _MORPHOLOGICAL_OPERATIONS[
                rng.integers(len(_MORPHOLOGICAL_OPERATIONS))
            ]:
                mask = (
                    dilate_mask(mask, radius)
                    if operation == "dilate"
                    else ~dilate_mask(~mask, radius)
                )
            region[mask] = class_index
    if rng.random() < 0.2:
        for class_index in class_indices[rng.random(len(class_indices)) < 0.5]:
            region = _crop_to_class(classes, class_index, margin=0)
            mask = region == int(class_index)
            components = label_connected_components(mask)
            sizes = np.bincount(components[mask])[1:]
            small_components = 1 + np.flatnonzero(sizes < _MAX_DELETED_FRACTION * classes.size)
            if small_components.size:
                region[components == rng.choice(small_components)] = 0
    return torch.from_numpy(classes)


def _crop_to_class(classes: Array, class_index: int, margin: int) -> Array:
    """Return a view of the class's bounding box with `margin`; all of `classes` if it is absent."""
    mask, box = classes == int(class_index), []
    for axis in range(mask.ndim):
        is_occupied = mask.any(tuple(other for other in range(mask.ndim) if other != axis))
        start, stop = is_occupied.argmax(), len(is_occupied) - is_occupied[::-1].argmax()
        box.append(slice(max(start - margin, 0), stop + margin))
    return classes[tuple(box)]


def dilate_mask(mask: Array, radius: float) -> Array:
    """Dilate by a ball, whose `radius` is at most `_MAX_RADIUS`.

    Squared distances are separable, and those up to the radius fit in a byte. That is many times
    faster than a full distance transform.
    """
    squared_distance = ~mask * np.uint8(_MAX_RADIUS**2 + 1)
    for axis in range(mask.ndim):
        target = np.moveaxis(squared_distance, axis, 0)
        source = target.copy(order="K")
        for offset in range(1, int(radius) + 1):
            shifted = source + np.uint8(offset**2)
            np.minimum(target[offset:], shifted[:-offset], out=target[offset:])
            np.minimum(target[:-offset], shifted[offset:], out=target[:-offset])
    return squared_distance <= int(radius**2)
