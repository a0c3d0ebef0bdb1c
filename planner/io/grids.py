"""Convert affines, and align one scan with the grid of another."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel import affines, orientations

from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.io.validation import format_shape
from siteadapt.planner.runtime.errors import InputError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MILLIMETRES_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("um", "µm", "μm", "\\u00b5m", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("angstrom", "å", "\\u00c5"), 1e-7),
}
# Rounded headers move a corner by hundredths of a voxel; a mistaken convention, by half a voxel.
TOLERANCE_VOXELS = 0.25


def get_millimetres_per_unit(unit: str) -> float | None:
    name = unit.strip().lower()
    singular = name.removesuffix("s") if len(name) > 3 else name  # "ms" is not a plural
    return MILLIMETRES_PER_UNIT.get(singular)


def reverse_axes(affine: Array) -> Array:
    """Convert between affines of (column, row, slice) and of (slice, row, column)."""
    return affine[:, [2, 1, 0, 3]]


def make_unpositioned_scan(array: Array, spacing: Sequence[float] = (1.0, 1.0, 1.0)) -> Scan:
    return Scan(array, np.diag([*spacing, 1.0]), has_position=False)


def check_affine(scan: Scan, path: Path) -> None:
    min_determinant = 1e-3 * np.prod(scan.spacing)
    if not np.isfinite(scan.affine).all() or abs(np.linalg.det(scan.affine)) <= min_determinant:
        raise InputError(
            path,
            "has an impossible geometry: a spacing is zero or not a number, or two axes coincide",
            "Export it again with its spacing and orientation",
        )


def align_to_grid(
    scan: Scan,
    grid: Scan,
    name: str | Path,
    grid_name: str,
    remedy: str = "Export it again on the same grid",
) -> Scan:
    """Return a view of `scan` in the storage order of `grid`, or refuse another geometry.

    `name` and `grid_name` identify the two in messages.
    """
    compare_geometry = (
        scan.has_position and grid.has_position and not _has_matching_alternative_affine(scan, grid)
    )
    if compare_geometry and (scan.storage.has_default_origin or grid.storage.has_default_origin):
        compare_geometry = _is_same_grid(_reorient_to_grid(scan, grid), grid) or not np.allclose(
            scan.spacing, grid.spacing, rtol=1e-3
        )
    if compare_geometry:
        scan = _reorient_to_grid(scan, grid)
    _check_slice_order(scan, grid, name, grid_name)
    scan = _resample_to_slices(scan, grid)
    if scan.shape != grid.shape:
        sizes = [format_shape(s[1:] if s[0] == 1 else s) for s in (scan.shape, grid.shape)]
        raise InputError(name, f"has the shape {sizes[0]}, but {grid_name} has {sizes[1]}", remedy)
    if compare_geometry and not _is_same_grid(scan, grid):
        offsets = _compute_corner_offsets(scan, grid, np.zeros(3))
        distance = np.linalg.norm(offsets @ grid.affine[:3, :3].T, axis=1).max()
        raise InputError(
            name,
            f"lies up to {distance:.3g} mm from {grid_name}: origin, spacing or direction differ",
            f"{remedy}, or copy the geometry over if only the header is wrong",
        )
    return replace(grid, array=scan.array, is_unedited_output=scan.is_unedited_output)


def pad_to_grid(scan: Scan, grid: Scan, *, trust_origin: bool = True) -> Scan:
    """Zero-pad `scan` to `grid` if it is a crop of it; otherwise return it unchanged.

    Empty margins outside `grid` are cut off. An array that was cut or resized under a copy of the
    header keeps its origin, so without `trust_origin` such a crop may only lack slices.
    """
    if not (scan.has_position and grid.has_position) or _has_matching_alternative_affine(
        scan, grid
    ):
        return scan
    if scan.array.size == 1 and not scan.array.any():  # 3D Slicer's empty segmentation
        return replace(scan, array=np.zeros((1, *grid.shape), scan.array.dtype), affine=grid.affine)
    original, scan = scan, _reorient_to_grid(scan, grid)
    start = np.rint(np.linalg.solve(grid.affine, scan.affine)[:3, 3]).astype(int)
    if (
        scan.shape in (grid.shape, (len(grid.storage.source_slice_indices or ()), *grid.shape[1:]))
        or np.abs(_compute_corner_offsets(scan, grid, start)).max() > TOLERANCE_VOXELS
        or not (trust_origin or start.any() or _lacks_only_slices(scan, grid))
    ):
        return original
    low, high = (np.clip(index, 0, grid.shape) for index in (start, start + scan.shape))
    inside = scan.array[:, *map(slice, low - start, high - start)]
    if (high <= low).any() or np.count_nonzero(inside) < np.count_nonzero(scan.array):
        return original
    array = np.pad(inside, [(0, 0), *zip(low, grid.shape - high, strict=True)])
    return replace(scan, array=array, affine=grid.affine)


def _check_slice_order(scan: Scan, grid: Scan, name: str | Path, grid_name: str) -> None:
    order = grid.storage.instance_order or scan.storage.instance_order
    if not order or scan.has_position == grid.has_position or scan.shape[1:] != grid.shape[1:]:
        return
    if scan.shape[0] == len(order):
        is_ambiguous = not _is_invariant(scan.array, order)
    else:
        is_ambiguous = scan.shape == grid.shape  # the series has been resampled
    if is_ambiguous:
        raise InputError(
            name,
            f"has an ambiguous slice order: either it or {grid_name} states no position, and the "
            "DICOM series' instance numbers do not follow its slice positions",
            "Save it as NIfTI or NRRD with the geometry of the series",
        )


def _resample_to_slices(scan: Scan, grid: Scan) -> Scan:
    """Give `scan` the slices of a resampled DICOM series, if it differs only in its slices.

    Programs convert such a series to any one spacing, or stack its slices as if they had one.
    """
    indices, count = grid.storage.source_slice_indices, scan.shape[0]
    if not indices or scan.shape[1:] != grid.shape[1:]:
        return scan
    positions = np.array(indices)
    if scan.has_position:
        transform = np.linalg.solve(grid.affine, scan.affine)
        slice_transform = np.eye(4)
        slice_transform[0, [0, 3]] = transform[0, [0, 3]]
        stretched = replace(scan, affine=grid.affine @ slice_transform)
        if _is_same_grid(scan, grid) or not _is_same_grid(scan, stretched):
            return scan
        stated = transform[0, 3] + transform[0, 0] * np.arange(count)
        is_at_ends = np.abs(stated[[0, -1]] - positions[[0, -1]]) <= TOLERANCE_VOXELS
        if count != len(indices) or not is_at_ends.any():
            if np.abs(stated[[0, -1]] - positions[[0, -1]]).max() > max(1, transform[0, 0]):
                return scan
            positions = stated
    elif count != len(indices):
        return scan
    nearest = find_nearest_slices(positions, grid.shape[0])
    return replace(scan, array=scan.array[:, nearest], affine=grid.affine)


def find_nearest_slices(positions: Array, slice_count: int) -> Array:
    """Return, for each slice of a grid, the index of the nearest of the ascending `positions`."""
    return np.searchsorted((positions[:-1] + positions[1:]) / 2, np.arange(slice_count))


def _lacks_only_slices(scan: Scan, grid: Scan) -> bool:
    """Whether `scan` is shorter along one axis, and its foreground begins at the first slice."""
    axes = np.flatnonzero(np.subtract(grid.shape, scan.shape))
    if len(axes) != 1 or scan.shape[axes[0]] > grid.shape[axes[0]]:
        return False
    return bool(np.take(scan.array[0], 0, axes[0]).any())


def _has_matching_alternative_affine(scan: Scan, grid: Scan) -> bool:
    """Whether one of the two has the geometry that another program reads from the other's file."""
    return any(
        _is_same_grid(replace(first, affine=affine), second)
        for first, second in ((scan, grid), (grid, scan))
        for affine in first.storage.alternative_affines
    ) and not _is_same_grid(_reorient_to_grid(scan, grid), grid)


