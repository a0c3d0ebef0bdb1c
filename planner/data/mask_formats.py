"""The formats of `predict --format`, which store each structure with its name."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.output_paths import make_unique_file_names
from siteadapt.planner.io.formats import DICOM, detect_format
from siteadapt.planner.io.mask_segments import MaskSegment
from siteadapt.planner.io.nrrd_writing import write_slicer_segmentation
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.io.writing import write_mask
from siteadapt.planner.runtime.errors import Problem

DICOM_SEG, RTSTRUCT, SEG_NRRD, PER_STRUCTURE = "dicom-seg", "rtstruct", "seg-nrrd", "per-structure"
FORMAT_SUFFIXES = {DICOM_SEG: ".dcm", RTSTRUCT: ".dcm", SEG_NRRD: ".seg.nrrd", PER_STRUCTURE: ""}


def list_mask_segments(labels: Labels) -> list[MaskSegment]:
    return [MaskSegment(s.name, s.members, index) for index, s in enumerate(labels.structures)]


def list_object_segments(mask: Scan) -> list[MaskSegment]:
    """Return a segment for each instance id, and an empty one if there is none."""
    count = max(1, int(mask.array.max()))
    return [MaskSegment(f"object {index + 1}", (index + 1,), index) for index in range(count)]


def list_structure_paths(directory: Path, names: Sequence[str]) -> list[Path]:
    """Return the file of each structure in a case's `directory`, for `PER_STRUCTURE`."""
    return [directory / f"{name}.nii.gz" for name in make_unique_file_names(names)]


def find_format_problems(mask_format: str | None, case: Case) -> tuple[Problem, ...]:
    """Return the problem of a DICOM format for a scan that is not DICOM."""
    if mask_format not in (DICOM_SEG, RTSTRUCT) or case.problems:
        return ()
    if detect_format(case.images[0]) == DICOM:
        return ()
    cause = f"is not DICOM, so a {mask_format} file has no series to refer to"
    remedy = f"Pass the scan's DICOM series, or use --format {SEG_NRRD} or {PER_STRUCTURE}"
    return (Problem(str(case.images[0]), cause, remedy),)


def write_segments(
    mask_format: str, mask: Scan, segments: Sequence[MaskSegment], reference_path: Path, path: Path
) -> None:
    """Write `segments` of `mask`. With `PER_STRUCTURE`, only the missing files are written."""
    if mask_format == SEG_NRRD:
        write_slicer_segmentation(mask, segments, path)
    elif mask_format == PER_STRUCTURE:
        paths = list_structure_paths(path, [segment.name for segment in segments])
        for segment, structure_path in zip(segments, paths, strict=True):
            if not structure_path.exists():
                voxels = segment.select_voxels(mask.array).view(np.uint8)
                write_mask(mask.replace_array(voxels), reference_path, structure_path)
    else:
        from siteadapt.planner.io.dicom_writing import write_dicom_seg, write_rtstruct

        write = write_dicom_seg if mask_format == DICOM_SEG else write_rtstruct
        write(mask, segments, reference_path, path)
