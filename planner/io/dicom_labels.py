"""Read the segments of DICOM SEG and RTSTRUCT files onto the grid of their scan."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from siteadapt.planner.io.contours import fill_contours
from siteadapt.planner.io.dicom_frames import Frame, check_pixels, parse_frame
from siteadapt.planner.io.dicom_index import read_header
from siteadapt.planner.io.dicom_pixels import decode_stored_values
from siteadapt.planner.io.dicom_provenance import CONTOUR_DATA_TAG, is_unedited_output
from siteadapt.planner.io.dicom_spacing import resample_slices
from siteadapt.planner.io.formats import DICOM, detect_format
from siteadapt.planner.io.grids import LPS_TO_RAS, TOLERANCE_VOXELS, make_unpositioned_scan
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.io.validation import COPY_AGAIN_REMEDY, check_size, make_truncation_error
from siteadapt.planner.runtime.errors import InputError

_OTHER_GRID_REMEDY = (
    "Pass the whole series on which it was drawn (--series chooses among several), or export the "
    "label again on this scan's grid"
)


@dataclass(frozen=True)
class References:
    """The UIDs by which a label refers to its scan."""

    series: frozenset[str]
    instances: frozenset[str]
    frames_of_reference: frozenset[str]


def is_dicom_label(path: Path) -> bool:
    return path.is_file() and detect_format(path) == DICOM and read_header(path).kind == "label"


def open_dicom_label(path: Path) -> "Segmentation | StructureSet":
    """Parse the header of a SEG or RTSTRUCT file. Its pixels and contours are read on demand."""
    import pydicom

    with _explain_parse_errors(path):
        dataset = pydicom.dcmread(path, defer_size=128, force=True)
        return (Segmentation if dataset.Modality == "SEG" else StructureSet)(path, dataset)


class Segmentation:
    """A binary, fractional or label map SEG. `names` maps segment numbers to names."""

    def __init__(self, path: Path, dataset: Any) -> None:
        self._path, self._dataset = path, dataset
        self._frame_count = int(dataset.get("NumberOfFrames") or 1)
        bit_count = self._frame_count * dataset.Rows * dataset.Columns * dataset.BitsAllocated
        check_pixels(path, dataset, bit_count // 8)
        self.is_unedited_output = is_unedited_output(dataset)
        self._is_label_map = dataset.get("SegmentationType") == "LABELMAP"
        self.names = {
            int(item.SegmentNumber): _get_segment_name(item)
            for item in dataset.SegmentSequence
            if item.SegmentNumber or not self._is_label_map
        }
        series = dataset.get("ReferencedSeriesSequence", [])
        sources = [*dataset.get("SourceImageSequence", [])]
        if not series:
            for groups in dataset.get("PerFrameFunctionalGroupsSequence", [])[:1]:
                sources += _collect_items(groups, "DerivationImageSequence", "SourceImageSequence")
        self.references = References(
            _collect_uids(series, "SeriesInstanceUID"),
            _collect_uids(sources, "ReferencedSOPInstanceUID"),
            _collect_uids([dataset], "FrameOfReferenceUID"),
        )

    def read_mask(self, number: int, image: Scan | None) -> Scan:
        """Return a segment on the grid of `image`, or on the grid that all frames span."""
        with _explain_parse_errors(self._path):
            canvas = _Canvas(self._path, image or self._own_grid)
            for frame, frame_number in self._frames:
                if self._is_label_map or frame_number == number:
                    canvas.draw_frame(frame, self._read_plane(frame, number))
            return replace(canvas.to_scan(), is_unedited_output=self.is_unedited_output)

    def _read_plane(self, frame: Frame, number: int) -> Array:
        dataset, size = self._dataset, frame.shape[1] * frame.shape[2]
        syntax = dataset.file_meta.get("TransferSyntaxUID")
        if dataset.BitsAllocated == 1 and not (syntax and syntax.is_compressed):
            # Unpacking all frames would take eight times the file. They need not end on a byte.
            start, offset = divmod(frame.index * size, 8)
            packed = np.frombuffer(dataset.PixelData[start : start + size // 8 + 2], np.uint8)
            plane = np.unpackbits(packed, bitorder="little")[offset : offset + size]
        else:
            plane = self._stored_values.reshape(-1, size)[frame.index]
        plane = plane.reshape(frame.shape[1:])
        if self._is_label_map:
            return plane == number
        return plane > (dataset.get("MaximumFractionalValue") or 0) / 2

    @cached_property
    def _stored_values(self) -> Array:
        return decode_stored_values(self._path)

    @cached_property
    def _frames(self) -> list[tuple[Frame, int | None]]:
        """Each frame, with the number of its segment."""
        dataset = self._dataset
        shape, frames = (1, dataset.Rows, dataset.Columns), []
        for index in range(self._frame_count):
            groups = [
                *dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
                *dataset.get("SharedFunctionalGroupsSequence", []),
            ]
            items = [i for group in groups for i in group.get("SegmentIdentificationSequence", [])]
            number = None if self._is_label_map else int(items[0].ReferencedSegmentNumber)
            frames.append((parse_frame(self._path, dataset, index, shape), number))
        return frames

    @cached_property
    def _own_grid(self) -> Scan:
        frames = [frame for frame, _ in self._frames]
        first = frames[0]
        if not first.has_geometry:
            return make_unpositioned_scan(np.zeros((1, 1, *first.shape[1:]), bool))
        positions = np.array([frame.position for frame in frames])
        depths = positions @ first.normal
        gaps = np.diff(np.sort(depths))
        gaps = gaps[gaps > 0.01 * first.thickness]
        slice_count, step = 1, first.normal * first.thickness
        if len(gaps):
            # Empty slices may be omitted, so the smallest gap may span several slices.
            ratio = gaps.min() / first.thickness
            multiple = round(ratio) if ratio > 1 and abs(ratio - round(ratio)) < 0.01 else 1
            slice_count += round(np.ptp(depths) / gaps.min() * multiple)
            step = (positions[depths.argmax()] - positions[depths.argmin()]) / (slice_count - 1)
        affine = frames[depths.argmin()].compute_affine(step)
        check_size(self._path, shape := (1, slice_count, *first.shape[1:]))
        return Scan(np.broadcast_to(False, shape), affine)


class StructureSet:
    """An RTSTRUCT. `names` maps ROI numbers to names; points and open lines are not structures."""

    def __init__(self, path: Path, dataset: Any) -> None:
        self._path = path
        element = dataset.get_item("ROIContourSequence", keep_deferred=True)
        is_deferred = element.is_raw and element.value is None
        if is_deferred and element.value_tell + element.length > path.stat().st_size:
            raise make_truncation_error(path)  # pydicom would return the first contours
        self._contours: dict[int, list[Any]] = defaultdict(list)
        for item in dataset.ROIContourSequence:
            self._contours[int(item.ReferencedROINumber)] += item.get("ContourSequence") or []
        self.is_unedited_output = is_unedited_output(dataset)
        rois = dataset.StructureSetROISequence
        self.names = {
            number: str(roi.get("ROIName") or "").strip() or f"ROI {number}"
            for roi in rois
            if not (contours := self._contours[number := int(roi.ROINumber)])
            or any(map(_is_closed, contours))
        }
        series = _collect_items(
            dataset,
            "ReferencedFrameOfReferenceSequence",
            "RTReferencedStudySequence",
            "RTReferencedSeriesSequence",
        )
        first_contours = [items[0] for items in self._contours.values() if items]
        images = [i for item in first_contours for i in item.get("ContourImageSequence") or []]
        self.references = References(
            _collect_uids(series, "SeriesInstanceUID"),
            _collect_uids(images, "ReferencedSOPInstanceUID"),
            _collect_uids(rois, "ReferencedFrameOfReferenceUID"),
        )

    def read_mask(self, number: int, image: Scan | None) -> Scan:
        """Return the voxels of `image` whose centres lie within the contours of an ROI."""
        if image is None or not image.has_position:
            raise InputError(
                self._path,
                "holds contours, which need the grid of a scan with a position",
                "Pass a directory or a manifest that also holds its DICOM series",
            )
        with _explain_parse_errors(self._path):
            contours = list(filter(_is_closed, self._contours[number]))
            canvas = _Canvas(self._path, image)
            canvas.draw_contours(
                list(map(_parse_points, contours)),
                is_xor=any(item.ContourGeometricType == "CLOSEDPLANAR_XOR" for item in contours),
            )
            return replace(canvas.to_scan(), is_unedited_output=self.is_unedited_output)


class _Canvas:
    """A mask that has the slices of a scan's files, which resampling may have changed."""

    def __init__(self, path: Path, grid: Scan) -> None:
        self._path, self._grid = path, grid
        self._slice_indices = np.array(grid.storage.source_slice_indices or range(grid.shape[0]))
        self._mask = np.zeros((len(self._slice_indices), *grid.shape[1:]), bool)

    def to_scan(self) -> Scan:
        array = self._mask[None]
        if self._grid.storage.source_slice_indices:
            array = resample_slices(array, self._slice_indices, is_label=True)
        return self._grid.replace_array(array)

    def draw_frame(self, frame: Frame, plane: Array) -> None:
        """Add a frame, which may be cropped, flipped or transposed against the grid."""
        if not (frame.has_geometry and self._grid.has_position):
            if self._mask.shape != (1, *plane.shape):
                cause = "has frames that cannot be located, as it or its scan states no position"
                raise InputError(self._path, cause, _OTHER_GRID_REMEDY)
            self._mask[0] |= plane
            return
        if not plane.any():
            return
        transform = np.linalg.solve(self._grid.affine, frame.compute_affine(frame.normal))[:3]
        steps = np.rint(transform[:, 1:3]).astype(int)
        corners = np.array(list(itertools.product(*((0, size - 1) for size in plane.shape))))
        # Each corner implies an origin, and they agree if the frame is on the grid.
        origins = transform[:, 3] + corners @ (transform[:, 1:3] - steps).T
        origin = np.rint(origins.mean(axis=0)).astype(int)
        errors = np.abs(origins - origin)
        if not steps[0].any():
            origin[0], errors[:, 0] = self._find_slice(origins[:, 0]), 0
        if errors.max() > TOLERANCE_VOXELS or (np.abs(steps).sum(axis=0) != 1).any():
            cause = "has frames of another origin, spacing or direction than its scan"
            raise InputError(self._path, cause, _OTHER_GRID_REMEDY)
        indices = origin[:, None] + steps @ np.nonzero(plane)
        is_resampled = steps[0].any() and self._grid.storage.source_slice_indices
        if is_resampled or indices.min() < 0 or (indices.max(axis=1) >= self._mask.shape).any():
            raise InputError(self._path, "has voxels outside its scan's slices", _OTHER_GRID_REMEDY)
        self._mask[tuple(indices)] = True

    def draw_contours(self, contours: list[Array], *, is_xor: bool) -> None:
        """Fill contours that are given as LPS points, on whichever planes of the grid they lie."""
        transform = np.linalg.solve(self._grid.affine, LPS_TO_RAS)
        polygons = [apply_affine(transform, points) for points in contours if len(points)]
        if not polygons:
            return
        # A scan that was converted to NIfTI may have its slices on any axis.
        extents = np.mean([np.ptp(polygon, axis=0) for polygon in polygons], axis=0)
        axis = int(extents.round(2).argmin())
        by_slice = defaultdict(list)
        for polygon in polygons:
            index = self._find_slice(polygon[:, axis], axis)
            by_slice[index].append(np.delete(polygon, axis, axis=1))
        planes = np.moveaxis(self._mask, axis, 0)
        for index, slice_polygons in by_slice.items():
            planes[index] = fill_contours(slice_polygons, planes.shape[1:], is_xor=is_xor)

    def _find_slice(self, coordinates: Array, axis: int = 0) -> int:
        """Return the index of the slice in which all `coordinates` along `axis` lie."""
        positions = np.arange(self._grid.shape[axis]) if axis else self._slice_indices
        index = int(np.abs(positions - coordinates.mean()).argmin())
        distance = np.abs(coordinates - positions[index]).max()
        if distance > TOLERANCE_VOXELS * np.diff(positions).min(initial=1):
            millimetres = distance * self._grid.spacing[axis]
            cause = f"is drawn up to {millimetres:.3g} mm from the nearest slice of its scan"
            raise InputError(self._path, cause, _OTHER_GRID_REMEDY)
        return index


