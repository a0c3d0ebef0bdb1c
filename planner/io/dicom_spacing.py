"""Fit a uniform grid to the slices of a series, whose spacing may change along the stack."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from siteadapt.planner.io.dicom_frames import Frame
from siteadapt.planner.io.grids import find_nearest_slices
from siteadapt.planner.io.scan import Array
from siteadapt.planner.runtime.errors import InputError

_POSITION_TOLERANCE = 0.1  # of the distance between slices
_MISSING_SLICE_RATIO = 1.5  # of a gap to the spacing beside it
_MIN_SECTION_GAP_COUNT = 4  # fewer wide gaps in a row may be missing slices
_MIN_SECTION_FRACTION = 0.25  # of the stack's length, for a section to set the spacing


def fit_slice_grid(
    path: Path, frames: Sequence[Frame], normal: Array
) -> tuple[Array, Array, Array]:
    """Return the origin, the step between slices, and each frame's fractional slice index.

    `frames` are sorted along `normal`. Gantry tilt makes the step differ from `normal`.
    """
    positions = np.array([frame.position for frame in frames])
    indices = np.arange(len(frames), dtype=float)
    if len(frames) == 1:
        return positions[0], normal * frames[0].thickness, indices
    extent = positions[-1] - positions[0]
    if _lies_on_grid(positions, extent / indices[-1], indices):
        return positions[0], extent / indices[-1], indices
    depths = (positions - positions[0]) @ normal
    gaps = np.diff(depths)
    sections = _find_sections(frames, gaps)
    if not _is_complete(frames, gaps, sections):
        raise InputError(
            path,
            f"has missing or unevenly spaced slices: the gaps are {gaps.min():.3g} to "
            f"{gaps.max():.3g} mm, the widest after slice {gaps.argmax() + 1} of {len(frames)}",
            "Export the whole series again, or resample it to one spacing",
        )
    section = _choose_section(gaps, sections)
    spacing = gaps[section].mean()
    step = extent * spacing / depths[-1]
    indices = (depths - depths[section[0]]) / spacing
    if not _lies_on_grid(positions, step, indices - indices[0]):
        raise InputError(
            path,
            "has slices that are shifted sideways against each other",
            "Export each acquisition as a series of its own",
        )
    # Round, so that slices on the grid are copied and not interpolated.
    indices = np.where(np.abs(indices - np.rint(indices)) < 0.01, np.rint(indices), indices)
    indices -= np.ceil(indices[0] - 0.5)
    return positions[0] - indices[0] * step, step, indices


def count_slices(indices: Array) -> int:
    """Return the number of slices of the grid on which frames have these fractional `indices`."""
    return int(indices[-1] + 0.5) + 1


def resample_slices(array: Array, indices: Array, *, is_label: bool) -> Array:
    """Resample a (channel, frame, row, column) array whose frames are at fractional `indices`.

    An image is interpolated linearly, and a label takes the nearest frame.
    """
    if is_label:
        return array[:, find_nearest_slices(indices, count_slices(indices))]
    sources = np.interp(np.arange(count_slices(indices)), indices, np.arange(len(indices)))
    result = np.empty((len(array), len(sources), *array.shape[2:]), array.dtype)
    for index, source in enumerate(sources):
        lower, upper = array[:, int(source)], array[:, int(np.ceil(source))]
        result[:, index] = lower + (upper - lower) * (source % 1)
    return result


def _lies_on_grid(positions: Array, step: Array, indices: Array) -> bool:
    deviations = np.linalg.norm(positions - positions[0] - np.outer(indices, step), axis=1)
    return bool(deviations.max() <= _POSITION_TOLERANCE * np.linalg.norm(step))


def _is_covered(frames: Sequence[Frame], gaps: Array, index: int) -> bool:
    """Whether the thicker of the slices beside gap `index` is as wide as that gap."""
    thickness = max(frames[index].thickness, frames[index + 1].thickness)
    return bool(gaps[index] <= (1 + _POSITION_TOLERANCE) * thickness)


def _find_sections(frames: Sequence[Frame], gaps: Array) -> list[Array]:
    """Return the indices of each run of equal gaps that missing slices do not explain."""
    is_change = np.abs(np.diff(gaps)) > _POSITION_TOLERANCE * gaps[:-1]
    return [
        run
        for run in np.split(np.arange(len(gaps)), np.flatnonzero(is_change) + 1)
        if len(run) >= _MIN_SECTION_GAP_COUNT
        or (len(run) > 1 and all(_is_covered(frames, gaps, index) for index in run.tolist()))
    ]


def _is_complete(frames: Sequence[Frame], gaps: Array, sections: list[Array]) -> bool:
    """Whether each gap is in a section, or is a transition no wider than a section beside it."""
    in_section = {int(index) for section in sections for index in section}
    for index in set(range(len(gaps))) - in_section:
        neighbours = [other for other in (index - 1, index + 1) if other in in_section]
        if len(neighbours) < (index > 0) + (index < len(gaps) - 1):
            return False
        if gaps[index] >= _MISSING_SLICE_RATIO * gaps[neighbours].max():
            return False
    # Every second slice of a section may be missing, which only the instance numbers show.
    increments = np.abs(np.diff([frame.instance_number for frame in frames]))
    min_increment = max(increments.min(), 1)
    return not any(
        len(section) > 1
        and (increments[section] > min_increment).all()
        and gaps[section[0]] >= _MISSING_SLICE_RATIO * gaps.min()
        and not _is_covered(frames, gaps, section[len(section) // 2])
        for section in sections
    )


def _choose_section(gaps: Array, sections: list[Array]) -> Array:
    """Return the section with the widest spacing among those that are a large part of the stack."""
    lengths = [gaps[section].sum() for section in sections]
    min_length = min(_MIN_SECTION_FRACTION * gaps.sum(), max(lengths))
    large = [item for item, length in zip(sections, lengths, strict=True) if length >= min_length]
    return max(large, key=lambda section: gaps[section].mean())
