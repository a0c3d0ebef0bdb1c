"""Read DICOM series and multi-frame files. The grid comes from the position of every slice."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from siteadapt.planner.io.dicom_frames import Frame, read_frames
from siteadapt.planner.io.dicom_index import describe_candidates, list_candidates, read_headers
from siteadapt.planner.io.dicom_labels import is_dicom_label, open_dicom_label
from siteadapt.planner.io.dicom_pixels import read_pixels
from siteadapt.planner.io.dicom_spacing import count_slices, fit_slice_grid, resample_slices
from siteadapt.planner.io.grids import make_unpositioned_scan
from siteadapt.planner.io.scan import Array, Scan, Storage
from siteadapt.planner.io.validation import check_size
from siteadapt.planner.runtime.errors import InputError

SERIES_REMEDY = "Choose one with --series REGEX, which matches its description or its number"
_SINGLE_SERIES_REMEDY = "Keep one series in each case's directory"
_SAME_POSITION_TOLERANCE = 1e-3  # of the widest gap between slices


@dataclass(frozen=True, eq=False)
class SourceSlices:
    """The slices that a scan is read from, in the order of the scan's slices.

    Each of `frames` has its file's `path`, its `index` in that file, and its `instance_uid`.
    `grid` has the scan's geometry, and an array of zeros that takes no memory. `duplicates` pairs
    each further frame at one position with the one in `frames`.
    """

    frames: list[Frame]
    grid: Scan
    duplicates: list[tuple[Frame, Frame]]

    @property
    def slice_indices(self) -> list[int]:
        """The scan's nearest slice for each frame: 0, 1, 2, ... unless the series is resampled."""
        indices = self.grid.storage.source_slice_indices or range(len(self.frames))
        return [int(index + 0.5) for index in indices]


def read_source_slices(path: Path) -> SourceSlices:
    """Return the slices of the series that `read_scan` reads from `path`, from headers alone."""
    frames = _read_series_frames(path)
    first = frames[0]
    check_size(path, (len(frames) * first.shape[0], *first.shape[1:]))
    has_positions = all(frame.has_position for frame in frames)
    if not has_positions or (len(frames) == 1 and not first.spacing):
        if len(frames) > 1:
            raise InputError(
                path,
                f"holds {len(frames)} DICOM images that do not all state their position",
                "Export the series with its geometry, or put 2D images directly in images/",
            )
        grid = make_unpositioned_scan(_make_zeros(1, first), (1.0, *(first.spacing or (1.0, 1.0))))
        return SourceSlices(frames, grid, [])
    _check_uniform_geometry(path, frames)
    frames, duplicates = _sort_by_position(frames, first.normal)
    origin, step, indices = fit_slice_grid(path, frames, first.normal)
    affine = replace(first, position=tuple(origin)).compute_affine(step)
    is_resampled = not np.array_equal(indices, np.arange(len(frames)))
    storage = Storage(
        instance_order=_find_instance_order(frames),
        source_slice_indices=tuple(indices.tolist()) if is_resampled else None,
    )
    grid = Scan(_make_zeros(count_slices(indices), first), affine, storage=storage)
    check_size(path, grid.shape)
    return SourceSlices(frames, grid, duplicates)


def read_scan(path: Path, *, as_label: bool) -> Scan:
    if as_label and is_dicom_label(path):  # `list_segments` has failed, or has found none
        open_dicom_label(path)
        raise InputError(
            path, "holds no structure", "Export it again with its segments or contours"
        )
    source = read_source_slices(path)
    for duplicate, original in source.duplicates:
        if not np.array_equal(read_pixels([duplicate]), read_pixels([original])):
            raise InputError(
                path,
                "holds several images at one position, such as echoes or time points",
                "Split the series into a directory for each, or convert it with dcm2niix",
            )
    array = read_pixels(source.frames)
    if indices := source.grid.storage.source_slice_indices:
        array = resample_slices(array, np.array(indices), is_label=as_label)
    return source.grid.replace_array(array)


def _make_zeros(slice_count: int, frame: Frame) -> Array:
    return np.broadcast_to(np.uint8(0), (1, slice_count, *frame.shape[1:]))


def _sort_by_position(
    frames: list[Frame], normal: Array
) -> tuple[list[Frame], list[tuple[Frame, Frame]]]:
    """Return one frame for each position along `normal`, and the pairs that share a position."""
    depths = np.array([frame.position for frame in frames]) @ normal
    tolerance = _SAME_POSITION_TOLERANCE * np.diff(np.sort(depths)).max(initial=0)
    order = np.argsort(depths)
    unique_frames, duplicates = [], []
    for group in np.split(order, np.flatnonzero(np.diff(depths[order]) > tolerance) + 1):
        first, *others = sorted((frames[index] for index in group), key=_get_instance_key)
        unique_frames.append(first)
        duplicates += [(other, first) for other in others]
    return unique_frames, duplicates


def _get_instance_key(frame: Frame) -> tuple[float, int]:
    return frame.instance_number, frame.index


def _find_instance_order(frames: list[Frame]) -> tuple[int, ...] | None:
    """Return the order in which viewers that ignore positions stack the frames, if it differs."""
    indices = list(range(len(frames)))
    keys = list(map(_get_instance_key, frames))
    if len(set(keys)) == len(keys):
        order = sorted(indices, key=keys.__getitem__)
        return None if order == indices else tuple(order)
    # Without instance numbers they follow the file names, unless those are arbitrary.
    numbers = [[int(digits) for digits in re.findall(r"\d+", frame.path.name)] for frame in frames]
    return tuple(reversed(indices)) if numbers == sorted(numbers, reverse=True) else None


def _read_series_frames(path: Path) -> list[Frame]:
    headers = read_headers(path)
    candidates = list_candidates(headers)
    files = candidates[0].files if len(candidates) == 1 else []
    directories = {file.parent for series in candidates for file in series.files}
    # A damaged file beside the slices may be one of them, so parse it to raise its error.
    files += [
        header.path
        for header in headers
        if header.kind == "damaged" and (header.path.parent in directories or not candidates)
    ]
    frames = [frame for file in files for frame in read_frames(file)]
    if len(candidates) > 1:
        raise InputError(path, f"holds {describe_candidates(candidates)}", SERIES_REMEDY)
    if not frames:
        raise InputError(
            path,
            "holds no DICOM image (contours, segmentation objects and reports are not scans)",
            "Export the scan's series",
        )
    unique_frames = {(f.instance_uid or f.path, f.index, f.position): f for f in frames}
    return list(unique_frames.values())


def _check_uniform_geometry(path: Path, frames: list[Frame]) -> None:
    if any(len(frame.spacing) != 2 for frame in frames):
        raise InputError(path, "states no pixel spacing", "Export the series with its geometry")
    geometries = np.array([(*frame.shape, *frame.directions, *frame.spacing) for frame in frames])
    if np.ptp(geometries, axis=0).max() > 1e-3:
        raise InputError(
            path, "mixes slices of different size, spacing or direction", _SINGLE_SERIES_REMEDY
        )
