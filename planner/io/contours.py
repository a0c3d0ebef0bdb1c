"""Rasterise the closed contours of one slice by pixel centres."""

import itertools
from collections.abc import Sequence

import numpy as np

from siteadapt.planner.io.scan import Array

# Some programs trace the centres of the outermost pixels, which these small shifts include.
_SHIFTS = [
    2e-3 * np.array(shift)
    for shift in itertools.product((-1, -0.5, 0.5, 1), repeat=2)
    if abs(shift[0]) != abs(shift[1])
]
_MIN_HOLE_COVERAGE = 0.9  # the fraction of a hole that lies within the structure


def fill_contours(polygons: Sequence[Array], shape: Sequence[int], *, is_xor: bool) -> Array:
    """Return the pixels whose centres lie within or on `polygons` of (row, column) vertices.

    A polygon within another is a hole. Polygons that partly overlap are united, unless `is_xor`.
    """
    if not is_xor:
        distinct = {polygon.tobytes(): polygon for polygon in polygons}
        polygons = sorted(distinct.values(), key=_compute_area, reverse=True)
    layers = np.zeros((len(_SHIFTS), *shape), bool)
    for polygon in polygons:
        start = np.clip(np.floor(polygon.min(axis=0)), 0, shape).astype(int)
        stop = np.clip(np.ceil(polygon.max(axis=0)) + 1, 0, shape).astype(int)
        boxes = layers[:, start[0] : stop[0], start[1] : stop[1]]
        for box, shift in zip(boxes, _SHIFTS, strict=True):
            inside = _fill_polygon(polygon - start + shift, box.shape)
            if is_xor:
                box ^= inside
            else:
                box[inside] = box[inside].sum() <= _MIN_HOLE_COVERAGE * inside.sum()
    return np.logical_or.reduce(layers)


def _compute_area(polygon: Array) -> float:
    rows, columns = polygon.T
    return abs(float(rows @ np.roll(columns, 1) - columns @ np.roll(rows, 1))) / 2


def _fill_polygon(polygon: Array, shape: Sequence[int]) -> Array:
    """Apply the even-odd rule along each row. `skimage.draw.polygon` tests each edge per pixel."""
    starts, ends = polygon, np.roll(polygon, -1, axis=0)
    start_rows = np.ceil(starts[:, 0]).clip(0, shape[0]).astype(int)
    end_rows = np.roll(start_rows, -1)
    counts = np.abs(end_rows - start_rows)
    edges = np.repeat(np.arange(len(polygon)), counts)
    rows = (np.minimum(start_rows, end_rows) + counts - counts.cumsum())[edges]
    rows += np.arange(len(edges))
    origins, directions = starts[edges], (ends - starts)[edges]
    columns = origins[:, 1] + (rows - origins[:, 0]) * directions[:, 1] / directions[:, 0]
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(columns).clip(0, shape[1]).astype(int)), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
