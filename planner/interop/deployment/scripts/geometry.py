"""Reorienting and resampling images. Arrays have the axes (channel, slice, row, column)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

Array = NDArray[Any]
Settings = dict[str, Any]

_ANISOTROPY_THRESHOLD = 3
_THICK_SLICE_RATIO = 2
_AXIS_ALIGNED_COSINE = np.cos(np.radians(15))
# Decides the tie at exactly 45° in the same way for every storage order.
_TIE_BREAKER = Rotation.from_rotvec([1e-4, 1.7e-4, 2.9e-4]).as_matrix()
_SIGNED_PERMUTATIONS = np.array(
    [
        np.eye(3)[:, order] * signs
        for order in permutations(range(3))
        for signs in product((1, -1), repeat=3)
    ]
)


@dataclass(frozen=True, eq=False)
class Image:
    """`affine` maps (slice, row, column) to RAS millimetres, or is None without a position.

    An image without a position may have `voxel_size`, in millimetres: (row, column) for a 2D
    image, and (slice, row, column) for a stack.
    """

    array: Array
    affine: Array | None = None
    voxel_size: Sequence[float] | None = None


def find_axis_map(image: Image, orientation: Settings) -> Array:
    """Return the signed permutation matrix whose column `i` selects the network's axis `i`."""
    if image.affine is None:
        axis_map = np.array(orientation["axis_map_without_position"])
    elif orientation["directions"] is None:
        axis_map = np.eye(3)
    elif orientation["is_nearest_axis"]:
        axes, signs = orientations.io_orientation(image.affine).T
        axis_map = (np.eye(3)[axes.astype(int)] * signs[:, None]) @ orientation["directions"]
    else:
        axis_map = _find_smallest_rotation(image.affine, image.array.shape[1:], orientation)
    return axis_map[:, orientation["transpose"]]


def apply_axis_map(array: Array, axis_map: Array) -> Array:
    """Return a permuted and flipped view of `array`. The transposed matrix is the inverse."""
    order = np.abs(axis_map).argmax(axis=0)
    flips = (slice(None, None, int(sign)) for sign in axis_map.sum(axis=0))
    return array.transpose(0, *(order + 1))[(slice(None), *flips)]


def find_slice_axis(spacing: Array, shape: Sequence[int]) -> tuple[int | None, float]:
    """Return the slice axis, or None for isotropic voxels, and its relative spacing."""
    if 1 in shape:
        return shape.index(1), np.inf
    finest, middle, coarsest = np.sort(spacing)
    if coarsest > 1.02 * middle:
        return int(spacing.argmax()), coarsest / middle
    if middle > 1.02 * finest:
        return int(spacing.argmin()), finest / middle
    return None, 1.0


def find_coarse_axis(*spacings: Array) -> int | None:
    """Return the axis of thick slices in the first of `spacings` that is anisotropic."""
    for spacing in spacings:
        if spacing.max() / spacing.min() > _ANISOTROPY_THRESHOLD:
            return int(spacing.argmax()) if (spacing == spacing.max()).sum() == 1 else None
    return None


def resize_nearest(volume: Array, size: int, axis: int) -> Array:
    return volume.take((2 * np.arange(size) + 1) * volume.shape[axis] // (2 * size), axis)


def resize_linear(volume: Array, shape: Sequence[int], coarse_axis: int | None) -> Array:
    """Resample one channel with half-integer voxel centres; by nearest voxel on `coarse_axis`."""
    for axis, size in enumerate(shape):
        old_size = volume.shape[axis]
        if size == old_size:
            continue
        if axis == coarse_axis:
            volume = resize_nearest(volume, size, axis)
            continue
        positions = ((np.arange(size) + 0.5) * old_size / size - 0.5).clip(0, old_size - 1)
        low, high = (volume.take(f(positions).astype(int), axis) for f in (np.floor, np.ceil))
        weights = (positions % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        volume = low + (high - low) * weights
    return volume


def resize_cubic(volume: Array, shape: Sequence[int], coarse_axis: int | None) -> Array:
    """Resample one channel with a cubic spline, clipped to the range of the values."""
    if volume.shape == tuple(shape):
        return volume
    if coarse_axis is None:
        factors = np.divide(shape, volume.shape)
        zoomed = ndimage.zoom(volume, factors, order=3, mode="nearest", grid_mode=True)
        return zoomed.clip(volume.min(), volume.max())
    plane_shape = np.delete(shape, coarse_axis).tolist()
    planes = [resize_cubic(p, plane_shape, None) for p in np.moveaxis(volume, coarse_axis, 0)]
    return resize_nearest(np.stack(planes, coarse_axis), shape[coarse_axis], coarse_axis)


def resize_classes(classes: Array, shape: Sequence[int], coarse_axis: int | None) -> Array:
    """Resample each class's mask linearly and take the argmax. The nearest voxel breaks ties."""
    nearest = classes
    for axis, size in enumerate(shape):
        nearest = resize_nearest(nearest, size, axis)
    resized, best_score = np.zeros(shape, classes.dtype), np.zeros(shape, np.float32)
    for index in np.unique(classes):
        score = resize_linear((classes == index).astype(np.float32), shape, coarse_axis)
        score += 1e-5 * (nearest == index)
        resized[score > best_score] = index
        best_score = np.maximum(best_score, score)
    return resized


def _find_smallest_rotation(affine: Array, shape: Sequence[int], orientation: Settings) -> Array:
    """Return the axis map nearest to the training scans' axes. It never mirrors the scan."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    directions = affine[:3, :3] / spacing
    overlap = directions.T @ _TIE_BREAKER @ orientation["directions"]
    is_allowed = np.linalg.det(_SIGNED_PERMUTATIONS) * np.linalg.det(overlap) > 0
    slice_axis, anisotropy = find_slice_axis(spacing, shape)
    if slice_axis is not None and orientation["slice_axis"] is not None:
        cosines = np.abs(directions[:, slice_axis])
        is_oblique = cosines.max() <= _AXIS_ALIGNED_COSINE
        is_same_plane = orientation["plane"] in (None, cosines.argmax())
        if is_oblique or 1 in shape or (is_same_plane and anisotropy >= _THICK_SLICE_RATIO):
            is_allowed &= _SIGNED_PERMUTATIONS[:, slice_axis, orientation["slice_axis"]] != 0
    scores = np.where(is_allowed, (_SIGNED_PERMUTATIONS * overlap).sum(axis=(1, 2)), -np.inf)
    return _SIGNED_PERMUTATIONS[scores.argmax()]