@contextmanager
def _explain_parse_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except Exception:
        # The parser's own messages quote the file's content, which may be a patient's name.
        raise InputError(path, "is a damaged DICOM label", COPY_AGAIN_REMEDY) from None


def _get_segment_name(item: Any) -> str:
    codes = item.get("SegmentedPropertyTypeCodeSequence") or []
    names = [item.get("SegmentLabel"), *(code.get("CodeMeaning") for code in codes)]
    return str(next(filter(None, names), f"Segment {item.SegmentNumber}")).strip()


def _collect_items(dataset: Any, *keywords: str) -> list[Any]:
    """Return the items of the nested sequences that `keywords` name."""
    items = [dataset]
    for keyword in keywords:
        items = [child for item in items for child in item.get(keyword) or []]
    return items


def _collect_uids(items: Any, keyword: str) -> frozenset[str]:
    return frozenset(str(item.get(keyword)) for item in items if item.get(keyword))


def _is_closed(contour: Any) -> bool:
    return bool(contour.ContourGeometricType.startswith("CLOSED"))


def _parse_points(contour: Any) -> Array:
    # From the raw text, since pydicom would create an object for each number.
    text = contour.get_item(CONTOUR_DATA_TAG).value or b""
    points = np.array(text.strip(b"\0 ").split(b"\\") if text else [], float).reshape(-1, 3)
    if len(points) < int(contour.get("NumberOfContourPoints") or 0) - 1:
        raise ValueError("ContourData is truncated")
    return points
