"""Write masks in the format and on the grid of their images."""

from pathlib import Path

import numpy as np

from siteadapt.planner.io.formats import DICOM, FORMATS, detect_format, get_format_suffix
from siteadapt.planner.io.nrrd_writing import write_nrrd
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.runtime.atomic import stage_atomic_write


def get_mask_suffix(reference_path: Path) -> str:
    return (detect_format(reference_path) or DICOM).mask_suffix


def list_writable_suffixes(reference_path: Path) -> list[str]:
    """Return the suffixes that `write_mask` takes: NIfTI, NRRD and those of the scan's family."""
    families = ("nifti", (detect_format(reference_path) or DICOM).family)
    suffixes = {item.mask_suffix for item in FORMATS.values() if item.family in families}
    return sorted({".nrrd", *suffixes})


def list_mask_paths(path: Path, instances: bool) -> list[Path]:
    """Return `path`, and its TIFF alternative if instance ids may overflow its format.

    A BMP cannot hold 16-bit ids, nor a PNG 32-bit ids.
    """
    may_overflow = instances and path.suffix in (".bmp", ".png")
    return [path, path.with_suffix(".tif")] if may_overflow else [path]


def write_prediction(mask: Scan, reference_path: Path, path: Path, instances: bool) -> Path:
    """Write `mask` to the first of `list_mask_paths` that can hold it, and return that path."""
    if path.suffix == ".bmp" or mask.array.max() >= 2**16:
        path = list_mask_paths(path, instances)[-1]
    write_mask(mask, reference_path, path, 16 if instances else 8)
    return path


def write_mask(mask: Scan, reference_path: Path, path: Path, min_bits: int = 8) -> None:
    """Write `mask` atomically, on the grid that `read_image` returns for `reference_path`."""
    dtype = np.min_scalar_type(max(int(mask.array.max()), 2**min_bits - 1))
    mask = mask.replace_array(np.ascontiguousarray(mask.array, dtype))
    reference_family = (detect_format(reference_path) or DICOM).family
    family = FORMATS[get_format_suffix(path)].family
    if family == "itk" and reference_family != "itk":
        write_nrrd(mask, path)
        return
    with stage_atomic_write(path) as temporary_path:
        match family:
            case "nifti":
                from siteadapt.planner.io import nifti

                nifti.write_mask_file(
                    mask, reference_path if reference_family == "nifti" else None, temporary_path
                )
            case "itk":
                from siteadapt.planner.io import itk

                itk.write_mask_file(mask, reference_path, temporary_path)
            case "raster":
                from siteadapt.planner.io import raster

                raster.write_mask_file(mask, reference_path, temporary_path)
            case "tiff":
                from siteadapt.planner.io import tiff

                tiff.write_mask_file(mask, reference_path, temporary_path)
