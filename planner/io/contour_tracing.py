"""Trace the outlines of a 2D mask as polygons that any fill rule turns back into that mask."""

from collections.abc import Iterator

import numpy as np

from siteadapt.planner.io.scan import Array

# Just inside the pixel edges, so that a reader that rounds the points gets foreground pixels.
_CONTOUR_LEVEL = 0.51


def trace_polygons(plane: Array) -> list[Array]:
    """Return a polygon of (row, column) points around each component of a boolean `plane`.

    A hole is joined to its outline by a channel of zero width, the keyhole technique of DICOM
    PS3.3 C.8.8.6.3: readers disagree on whether a contour within another is a hole.
    """
    from skimage.measure import find_contours

    rows, columns = (np.flatnonzero(plane.any(axis=axis)) for axis in (1, 0))
    if not len(rows):
        return []
    padded = np.pad(plane[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    contours = [
        _insert_midpoints(contour[:-1])
        for contour in find_contours(padded, _CONTOUR_LEVEL, positive_orientation="high")
    ]
    # In quarters of a pixel, every point has integer coordinates.
    keys = [list(map(tuple, np.rint(4 * points).astype(int).tolist())) for points in contours]
    indices = {key: index for index, key in enumerate(key for ring in keys for key in ring)}
    points: list[list[float]] = []
    successors, outline_starts, hole_starts = [], [], []
    for contour, ring in zip(contours, keys, strict=True):
        successors += np.roll(np.arange(len(ring)) + len(points), -1).tolist()
        points += contour.tolist()
        row, column = min(ring)  # the leftmost point of the top edge, between two rows of pixels
        if padded[row // 4, column // 4]:
            hole_starts.append((row, column))
        else:
            outline_starts.append(indices[row, column])
    for row, column in hole_starts:
        # The channel runs left, between pixel centres, to the outline or to another hole.
        outer = next(indices[row, c] for c in range(column - 2, -1, -2) if (row, c) in indices)
        inner = indices[row, column]
        points += [points[inner], points[outer]]
        successors += [successors[inner], successors[outer]]
        successors[outer], successors[inner] = len(points) - 2, len(points) - 1
    coordinates = np.add(points, [rows[0] - 1, columns[0] - 1])
    return [
        _remove_collinear_points(coordinates[list(_iterate_cycle(successors, start))])
        for start in outline_starts
    ]


def _insert_midpoints(points: Array) -> Array:
    return np.stack([points, (points + np.roll(points, -1, axis=0)) / 2], axis=1).reshape(-1, 2)


def _iterate_cycle(successors: list[int], start: int) -> Iterator[int]:
    yield (index := start)
    while (index := successors[index]) != start:
        yield index


def _remove_collinear_points(points: Array) -> Array:
    before, after = points - np.roll(points, 1, axis=0), np.roll(points, -1, axis=0) - points
    return points[np.abs(before[:, 0] * after[:, 1] - before[:, 1] * after[:, 0]) > 1e-9]
