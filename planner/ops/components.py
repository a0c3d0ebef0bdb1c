"""Bounding boxes, connected components, and splitting components at constrictions."""

import numpy as np
from scipy import ndimage

from siteadapt.planner.io.scan import Array

_EROSION_GRID_SIZE = 48  # voxels per axis; enough to find a constriction
_EROSION_RADIUS_FRACTION = 0.2  # of the side of a cube with the structure's volume


def find_nonzero_box(image: Array) -> tuple[slice, ...]:
    """Return the bounding box of voxels that are non-zero in any channel, or the whole image."""
    is_nonzero = np.asarray(image.any(axis=0))
    if not is_nonzero.any():
        return tuple(slice(0, size) for size in is_nonzero.shape)
    occupied = (np.flatnonzero(is_nonzero.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in occupied)


def label_connected_components(mask: Array) -> Array:
    """Label the components of `mask` from 1. Voxels that share a corner are connected."""
    return ndimage.label(mask, np.ones((3,) * mask.ndim))[0]


def split_by_erosion(mask: Array, spacing: Array, volume: float) -> Array:
    """Label the components of `mask`, split at constrictions that are narrow for `volume`."""
    box = find_nonzero_box(mask[None])
    padded = np.pad(mask[box], [(int(size > 1),) * 2 for size in mask.shape])
    inner = tuple(slice(1, -1) if size > 1 else slice(None) for size in mask.shape)
    is_extended = np.greater(mask.shape, 1)
    side = (volume / spacing[~is_extended].prod()) ** (1 / max(1, is_extended.sum()))
    cores = label_connected_components(
        ndimage.distance_transform_edt(padded, spacing)[inner] > _EROSION_RADIUS_FRACTION * side
    )
    components = label_connected_components(mask[box])
    if cores.max() > 1:
        nearest = ndimage.distance_transform_edt(cores == 0, spacing, False, True)
        pairs = components.astype(np.int64) * (cores.max() + 1) + cores[tuple(nearest)]
        components[mask[box]] = 1 + np.unique(pairs[mask[box]], return_inverse=True)[1]
    parts = np.zeros(mask.shape, components.dtype)
    parts[box] = components
    return parts


def compute_largest_component_fraction(
    mask: Array, spacing: Array, volume: float | None = None
) -> float:
    """Return the fraction of `mask` in its largest component.

    With the structure's typical `volume`, components are first split by erosion.
    """
    mask = mask[find_nonzero_box(mask[None])]
    if volume is None:
        components = label_connected_components(mask)
    else:
        stride = -(-np.array(mask.shape) // _EROSION_GRID_SIZE)
        coarse = mask[tuple(slice(None, None, step) for step in stride)]
        components = split_by_erosion(coarse, spacing * stride, volume)
    sizes = np.bincount(components[components > 0])
    return float(sizes.max() / sizes.sum()) if sizes.size else 1.0
