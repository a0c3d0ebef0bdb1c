"""nibabel images, SimpleITK images and arrays as scans, and results in the same types.

Each conversion gives the scan that the readers give for the same image saved as a file.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from siteadapt.planner.io import nifti
from siteadapt.planner.io.channels import ChannelHints, resolve_channels
from siteadapt.planner.io.grids import (
    LPS_TO_RAS,
    align_to_grid,
    check_affine,
    make_unpositioned_scan,
    reverse_axes,
)
from siteadapt.planner.io.provenance import compute_mask_crc, format_provenance_tag, parse_checksum
from siteadapt.planner.io.scan import Array, Scan, Storage
from siteadapt.planner.io.validation import check_non_spatial_axes, check_size, explain_read_errors
from siteadapt.planner.io.voxels import (
    apply_scaling,
    check_not_blank,
    reshape_to_scan_axes,
    stack_channels,
)
from siteadapt.planner.runtime.errors import InputError


class ImageAdapter(ABC):
    """Converts one of the caller's images to a scan, and results on its grid back to its type.

    `name` is the argument's name in error messages.
    """

    def __init__(self, image: Any, name: str) -> None:
        self.image, self.name = image, Path(name)

    def get_description(self) -> object:
        """Return the header text that may hold a mask's provenance tag."""
        return None

    @abstractmethod
    def to_scan(self, hints: ChannelHints) -> Scan:
        """Return the image as a scan, which may share its memory."""

    @abstractmethod
    def from_mask(self, mask: Array) -> Any:
        """Convert a (1, slice, row, column) mask."""

    @abstractmethod
    def from_channels(self, channels: Array) -> Any:
        """Convert a (channel, slice, row, column) array. The channels become the last axis."""


class _NibabelAdapter(ImageAdapter):
    def __init__(self, image: Any, name: str) -> None:
        super().__init__(image, name)
        self._is_nifti = isinstance(image.header, nib.Nifti1Header)

    def get_description(self) -> object:
        return self.image.header["descrip"] if self._is_nifti else None

    def to_scan(self, hints: ChannelHints) -> Scan:
        check_size(self.name, self.image.shape[::-1])
        array = _reshape_voxels(self._read_voxels().T, self.name)
        if not self._is_nifti:
            return _position_array(array, self.image.affine)
        return nifti.build_scan(array, self._get_saved_header())

    def from_mask(self, mask: Array) -> Any:
        result = self._make_image(nifti.reshape_mask(mask.T, self.image.shape))
        if self._is_nifti:
            result.header["descrip"] = format_provenance_tag(mask)
        return result

    def from_channels(self, channels: Array) -> Any:
        return self._make_image(channels.T)

    def _read_voxels(self) -> Array:
        """Scale in float32 like the reader; nibabel's float64 rounds differently."""
        data = self.image.dataobj
        if type(data) is nib.arrayproxy.ArrayProxy:
            with explain_read_errors(self.name):
                unscaled = np.asarray(data.get_unscaled())
                return apply_scaling(unscaled, data.slope, data.inter, copy=True)
        slope, intercept = self.image.header.get_slope_inter() if self._is_nifti else (None, None)
        return apply_scaling(np.asarray(data), slope, intercept, copy=True)

    def _get_saved_header(self) -> Any:
        """Return a copy of the header, into which an edited `affine` is written as on saving."""
        return type(self.image)(self.image.dataobj, self.image.affine, self.image.header).header

    def _make_image(self, array: Array) -> Any:
        if not self._is_nifti:
            return type(self.image)(array, self.image.affine)
        source, header = self._get_saved_header(), self.image.header_class()
        header.set_data_dtype(array.dtype)
        header.set_data_shape(array.shape)
        nifti.copy_geometry(source, header)
        return type(self.image)(array, self.image.affine, header)


class _SimpleItkAdapter(ImageAdapter):
    def get_description(self) -> object:
        has_notes = self.image.HasMetaDataKey("ITK_FileNotes")
        return self.image.GetMetaData("ITK_FileNotes") if has_notes else None

    def to_scan(self, hints: ChannelHints) -> Scan:
        import SimpleITK as sitk

        from siteadapt.planner.io import itk

        size = self.image.GetSize()[::-1]
        array = itk.move_components_first(sitk.GetArrayViewFromImage(self.image), size)
        array, affine = _reshape_voxels(array, self.name), itk.compute_lps_affine(self.image)
        scan = Scan(array, reverse_axes(LPS_TO_RAS @ affine))
        if len(size) > 2:
            return scan
        # SimpleITK gives the identity to a PNG, which states no position.
        is_default = np.array_equal(affine, np.eye(4))
        scan = make_unpositioned_scan(array) if is_default else scan
        return _drop_alpha(scan, hints, self.name)

    def from_mask(self, mask: Array) -> Any:
        from siteadapt.planner.io import itk

        return itk.make_mask_image(mask, self.image)

    def from_channels(self, channels: Array) -> Any:
        from siteadapt.planner.io import itk

        return itk.make_image(np.moveaxis(channels, 0, -1), self.image)


