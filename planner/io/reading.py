"""Read a file of any supported format as an image or a label."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from siteadapt.planner.io.channels import ChannelHints, resolve_channels
from siteadapt.planner.io.colours import encode_colours, is_grey
from siteadapt.planner.io.dicom_index import list_virtual_path_files
from siteadapt.planner.io.formats import (
    CONVERT_REMEDY,
    DICOM,
    detect_format,
    get_format_suffix,
    is_tiff,
    is_virtual_path,
    list_directory_files,
)
from siteadapt.planner.io.grids import align_to_grid, check_affine
from siteadapt.planner.io.provenance import compute_mask_crc
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.io.validation import check_file_present, check_size, explain_read_errors
from siteadapt.planner.io.voxels import (
    check_not_blank,
    stack_channels,
)
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.limits import MAX_LABEL_VALUE

_ROUNDING_TOLERANCE = 0.01
_CHANNEL_REMEDY = "Pick the sequences of one grid with --series, or export all on the same grid"


def read_image(paths: Sequence[Path], hints: ChannelHints | None = None) -> Scan:
    """Stack the files as channels of finite float32 values, in the first one's storage order.

    `hints` apply to a single file; one of several files is a single channel.
    """
    if len(paths) > 1:
        hints = ChannelHints(channel_count=1)
    with explain_read_errors(paths[0]):
        first = _read_image_file(paths[0], hints or ChannelHints())
        check_size(paths[0], (len(paths), *first.shape))
        arrays = [first.array]
        for path in paths[1:]:
            scan = _read_image_file(path, hints or ChannelHints())
            arrays.append(align_to_grid(scan, first, path, paths[0].name, _CHANNEL_REMEDY).array)
            first = replace(
                first,
                pixel_size=first.pixel_size or scan.pixel_size,
                is_unedited_output=first.is_unedited_output or scan.is_unedited_output,
            )
        array = stack_channels(arrays, paths[0], copy=False)
    if not first.is_unedited_output:
        check_not_blank(array, paths[0], "Export the scan again")
    return first.replace_array(array)


def read_label(path: Path) -> Scan:
    """Return one channel of the smallest unsigned type that holds the file's values."""
    with explain_read_errors(path):
        scan = _read_file(path, as_label=True)
        is_colour = not (scan.has_position or scan.storage.has_unnamed_axes)
        if is_grey(scan.array):
            values = _convert_to_integers(scan.array[:1], path)
        elif len(scan.array) == 3 and scan.array.dtype == np.uint8 and is_colour:
            values = encode_colours(scan.array, path)
        else:
            raise InputError(
                path,
                f"is a label with {len(scan.array)} channels or layers",
                "Merge them into one label map, with a value for each class",
            )
        checksum = scan.storage.checksum
        is_unedited = checksum is not None and checksum == compute_mask_crc(values)
    return replace(scan, array=values, is_unedited_output=is_unedited)


def read_label_layers(path: Path) -> Scan:
    """Return a label file as it is stored, with a channel for each layer."""
    scan = _read_file(path, as_label=True)
    checksum = scan.storage.checksum
    is_unedited = checksum is not None and checksum == compute_mask_crc(scan.array)
    return replace(scan, is_unedited_output=is_unedited)


def list_input_files(path: Path) -> list[Path]:
    """Return every file that reading `path` depends on, from headers alone.

    Optional files, such as a spacing sidecar, are listed even if they do not exist.
    """
    files = []
    with suppress(Exception):  # reading reports a broken file
        for file in _iterate_input_files(path):
            files.append(file)
    return list(dict.fromkeys(files))


def _iterate_input_files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from list_directory_files(path)
        return
    if is_virtual_path(path):
        yield from list_virtual_path_files(path)
        return
    yield path
    match (detect_format(path) or DICOM).family:
        case "nifti" if get_format_suffix(path).startswith(".hdr"):
            from siteadapt.planner.io.nifti import list_pair_files

            yield from list_pair_files(path)
        case "itk":
            from siteadapt.planner.io.itk_header import read_text_header

            yield from read_text_header(path).list_data_files()
        case "tiff":
            from siteadapt.planner.io.ome import read_ome_image
            from siteadapt.planner.io.tiff_spacing import list_sidecars

            yield from list_sidecars(path)
            if image := read_ome_image(path):
                yield from filter(None, (image.companion, *image.files))


def _read_image_file(path: Path, hints: ChannelHints) -> Scan:
    scan = resolve_channels(_read_file(path, as_label=False), hints, path)
    if scan.storage.checksum is not None:
        with suppress(InputError):  # a scan that was saved with the header of a mask
            return replace(scan, is_unedited_output=read_label(path).is_unedited_output)
    return scan


def _read_file(path: Path, *, as_label: bool) -> Scan:
    with explain_read_errors(path):
        check_file_present(path)
        if path.is_dir() and any(map(is_tiff, path.glob("*.[tT][iI][fF]*"))):
            from siteadapt.planner.io.ome import find_first_file

            path = find_first_file(path) or path
        file_format = detect_format(path)
        if file_format is None:
            raise InputError(path, "has an unsupported format", CONVERT_REMEDY)
        match file_format.family:
            case "nifti":
                from siteadapt.planner.io.nifti import read_scan
            case "itk":
                from siteadapt.planner.io.itk import read_scan
            case "dicom":
                from siteadapt.planner.io.dicom import read_scan
            case "raster":
                from siteadapt.planner.io.raster import read_scan
            case "tiff":
                from siteadapt.planner.io.tiff import read_scan
        scan = read_scan(path, as_label=as_label)
    if scan.array.dtype.kind not in "buif":
        raise InputError(path, "holds complex numbers", "Save their magnitude")
    check_affine(scan, path)
    return scan


def _convert_to_integers(array: Array, path: Path) -> Array:
    low, high = float(array.min()), float(array.max())
    if not -_ROUNDING_TOLERANCE <= low <= high <= MAX_LABEL_VALUE:
        raise InputError(
            path,
            f"is a label with the value {high if low >= 0 else low:g}",
            f"Use 0 for the background and integers up to {MAX_LABEL_VALUE:,} for classes",
        )
    dtype = np.min_scalar_type(round(high))
    if array.dtype.kind != "f":
        return np.require(array, dtype, ["C", "W"])
    values = np.empty(array.shape, dtype)
    for plane, target in zip(array[0], values[0], strict=True):
        target[:] = np.rint(plane)
        error = np.abs(plane - target)
        if error.max() > _ROUNDING_TOLERANCE:
            raise InputError(
                path,
                f"is a label with fractional values such as {plane.flat[error.argmax()]:.3g}",
                "Resample labels with nearest-neighbour interpolation, and threshold probabilities",
            )
    return values
