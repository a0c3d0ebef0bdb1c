"""Decode the pixels of DICOM frames, and apply the Modality LUT and padding."""

import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from siteadapt.planner.io.ascii_paths import alias_input_path
from siteadapt.planner.io.dicom_frames import Frame
from siteadapt.planner.io.scan import Array
from siteadapt.planner.io.validation import COPY_AGAIN_REMEDY
from siteadapt.planner.runtime.errors import InputError

_AIR_HOUNSFIELD = -1024
_IMPLICIT_SYNTAX = "1.2.840.10008.1.2"
_MULTI_FRAME_CAPTURE_CLASS = "1.2.840.10008.5.1.4.1.1.7.3"


def read_pixels(frames: list[Frame]) -> Array:
    """Return the frames' values as a (channel, slice, row, column) array."""
    sample_count, row_count, column_count = frames[0].shape
    array = np.empty((sample_count, len(frames), row_count, column_count), np.float32)
    indices_by_file: dict[Path, list[int]] = defaultdict(list)
    for index, frame in enumerate(frames):
        indices_by_file[frame.path].append(index)
    padding_masks: dict[int, Array] = {}
    for indices in indices_by_file.values():
        first = frames[indices[0]]
        values = _decode_file(first)
        if values.shape[-1] != len(array):  # the decoder expanded a palette to RGB
            array = np.repeat(array, values.shape[-1], axis=0)
        for index in indices:
            frame = frames[index]
            plane = values[frame.index]
            if frame.needs_pydicom:
                plane = _rescale_stored_values(plane, frame)
            if len(array) == 1 and (first.padding_range or first.modality_lut is not None):
                plane, is_padding = _transform_stored_values(plane, frame)
                padding_masks[index] = np.packbits(is_padding)
            array[:, index] = np.moveaxis(plane, -1, 0)
    if padding_masks:
        _fill_padding(array[0], padding_masks)
    return array


def decode_stored_values(path: Path) -> Array:
    """Return a file's stored values, frames first. GDCM decodes what pydicom has no plugin for."""
    import pydicom
    from pydicom.pixels import get_decoder, pixel_array

    with warnings.catch_warnings(action="ignore"):
        source = pydicom.dcmread(path, force=True)
        syntax = source.file_meta.setdefault("TransferSyntaxUID", _IMPLICIT_SYNTAX).value
        if get_decoder(syntax).is_available:
            with suppress(RuntimeError):  # the plugin may not support this bit depth
                return pixel_array(source)
        # A copy with only the pixel fields keeps GDCM from rescaling and inverting.
        copy = source.group_dataset(0x0028)
        copy.file_meta = source.file_meta
        copy.SOPClassUID, copy.SOPInstanceUID = _MULTI_FRAME_CAPTURE_CLASS, "1.2"
        copy.RescaleSlope, copy.RescaleIntercept = 1, 0
        copy.add(source["PixelData"])
        if copy.PhotometricInterpretation == "MONOCHROME1":
            copy.PhotometricInterpretation = "MONOCHROME2"
        with TemporaryDirectory() as directory:
            copy.save_as(copy_path := Path(directory, "pixels.dcm"), enforce_file_format=True)
            return _decode_with_gdcm(copy_path)


def _decode_with_gdcm(path: Path) -> Array:
    import SimpleITK as sitk

    with alias_input_path(path) as alias:
        return sitk.GetArrayFromImage(sitk.ReadImage(alias, imageIO="GDCMImageIO"))


def _decode_file(frame: Frame) -> Array:
    """Return (frame, row, column, sample) values.

    They are rescaled, with MONOCHROME1 inverted, unless `frame.needs_pydicom` is true.
    """
    try:
        if frame.needs_pydicom:
            return decode_stored_values(frame.path).reshape(-1, *frame.shape[1:], frame.shape[0])
        values = _decode_with_gdcm(frame.path)
    except (RuntimeError, ValueError):
        raise InputError(
            frame.path, "has pixels that cannot be decoded", COPY_AGAIN_REMEDY
        ) from None
    return values.reshape(len(values), *frame.shape[1:], -1)


def _rescale_stored_values(plane: Array, frame: Frame) -> Array:
    """Invert MONOCHROME1 and apply the rescale, as GDCM does."""
    values = plane.astype(np.float64)
    if frame.inversion_sum is not None:
        values = frame.inversion_sum - values
    slope, intercept = frame.rescale
    return values * slope + intercept


def _transform_stored_values(plane: Array, frame: Frame) -> tuple[Array, Array]:
    """Return the plane after its Modality LUT, and its padding mask. SimpleITK ignores both."""
    slope, intercept = frame.rescale
    stored = np.rint((plane - intercept) / slope)
    if frame.inversion_sum is not None:
        stored = frame.inversion_sum - stored
    if frame.modality_lut is not None:
        first_value, table = frame.modality_lut
        if frame.inversion_sum is not None:
            table = table.max() + table.min() - table
        plane = table.take((stored - first_value).astype(np.intp), mode="clip")
    low, high = frame.padding_range or (np.inf, -np.inf)
    return plane, (stored >= low) & (stored <= high)


def _fill_padding(volume: Array, packed_masks: dict[int, Array]) -> None:
    """Set padding to 0, or to the lowest measured value if that is negative, as air is in CT."""

    def unpack_mask(index: int) -> Array:
        packed = packed_masks.get(index, np.zeros(1, np.uint8))
        return np.unpackbits(packed, count=volume[0].size).reshape(volume.shape[1:]).view(bool)

    fill = min(plane.min(where=~unpack_mask(i), initial=0) for i, plane in enumerate(volume))
    # Padding that is already background stays, so that the values equal a converted copy's.
    min_background = min(fill, _AIR_HOUNSFIELD) if fill < 0 else 0
    for index in packed_masks:
        plane = volume[index]
        plane[unpack_mask(index) & ((plane < min_background) | (plane > fill))] = fill
