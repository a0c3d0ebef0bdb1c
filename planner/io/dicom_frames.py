"""Parse the geometry and value encoding of each DICOM frame. No patient field is read."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from siteadapt.planner.io.grids import LPS_TO_RAS
from siteadapt.planner.io.scan import Array
from siteadapt.planner.io.validation import (
    COPY_AGAIN_REMEDY,
    check_file_present,
    check_size,
    make_truncation_error,
)
from siteadapt.planner.runtime.errors import InputError

_PIXEL_TAGS = (0x7FE00010, 0x7FE00008, 0x7FE00009)
_UNDEFINED_LENGTH = 0xFFFFFFFF
_DEFLATED_SYNTAX = "1.2.840.10008.1.2.1.99"
_RLE_SYNTAX = "1.2.840.10008.1.2.5"
_NON_IMAGE_MODALITIES = {"RTSTRUCT", "RTDOSE", "RTPLAN", "SEG", "SR", "PR", "KO", "REG", "DOC"}


@dataclass(frozen=True, eq=False)
class Frame:
    """The header of one slice.

    `position` and `directions` are in LPS. `spacing` is between rows, then between columns.
    """

    path: Path
    index: int
    series_uid: str
    instance_uid: str
    shape: tuple[int, int, int]  # samples, rows, columns
    position: tuple[float, ...]
    directions: tuple[float, ...]
    spacing: tuple[float, ...]
    thickness: float
    rescale: tuple[float, float]  # slope, intercept
    is_localizer: bool
    instance_number: float = 0
    modality_lut: tuple[int, Array] | None = None  # first stored value, table
    padding_range: tuple[int, int] | None = None  # stored values, inclusive
    inversion_sum: int | None = None  # a MONOCHROME1 value plus its inverse
    needs_pydicom: bool = False

    @property
    def has_position(self) -> bool:
        return len(self.position) == 3 and len(self.directions) == 6

    @property
    def has_geometry(self) -> bool:
        return self.has_position and bool(self.spacing)

    @property
    def normal(self) -> Array:
        return np.cross(self.directions[:3], self.directions[3:])

    def compute_affine(self, slice_step: Array) -> Array:
        """Return the RAS affine of a stack that starts at this frame. `slice_step` is in LPS."""
        along_row, along_column = np.reshape(self.directions, (2, 3))
        affine = np.eye(4)
        affine[:3] = np.column_stack(
            [slice_step, along_column * self.spacing[0], along_row * self.spacing[1], self.position]
        )
        return LPS_TO_RAS @ affine


def read_frames(path: Path) -> list[Frame]:
    """Return the frames of a file: none for reports, contours and other non-image objects."""
    import pydicom

    check_file_present(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parse_frames(path, pydicom.dcmread(path, defer_size=1024, force=True))
    except (InputError, PermissionError):
        raise
    except Exception:
        # The parser's own messages quote the file's content, which may be a patient's name.
        raise InputError(path, "is a damaged DICOM file", COPY_AGAIN_REMEDY) from None


def is_image(header: Any) -> bool:
    """Whether a pydicom dataset is an image, and not a report, a label, a spectrum or an index."""
    sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    class_name = sop_class.name if sop_class else "Image Storage"
    if header.get("Modality") in _NON_IMAGE_MODALITIES or "Spectroscopy" in class_name:
        return False
    return "Image Storage" in class_name or "Rows" in header


def _parse_frames(path: Path, header: Any) -> list[Frame]:
    if not is_image(header):
        return []
    frame_count = int(header.get("NumberOfFrames") or 1)
    shape = (int(header.get("SamplesPerPixel") or 1), int(header.Rows), int(header.Columns))
    check_size(path, (shape[0] * frame_count, *shape[1:]))
    check_pixels(path, header, frame_count * shape[1] * shape[2] * int(header.BitsAllocated) // 8)
    if "MOSAIC" in header.get("ImageType", ()):
        raise InputError(path, "is a mosaic of slices", "Convert the series with dcm2niix")
    if frame_count > 1 and "PerFrameFunctionalGroupsSequence" not in header:
        raise InputError(
            path,
            f"holds {frame_count} frames without their positions, as a cine loop does",
            "Convert it to NIfTI if it is a volume, or export the frames as 2D images",
        )
    encoding = _read_value_encoding(header, shape[0])
    frames = [parse_frame(path, header, index, shape) for index in range(frame_count)]
    # GDCM applies one rescale to all frames of a file.
    encoding["needs_pydicom"] |= len({frame.rescale for frame in frames}) > 1
    return [replace(frame, **encoding) for frame in frames]


def _read_value_encoding(header: Any, sample_count: int) -> dict[str, Any]:
    """Return the fields of `Frame` that say how stored values become output values."""
    is_signed = header.get("PixelRepresentation") == 1

    def to_stored_value(value: int | bytes) -> int:
        # Writers confuse the value representations US and SS.
        word = int.from_bytes(value, "little") if isinstance(value, bytes) else value % 2**16
        return word - 2**16 if is_signed and word >= 2**15 else word

    fields: dict[str, Any] = {}
    if header.get("PhotometricInterpretation") == "MONOCHROME1":
        fields["inversion_sum"] = -1 if is_signed else 2 ** int(header.BitsStored) - 1
    padding, limit = header.get("PixelPaddingValue"), header.get("PixelPaddingRangeLimit")
    if padding is not None:
        bounds = to_stored_value(padding), to_stored_value(padding if limit is None else limit)
        fields["padding_range"] = min(bounds), max(bounds)
    for lut in header.get("ModalityLUTSequence", [])[:1]:
        entry_count, first_value, _ = lut.LUTDescriptor
        table = lut.LUTData
        if isinstance(table, bytes):
            word_type = "<u2" if header.original_encoding[1] else ">u2"
            table = np.frombuffer(table, "u1" if len(table) == entry_count else word_type)
        fields["modality_lut"] = to_stored_value(first_value), np.array(table, np.float32, ndmin=1)
    # GDCM scrambles colour planes of more than 8 bits, and rejects some valid RLE of 8 bits.
    syntax = header.file_meta.get("TransferSyntaxUID")
    is_planar = syntax == _RLE_SYNTAX or (
        header.get("PlanarConfiguration") == 1 and syntax and not syntax.is_compressed
    )
    is_affected = header.BitsAllocated > 8 or header.get("PhotometricInterpretation") == "RGB"
    # It also rejects signed MONOCHROME1 that has unused bits.
    is_rejected = fields.get("inversion_sum") == -1 and header.BitsStored < header.BitsAllocated
    fields["needs_pydicom"] = bool(is_planar and sample_count > 1 and is_affected) or is_rejected
    return fields


def check_pixels(path: Path, header: Any, size: int) -> None:
    """Refuse a file that holds less than `size` bytes of uncompressed pixels."""
    pixels = [header.get_item(tag, keep_deferred=True) for tag in _PIXEL_TAGS if tag in header]
    if not pixels:
        raise make_truncation_error(path)
    syntax = header.file_meta.get("TransferSyntaxUID")
    if pixels[0].length == _UNDEFINED_LENGTH or syntax == _DEFLATED_SYNTAX:
        return
    if pixels[0].length < size or pixels[0].value_tell + pixels[0].length > path.stat().st_size:
        raise make_truncation_error(path)


def parse_frame(path: Path, header: Any, index: int, shape: tuple[int, int, int]) -> Frame:
    """Return frame `index` of a pydicom dataset, without its value encoding."""
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
        *header.get("SharedFunctionalGroupsSequence", []),
    ]

    def read_numbers(sequence: str, keyword: str) -> tuple[float, ...]:
        for item in (*(item for group in groups for item in group.get(sequence, [])), header):
            if keyword in item and item[keyword].VM:
                value = item[keyword].value
                return tuple(map(float, value if item[keyword].VM > 1 else [value]))
        return ()

    def read_spacing(keyword: str) -> tuple[float, ...]:
        spacing = read_numbers("PixelMeasuresSequence", keyword)
        # An uncalibrated image may state 0 by 0.
        return spacing if len(spacing) == 2 and all(size > 0 for size in spacing) else ()

    def read_number(sequence: str, keyword: str, default: float) -> float:
        return (*read_numbers(sequence, keyword), 0.0)[0] or default

    directions = read_numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    return Frame(
        path=path,
        index=index,
        series_uid=str(header.get("SeriesInstanceUID", "")),
        instance_uid=str(header.get("SOPInstanceUID", "")),
        shape=shape,
        position=read_numbers("PlanePositionSequence", "ImagePositionPatient"),
        directions=directions if any(directions) else (),
        spacing=read_spacing("PixelSpacing") or read_spacing("ImagerPixelSpacing"),
        thickness=read_number("PixelMeasuresSequence", "SliceThickness", 1.0),
        rescale=(
            read_number("PixelValueTransformationSequence", "RescaleSlope", 1.0),
            read_number("PixelValueTransformationSequence", "RescaleIntercept", 0.0),
        ),
        instance_number=_read_instance_number(header),
        is_localizer="LOCALIZER" in header.get("ImageType", ()),
    )


def _read_instance_number(header: Any) -> float:
    try:
        return float(header.InstanceNumber)
    except (AttributeError, TypeError, ValueError):  # absent, empty or overwritten by anonymisation
        return 0