def _is_same_grid(scan: Scan, grid: Scan) -> bool:
    offsets = np.abs(_compute_corner_offsets(scan, grid, np.zeros(3))).max()
    return scan.shape == grid.shape and bool(offsets <= TOLERANCE_VOXELS)


def _is_invariant(array: Array, slice_order: tuple[int, ...]) -> bool:
    return all(np.array_equal(array[:, old], array[:, new]) for new, old in enumerate(slice_order))


def _reorient_to_grid(scan: Scan, grid: Scan) -> Scan:
    # Relative to the grid, not to the body: at 45°, two files' axis codes can differ by rounding.
    transform = orientations.io_orientation(np.linalg.solve(grid.affine, scan.affine))
    array = orientations.apply_orientation(np.moveaxis(scan.array, 0, -1), transform)
    affine = scan.affine @ orientations.inv_ornt_aff(transform, scan.shape)
    return replace(scan, array=np.moveaxis(array, -1, 0), affine=affine)


def _compute_corner_offsets(scan: Scan, grid: Scan, start: Array) -> Array:
    """Return each corner's offset from its expected position, in voxels of `grid`."""
    corners = np.array(list(itertools.product(*((0, size - 1) for size in scan.shape))))
    actual = affines.apply_affine(np.linalg.solve(grid.affine, scan.affine), corners)
    return (actual - corners - start) * (np.array(grid.shape) > 1)
