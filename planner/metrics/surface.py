"""Surface distance metrics: HD95, ASSD, and the surface Dice by voxel count and by area."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from siteadapt.planner.io.scan import Array

SURFACE_DICE_TOLERANCE = 2.0  # in the unit of the spacing
_SPACING_ROUNDING_FACTOR = 1 + 5e-5  # a float32 spacing must not push a distance of 2 mm past 2 mm


@dataclass(frozen=True)
class SurfaceScores:
    """`assd` is the average symmetric surface distance, and `nsd` the normalised surface Dice."""

    hd95: float
    surface_dice: float
    assd: float
    nsd: float

    @classmethod
    def from_empty_mask(cls, shape: Sequence[int], spacing: Sequence[float]) -> Self:
        """Return the worst possible scores: the array's diagonal as a distance, and else 0."""
        diagonal = compute_diagonal_length(shape, spacing)
        return cls(hd95=diagonal, surface_dice=0.0, assd=diagonal, nsd=0.0)


def compute_diagonal_length(shape: Sequence[int], spacing: Sequence[float]) -> float:
    """Return a distance that no two voxels of the scan exceed."""
    extents = [size * step for size, step in zip(shape, spacing, strict=True) if size > 1]
    return float(np.linalg.norm(extents))


def compute_surface_scores(
    prediction: Array,
    reference: Array,
    spacing: Sequence[float],
    *,
    ignored: Array | None = None,
    nsd_tolerance: float = SURFACE_DICE_TOLERANCE,
) -> SurfaceScores:
    """Compare two boolean arrays, in the unit of `spacing`.

    HD95 is the larger of the two directed 95th percentiles, and ASSD the mean over the voxels of
    both surfaces. `surface_dice` is the fraction of those voxels within SURFACE_DICE_TOLERANCE of
    the other surface, and `nsd` the fraction of both surfaces' area within `nsd_tolerance`.
    """
    predicted, expected = (_find_surface_voxels(mask, ignored) for mask in (prediction, reference))
    if not predicted.any() or not expected.any():
        return SurfaceScores.from_empty_mask(reference.shape, spacing)
    directed = _compute_directed_distances(predicted, expected, spacing)
    distances = np.concatenate(directed)
    return SurfaceScores(
        hd95=max(float(np.percentile(side, 95)) for side in directed),
        surface_dice=float(np.mean(distances <= SURFACE_DICE_TOLERANCE * _SPACING_ROUNDING_FACTOR)),
        assd=float(distances.mean()),
        nsd=_compute_nsd(prediction, reference, spacing, ignored, nsd_tolerance),
    )


def _compute_nsd(
    prediction: Array,
    reference: Array,
    spacing: Sequence[float],
    ignored: Array | None,
    tolerance: float,
) -> float:
    """Return the surface Dice of Nikolov et al. 2021, on the marching cubes surfaces."""
    cell_spacing = [step for step, size in zip(spacing, reference.shape, strict=True) if size > 1]
    if not cell_spacing:
        return 1.0  # both masks are the scan's only voxel
    cell_areas = _compute_cell_areas(cell_spacing)
    is_annotated = None if ignored is None else _encode_cells(ignored) == 0
    surfaces, areas = [], []
    for mask in (prediction, reference):
        codes = _encode_cells(mask if ignored is None else mask & ~ignored)
        surface = (codes > 0) & (codes < len(cell_areas) - 1)
        if is_annotated is not None and (surface & is_annotated).any():
            surface &= is_annotated
        surfaces.append(surface)
        areas.append(cell_areas[codes[surface]])
    limit = tolerance * _SPACING_ROUNDING_FACTOR
    distances = _compute_directed_distances(surfaces[0], surfaces[1], cell_spacing, limit)
    return float(np.average(np.concatenate(distances) <= limit, weights=np.concatenate(areas)))


def _encode_cells(mask: Array) -> Array:
    """Return a bit field for each cell of 2 × 2 (× 2) voxels, with a bit for each voxel."""
    codes = np.pad(mask.squeeze(), 1).view(np.uint8)
    for axis in range(codes.ndim):
        planes = codes.swapaxes(0, axis)
        codes = (planes[:-1] + planes[1:] * np.uint8(2**2**axis)).swapaxes(0, axis)
    return codes


def _compute_cell_areas(spacing: Sequence[float]) -> Array:
    """Return the surface area, or in 2D the contour length, for each code of `_encode_cells`."""
    steps = np.array([*spacing, 1, 1][:3])
    normals = _compute_cell_normals(len(spacing)) * steps.prod() / steps
    return np.linalg.norm(normals, axis=2).sum(axis=1)


@cache
def _compute_cell_normals(ndim: int) -> Array:
    """Return (code, triangle, axis) normals whose lengths are the triangles' areas in voxels."""
    from skimage.measure import marching_cubes

    corner_count = 2**ndim
    bits = np.arange(8).reshape((2, 2, 2), order="F") % corner_count  # extrudes a 2D cell
    normals = np.zeros((2**corner_count, 4, 3))
    for code in range(1, len(normals) - 1):
        cube = (code >> bits) & 1
        # A cell and its complement have the same surface, as in the published implementation.
        cube = 1 - cube if cube.sum() > 4 else cube
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # NumPy 2.5
            vertices, faces, *_ = marching_cubes(cube, 0.5, method="lorensen")
        first, second, third = vertices[faces.T]
        normals[code, : len(faces)] = np.cross(second - first, third - first) / 2
    return normals


def _find_surface_voxels(mask: Array, ignored: Array | None) -> Array:
    """Mark the voxels that share a face with the background or the scan's edge."""
    if ignored is None:
        return mask & ~_erode_mask(mask)
    # The structure may continue beyond the annotated region, so that border is not a surface.
    annotated = mask & ~ignored
    surface = annotated & ~_erode_mask(mask | ignored)
    return surface if surface.any() else annotated


def _erode_mask(mask: Array) -> Array:
    interior = mask.copy()
    # An axis of length one has no neighbours, so a single slice has an outline, not two faces.
    for axis in np.flatnonzero(np.array(mask.shape) > 1):
        inner, whole = np.moveaxis(interior, axis, 0), np.moveaxis(mask, axis, 0)
        inner[1:] &= whole[:-1]
        inner[:-1] &= whole[1:]
        inner[[0, -1]] = False
    return interior


def _compute_directed_distances(
    first: Array, second: Array, spacing: Sequence[float], limit: float = np.inf
) -> list[Array]:
    """Return the distances from each mask's elements to the other mask; infinite beyond `limit`."""
    masks = first, second
    indices = [np.unravel_index(np.flatnonzero(mask), mask.shape) for mask in masks]
    points = [np.column_stack(index) * np.array(spacing, float) for index in indices]
    directed = []
    for source, target in ((0, 1), (1, 0)):
        # A tree's memory grows with the surface; a distance transform's would with the volume.
        tree = KDTree(points[target], leafsize=32, balanced_tree=False, compact_nodes=False)
        is_apart = ~masks[target][indices[source]]
        distances = np.zeros(len(is_apart))
        distances[is_apart] = tree.query(points[source][is_apart], distance_upper_bound=limit)[0]
        directed.append(distances)
    return directed
