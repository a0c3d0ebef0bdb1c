"""Detect file formats, and split file names into stem and suffix."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

FormatFamily = Literal["nifti", "itk", "dicom", "raster", "tiff"]


@dataclass(frozen=True)
class Format:
    family: FormatFamily
    mask_suffix: str


DICOM = Format("dicom", ".nii.gz")

# A header with a separate data file cannot be replaced atomically, so its mask is a single file.
# Longer suffixes come first.
FORMATS = {
    ".nii.gz": Format("nifti", ".nii.gz"),
    ".nii": Format("nifti", ".nii"),
    ".hdr.gz": Format("nifti", ".nii.gz"),
    ".hdr": Format("nifti", ".nii.gz"),
    ".seg.nrrd": Format("itk", ".nrrd"),
    ".nrrd": Format("itk", ".nrrd"),
    ".nhdr": Format("itk", ".nrrd"),
    ".mha": Format("itk", ".mha"),
    ".mhd": Format("itk", ".mha"),
    ".dcm": DICOM,
    ".dicom": DICOM,
    ".ima": DICOM,
    ".png": Format("raster", ".png"),
    ".jpg": Format("raster", ".png"),
    ".jpeg": Format("raster", ".png"),
    ".gif": Format("raster", ".png"),
    ".bmp": Format("raster", ".bmp"),
    ".ome.tiff": Format("tiff", ".tiff"),
    ".ome.tif": Format("tiff", ".tif"),
    ".tiff": Format("tiff", ".tiff"),
    ".tif": Format("tiff", ".tif"),
}
CONVERT_REMEDY = "Convert it to NIfTI, NRRD, MHA, DICOM, PNG or TIFF"
_VIRTUAL_FILENAME = re.compile(r"(series|study)=[0-9a-f]{16}\.dcm")
_IGNORED_NAMES = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "dicomdir"}


def get_format_suffix(path: Path) -> str:
    """Return the known suffix of `path` in lower case, or an empty string."""
    name = path.name.lower()
    return next((suffix for suffix in FORMATS if name.endswith(suffix)), "")


def get_stem(path: Path) -> str:
    return path.name[: len(path.name) - len(get_format_suffix(path))]


def detect_format(path: Path) -> Format | None:
    """Return the format of `path`. A directory, or a file with DICOM's magic bytes, is DICOM."""
    if path.is_dir():
        return DICOM
    if suffix := get_format_suffix(path):
        return FORMATS[suffix]
    return DICOM if has_dicom_magic(path) else None


def is_virtual_path(path: Path) -> bool:
    """Whether `path` denotes one DICOM series or study among the others in its parent directory."""
    return bool(_VIRTUAL_FILENAME.fullmatch(path.name)) and not path.exists()


def is_tiff(path: Path) -> bool:
    return (detect_format(path) or DICOM).family == "tiff"


def has_dicom_magic(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except PermissionError:
        return False


def is_ignored_name(name: str) -> bool:
    """Whether a file or directory is hidden, or is the metadata of a desktop or archive tool."""
    return name.startswith((".", "~$")) or name.lower() in _IGNORED_NAMES


def list_directory_files(directory: Path) -> list[Path]:
    """Return the files below `directory` recursively, except those with ignored names."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if not any(map(is_ignored_name, path.relative_to(directory).parts)) and not path.is_dir()
    ]
