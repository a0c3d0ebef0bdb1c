"""Read and write NRRD and MetaImage files through SimpleITK."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from siteadapt.planner.io.ascii_paths import alias_input_path, alias_output_path
from siteadapt.planner.io.grids import (
    LPS_TO_RAS,
    MILLIMETRES_PER_UNIT,
    make_unpositioned_scan,
    reverse_axes,
)
from siteadapt.planner.io.itk_header import TextHeader, is_nrrd, read_text_header
from siteadapt.planner.io.provenance import format_provenance_tag, parse_checksum
from siteadapt.planner.io.scan import Array, Scan, Storage
from siteadapt.planner.io.validation import check_non_spatial_axes, check_size
from siteadapt.planner.io.voxels import (
    apply_scaling,
    reshape_to_scan_axes,
)
from siteadapt.planner.runtime.errors import InputError


def read_scan(path: Path, *, as_label: bool) -> Scan:
    header = read_text_header(path)
    with _open_reader(header) as reader:
        size, component_count = reader.GetSize()[::-1], reader.GetNumberOfComponents()
        shape = size if component_count == 1 else (component_count, *size)
        check_size(path, shape)
        check_non_spatial_axes(path, shape)
        sample_bytes = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        header.check_data(math.prod(shape) * sample_bytes)
        array = reshape_to_scan_axes(
            move_components_first(sitk.GetArrayFromImage(reader.Execute()), size)
        )
    slope = float(header.fields.get("elementtointensityfunctionslope", 1))
    intercept = float(header.fields.get("elementtointensityfunctionoffset", 0))
    if not as_label:  # SimpleITK ignores MetaImage's scaling
        array = apply_scaling(array, slope, intercept, copy=False)

    affine = compute_lps_affine(reader)
    storage = Storage(parse_checksum(header.fields), has_default_origin=header.has_default_origin)
    if header.millimetres_per_unit != 1:
        # ITK ignores the unit, so a label from an ITK program has the numbers without it.
        storage = replace(storage, alternative_affines=(reverse_axes(LPS_TO_RAS @ affine),))
        affine[: min(len(size), 3)] *= header.millimetres_per_unit
    scan = Scan(array, reverse_axes(LPS_TO_RAS @ affine))
    return replace(
        scan if header.has_position else make_unpositioned_scan(array, scan.spacing),
        storage=storage,
    )


def write_mask_file(mask: Scan, reference_path: Path, path: Path) -> None:
    header = read_text_header(reference_path)
    with _open_reader(header) as reader:
        image = make_mask_image(mask.array, reader)
    try:
        with alias_output_path(path) as alias:
            sitk.WriteImage(image, alias, useCompression=True)
        # MetaImage's writer does not notice a full disk.
        read_text_header(path).check_data(mask.array.nbytes)
    except (RuntimeError, EOFError, InputError) as error:
        raise OSError("the disk is full or the directory is not writable") from error
    if header.millimetres_per_unit != 1:
        _write_unit(path, header.millimetres_per_unit, image.GetDimension())


def move_components_first(array: Array, size: Sequence[int]) -> Array:
    """Convert SimpleITK's (*size) or (*size, component) to (component, ..., slice, row, column)."""
    array = np.moveaxis(array.reshape(*size, -1), -1, 0)
    return array[:, None] if len(size) == 2 else array


def compute_lps_affine(image: Any) -> Array:
    """Return the affine from (column, row, slice) to LPS of an image or a file reader."""
    origin, spacing, direction = _get_geometry(image)
    affine = np.eye(4)
    affine[: len(origin), : len(origin)] = direction * spacing
    affine[: len(origin), 3] = origin
    return affine


def make_image(array: Array, reference: Any) -> Any:
    """Convert (slice, row, column[, component]) to an image with the geometry of `reference`."""
    origin, spacing, direction = _get_geometry(reference)
    image = sitk.GetImageFromArray(
        array[0] if len(origin) == 2 else array, isVector=array.ndim == 4
    )
    image.SetOrigin(origin.tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection(direction.ravel().tolist())
    return image


def make_mask_image(mask: Array, reference: Any) -> Any:
    """Convert a (1, slice, row, column) mask to an image with a provenance tag."""
    image = make_image(mask[0], reference)
    # ITK maps this key to NIfTI's descrip.
    image.SetMetaData("ITK_FileNotes", format_provenance_tag(mask))
    return image


@contextmanager
def _open_reader(header: TextHeader) -> Iterator[Any]:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd(header.path) else "MetaImageIO")
    with alias_input_path(header.path, header) as alias:
        reader.SetFileName(alias)
        reader.ReadImageInformation()
        yield reader


def _get_geometry(reader: Any) -> tuple[Any, Any, Any]:
    """Return the origin, spacing and direction of the spatial axes."""
    direction = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1))
    return np.array(reader.GetOrigin()[:3]), np.array(reader.GetSpacing()[:3]), direction[:3, :3]


def _write_unit(path: Path, millimetres: float, dimensions: int) -> None:
    unit = next(name for name, length in MILLIMETRES_PER_UNIT.items() if length == millimetres)
    if is_nrrd(path):
        anchor, line = b"\n\n", "\nspace units:" + f' "{unit}"' * dimensions
    else:
        anchor, line = b"\nDimSize", f"\nDistanceUnits = {unit}"
    path.write_bytes(path.read_bytes().replace(anchor, line.encode() + anchor, 1))