class _PositionedArrayAdapter(ImageAdapter):
    """An array with nibabel's axes, and its affine."""

    def __init__(self, image: Array, name: str, affine: Any, hints: ChannelHints) -> None:
        super().__init__(image, name)
        self._affine = affine
        has_2d_channels = not hints.is_volumetric and image.shape[2:] == (hints.channel_count,)
        self._spatial_shape = image.shape[: 2 if has_2d_channels and image.shape[2] > 1 else 3]

    def to_scan(self, hints: ChannelHints) -> Scan:
        array = self.image.T
        if array.ndim > len(self._spatial_shape) == 2:
            array = array[:, None]
        return _position_array(_reshape_voxels(array, self.name), self._affine)

    def from_mask(self, mask: Array) -> Array:
        return mask.T.reshape(self._spatial_shape)

    def from_channels(self, channels: Array) -> Array:
        return channels.T.reshape(*self._spatial_shape, -1)


class _RasterArrayAdapter(ImageAdapter):
    """A (row, column) or (row, column, channel) array, as Pillow gives it."""

    def to_scan(self, hints: ChannelHints) -> Scan:
        array = np.moveaxis(np.atleast_3d(self.image), -1, 0)[:, None]
        return _drop_alpha(make_unpositioned_scan(array), hints, self.name)

    def from_mask(self, mask: Array) -> Array:
        return mask[0, 0]

    def from_channels(self, channels: Array) -> Array:
        return np.moveaxis(channels[:, 0], 0, -1)


def make_adapter(image: Any, name: str, affine: Any, hints: ChannelHints) -> ImageAdapter:
    """Return the adapter for the type of `image`. `affine` is only for an array."""
    if isinstance(image, np.ndarray):
        return _make_array_adapter(np.asarray(image), name, affine, hints)
    sitk = sys.modules.get("SimpleITK")  # a caller with such an image has imported it
    is_itk = sitk is not None and isinstance(image, sitk.Image)
    if not (is_itk or isinstance(image, nib.spatialimages.SpatialImage)):
        raise InputError(
            name,
            f"has the type {type(image).__name__}",
            "Pass a nibabel image, a SimpleITK image or a NumPy array; `predict` takes paths",
        )
    if affine is not None:
        cause = f"is given, but {name} is a {type(image).__name__} with its own geometry"
        raise InputError("affine", cause, "Pass `affine` only with arrays")
    return _SimpleItkAdapter(image, name) if is_itk else _NibabelAdapter(image, name)


def convert_to_scan(adapters: Sequence[ImageAdapter], hints: ChannelHints) -> Scan:
    """Stack the images as `read_image` stacks files. The result shares no memory with them."""
    scans: list[Scan] = []
    for adapter in adapters:
        scan = adapter.to_scan(hints)
        check_size(adapter.name, scan.array.shape)
        if scan.array.dtype.kind not in "buif":
            cause = f"has the dtype {scan.array.dtype}"
            raise InputError(adapter.name, cause, "Pass real numbers, such as the magnitude")
        check_affine(scan, adapter.name)
        if _is_unedited_output(scan.array, adapter.get_description()):
            cause = "is siteadapt's own unedited prediction, not a scan"
            raise InputError(adapter.name, cause, "Pass the image that the mask was predicted for")
        if scans:
            scan = align_to_grid(scan, scans[0], adapter.name, str(adapters[0].name))
        scans.append(scan)
    array = stack_channels([scan.array for scan in scans], adapters[0].name, copy=True)
    check_not_blank(array, adapters[0].name, "Check how the image was loaded")
    return scans[0].replace_array(array)


def _make_array_adapter(array: Array, name: str, affine: Any, hints: ChannelHints) -> ImageAdapter:
    if array.ndim < 2 or array.size == 0:
        raise InputError(name, f"has the shape {array.shape}", "Pass a 2D or 3D image")
    if affine is not None:
        return _PositionedArrayAdapter(array, name, affine, hints)
    if array.ndim > (2 if hints.is_volumetric else 3):
        raise InputError(
            name,
            f"is an array of shape {array.shape} without `affine`, so its spacing and orientation "
            "are unknown",
            "Pass affine=, the 4 × 4 matrix from array indices to RAS millimetres as in nibabel",
        )
    return _RasterArrayAdapter(array, name)


def _is_unedited_output(array: Array, description: object) -> bool:
    checksum = parse_checksum(description)
    return checksum is not None and array.dtype.kind == "u" and checksum == compute_mask_crc(array)


def _reshape_voxels(array: Array, name: Path) -> Array:
    check_non_spatial_axes(name, array.shape)
    return reshape_to_scan_axes(array)


def _position_array(array: Array, affine: Any) -> Scan:
    affine = np.asarray(affine)
    is_numeric_4x4 = affine.shape == (4, 4) and affine.dtype.kind in "uif"
    if not (is_numeric_4x4 and np.allclose(affine[3], (0, 0, 0, 1))):
        raise InputError(
            "affine",
            f"is {affine.tolist()}",
            "Pass a 4 × 4 matrix whose last row is [0, 0, 0, 1]",
        )
    header = nib.Nifti1Header()  # rounds the affine as saving it does
    header.set_sform(affine, "aligned")
    return nifti.build_scan(array, header)


def _drop_alpha(scan: Scan, hints: ChannelHints, name: Path) -> Scan:
    """Drop the alpha channel of a 2D LA or RGBA image, unless the model takes every channel."""
    if len(scan.array) not in (2, 4) or len(scan.array) == hints.channel_count:
        return scan
    return resolve_channels(replace(scan, storage=Storage(alpha="default")), hints, name)
