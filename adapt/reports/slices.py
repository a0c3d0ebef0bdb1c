"""Choosing the slices that a report shows. All scans here are in `DISPLAY_ORIENTATION`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from siteadapt.planner.data.labels import IGNORE_INDEX
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.ops.components import label_connected_components

# Slicing this orientation along any axis gives the view that radiologists expect.
DISPLAY_ORIENTATION = "IPL"
_CELLS_PER_AXIS = 32
_CHUNK_VOXELS = 2**21
_MAX_TREE_POINTS = 30_000
_MIN_ISLAND_DISTANCE = 0.06  # of the largest extent of the scan
_MAX_VIEWS = 6

Point = tuple[int, ...]


@dataclass(frozen=True)
class SliceView:
    """Slice `index` along `axis`. `markers` are the voxels in it that get a circle."""

    axis: int
    index: int
    markers: tuple[Point, ...] = ()

    def extract_slice(self, scan: Scan) -> Array:
        """Return (channel, row, column)."""
        return np.moveaxis(scan.array, self.axis + 1, 0)[self.index]


def choose_slice_axis(scan: Scan) -> int:
    """Return the axis across the plane of acquisition."""
    if 1 in scan.shape:
        return scan.shape.index(1)
    thickest = int(np.argmax(scan.spacing))
    return thickest if scan.spacing[thickest] > 1.5 * scan.spacing[0] else 0


def choose_views(grid: Scan, region: Array, islands: Sequence[Point] = ()) -> list[SliceView]:
    """Return the planes through the largest area of `region`, and slices of other `islands`."""
    axis = choose_slice_axis(grid)
    planes = [(axis, 0)]
    if 1 not in grid.shape:
        planes = sorted(enumerate(_find_centre(region, axis)), key=lambda plane: plane[0] != axis)
    for island in islands:
        is_shown = any(island[each] == index for each, index in planes)
        if not is_shown and len(planes) < _MAX_VIEWS:
            planes.append((axis, island[axis]))
    return [
        SliceView(each, index, tuple(dict.fromkeys(p for p in islands if p[each] == index)))
        for each, index in planes
    ]


def list_stack_views(grid: Scan, region: Array, max_count: int) -> list[SliceView]:
    """Return the acquired slices that cover `region` with a margin, or all if it is empty."""
    if 1 in grid.shape:
        return []
    axis = choose_slice_axis(grid)
    first, last = 0, grid.shape[axis] - 1
    if len(occupied := np.flatnonzero(_count_by_slice(region, axis))):
        margin = max(2, (occupied[-1] - occupied[0]) // 4)
        first, last = max(first, occupied[0] - margin), min(last, occupied[-1] + margin)
    indices = np.linspace(first, last, min(max_count, last - first + 1)).round().astype(int)
    return [SliceView(axis, index) for index in indices.tolist()]


def find_false_island(mask: Scan, reference: Array) -> Point | None:
    """Return the voxel of `mask` that is farthest from its class in `reference`, if it is far.

    Both hold class indices. A class that `reference` lacks is infinitely far.
    """
    classes = mask.array[0]
    is_false = (classes != reference) & (classes > 0) & (reference != IGNORE_INDEX)
    candidates = _sample_cells(is_false)
    if not len(candidates):
        return None
    extent = float(np.max(np.multiply(mask.shape, mask.spacing)))

    def add_class_coordinate(points: Array, array: Array) -> Array:
        return np.column_stack([points * mask.spacing, 2 * extent * array[*points.T]])

    indices = np.flatnonzero(reference > 0)
    sample = indices[:: 1 + len(indices) // _MAX_TREE_POINTS]
    points = np.column_stack(np.unravel_index(sample, reference.shape))
    tree = KDTree(add_class_coordinate(points, reference))
    distances, _ = tree.query(add_class_coordinate(candidates, classes), eps=0.1)
    if distances.max() < _MIN_ISLAND_DISTANCE * extent:
        return None
    return _centre_on_component(is_false, tuple(candidates[np.argmax(distances)].tolist()))


def find_detached_component(mask: Scan) -> Point | None:
    """Return the voxel that is farthest from the largest component of its class, if it is far."""
    classes = mask.array[0]
    largest = np.zeros_like(classes)
    for index, box in enumerate(ndimage.find_objects(classes), 1):
        if box:
            components = label_connected_components(classes[box] == index)
            largest[box][components == np.bincount(components[components > 0]).argmax()] = index
    return find_false_island(mask, largest)


def _count_by_slice(region: Array, axis: int) -> Array:
    return np.array([np.count_nonzero(plane) for plane in np.moveaxis(region, axis, 0)])


def _find_centre(region: Array, axis: int) -> Point:
    """Return a voxel in the slice with most of `region`, where that is thickest."""
    areas = _count_by_slice(region, axis)
    if not areas.any():
        return tuple(size // 2 for size in region.shape)
    index = _find_middle_maximum(areas)
    plane = np.pad(np.moveaxis(region, axis, 0)[index], 1)
    offset = _find_middle_maximum(ndimage.distance_transform_edt(plane))
    centre = [coordinate - 1 for coordinate in divmod(offset, plane.shape[1])]
    centre.insert(axis, index)
    return tuple(centre)


def _find_middle_maximum(values: Array) -> int:
    indices = np.flatnonzero(values == values.max())
    return int(indices[len(indices) // 2])


def _sample_cells(region: Array) -> Array:
    """Return one voxel of `region` for each cell of a coarse grid, so that no island is lost."""
    sample, voxels = np.full((_CELLS_PER_AXIS,) * 3, -1), region.ravel()
    for start in range(0, len(voxels), _CHUNK_VOXELS):
        indices = start + np.flatnonzero(voxels[start : start + _CHUNK_VOXELS])
        coordinates = zip(np.unravel_index(indices, region.shape), region.shape, strict=True)
        sample[*(values * _CELLS_PER_AXIS // size for values, size in coordinates)] = indices
    return np.column_stack(np.unravel_index(sample[sample >= 0], region.shape))


def _centre_on_component(region: Array, point: Point) -> Point:
    """Move `point` from the edge of its component of `region` towards the middle."""
    radii = np.maximum(np.array(region.shape) // _CELLS_PER_AXIS, 2)
    starts = np.maximum(np.subtract(point, radii), 0)
    components = label_connected_components(region[*map(slice, starts, radii + point + 1)])
    voxels = np.argwhere(components == components[*(point - starts)])
    middle = voxels[np.argmin(np.square(voxels - voxels.mean(axis=0)).sum(axis=1))]
    return tuple((starts + middle).tolist())
