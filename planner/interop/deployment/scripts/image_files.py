"""Reading images, and writing masks on their grids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from .geometry import Array, Image, Settings

NIFTI_SUFFIXES = (".nii.gz", ".nii")
ITK_SUFFIXES = (".nrrd", ".mha")
RASTER_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = NIFTI_SUFFIXES + ITK_SUFFIXES + RASTER_SUFFIXES + TIFF_SUFFIXES

_REVERSED_AXES = [2, 1, 0, 3]


def get_suffix(path: Path) -> str:
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), "")


def get_mask_suffix(image_path: Path) -> str:
    suffix = get_suffix(image_path)
    return ".png" if suffix in RASTER_SUFFIXES else suffix


def read_image(
    paths: Sequence[Path], settings: Settings, voxel_size: Sequence[float] | None = None
) -> Image:
    """Stack the channels of `paths`. `voxel_size` applies to files that state no position."""
    if get_suffix(paths[0]) in TIFF_SUFFIXES and settings["source_pixel_size"] and not voxel_size:
        raise ValueError(f"{paths[0]} needs a voxel_size in millimetres; a TIFF's own is not read")
    arrays, affines = zip(*map(_read_file, paths), strict=True)
    for path, array, affine in zip(paths, arrays, affines, strict=True):
        is_moved = affine is not None and not np.allclose(affine, affines[0], atol=0.01)
        if is_moved or array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(f"{path} has another grid than {paths[0]}")
    return Image(np.concatenate(arrays, dtype=np.float32), affines[0], voxel_size)


def write_mask(mask: Array, image_path: Path, path: Path) -> None:
    """Write a (slice, row, column) mask with the geometry of the image. Nothing is overwritten."""
    if path.exists():
        raise FileExistsError(f"{path} exists already")
    is_nifti = get_suffix(image_path) in NIFTI_SUFFIXES
    allowed_suffixes = NIFTI_SUFFIXES if is_nifti else (get_mask_suffix(image_path),)
    if get_suffix(path) not in allowed_suffixes:
        raise ValueError(f"{path} must end with {' or '.join(allowed_suffixes)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_nifti:
        source: Any = nibabel.load(image_path)
        array = mask.T.reshape(source.shape[:3])
        type(source)(array, source.affine, source.header, dtype=mask.dtype).to_filename(path)
        return
    import SimpleITK as sitk

    result = sitk.GetImageFromArray(mask[0] if len(mask) == 1 else mask)
    if get_suffix(image_path) in ITK_SUFFIXES:
        source = sitk.ReadImage(str(image_path))
        result = sitk.GetImageFromArray(mask.reshape(source.GetSize()[::-1]))
        result.CopyInformation(source)
    sitk.WriteImage(result, str(path), useCompression=True)


def _read_file(path: Path) -> tuple[Array, Array | None]:
    """Return a (channel, slice, row, column) array, and its affine if the file has a position."""
    suffix = get_suffix(path)
    if not suffix:
        raise ValueError(f"{path} has an unsupported format; convert it to one of {SUFFIXES}")
    if suffix in NIFTI_SUFFIXES:
        nifti: Any = nibabel.load(path)
        if not (nifti.header["qform_code"] or nifti.header["sform_code"]):
            raise ValueError(f"{path} states no orientation; set its qform or sform")
        array = nifti.get_fdata(dtype=np.float32).reshape(*(*nifti.shape, 1)[:3], -1)
        scale = {"meter": 1e3, "micron": 1e-3}.get(nifti.header.get_xyzt_units()[0], 1)
        return array.T, np.diag([scale, scale, scale, 1]) @ nifti.affine[:, _REVERSED_AXES]
    if suffix in RASTER_SUFFIXES:
        import PIL.Image
        import PIL.ImageOps

        with PIL.Image.open(path) as file:
            picture = PIL.ImageOps.exif_transpose(file)
        is_grey = picture.mode != "P" and len(picture.getbands()) == 1
        array = np.atleast_3d(picture if is_grey else picture.convert("RGB"))
        return np.moveaxis(array, -1, 0)[:, None], None
    import SimpleITK as sitk

    image = sitk.ReadImage(str(path))
    ndim = image.GetDimension()
    array = sitk.GetArrayFromImage(image).reshape(*(1, *image.GetSize()[::-1])[-3:], -1)
    affine = np.eye(4)
    affine[:ndim, :ndim] = np.reshape(image.GetDirection(), (ndim, ndim)) * image.GetSpacing()
    affine[:ndim, 3] = image.GetOrigin()
    affine = np.diag([-1, -1, 1, 1]) @ affine[:, _REVERSED_AXES]
    return np.moveaxis(array, -1, 0), affine if suffix in ITK_SUFFIXES else None
