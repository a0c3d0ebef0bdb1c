"""The layout of an export from a DICOM archive: patient, study and series directories."""

from collections import Counter
from pathlib import Path

from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.directories import (
    build_dataset,
    find_subdirectory,
    get_site_name,
    list_data_directories,
)
from siteadapt.planner.data.filenames import LABEL_DIRECTORIES, has_mask_word_suffix
from siteadapt.planner.data.layouts.detector import LayoutReader
from siteadapt.planner.data.listing import list_entries, list_scans
from siteadapt.planner.data.paths import find_file
from siteadapt.planner.io.dicom_index import Header, group_series, read_header
from siteadapt.planner.io.formats import (
    DICOM,
    FORMATS,
    detect_format,
    get_format_suffix,
    get_stem,
    list_directory_files,
)


def detect_dicom_archive(root: Path, reader: LayoutReader) -> Dataset | None:
    """Return one site if `root` is a disc, or has a directory for each patient, study or series."""
    is_disc = find_file(root, "DICOMDIR") is not None
    top_level = _read_headers([path for path in list_entries(root) if path.is_file()], is_disc)
    if top_level is None or group_series(top_level):
        return None
    label_directory = find_subdirectory(root, LABEL_DIRECTORIES)
    images, masks, volumes = {}, {}, {}
    for directory in list_data_directories(root):
        if directory == label_directory:
            continue
        files = list_directory_files(directory)
        mask_files = list(filter(_is_mask_file, files))
        headers = _read_headers([file for file in files if file not in mask_files], is_disc)
        if headers is None or len(mask_files) > bool(headers):
            return None
        if headers:
            images[directory.name] = [directory]
            volumes[directory] = [item.first for item in group_series(headers) if item.is_volume]
        if mask_files:
            masks[directory.name] = mask_files
    groups = list(filter(None, volumes.values()))
    if not groups or not all(header.study_uid for group in groups for header in group):
        return None
    # The only directory of images may have one of labels or reports beside it.
    is_one_export = not masks and (is_disc or len(groups) == 1 < len(volumes))
    if not (is_one_export or _are_patient_directories(groups)):
        return None
    labels = list_scans(label_directory, nested=True, by_name=True) if label_directory else masks
    return build_dataset(
        get_site_name(root), root, images, labels, label_directory or root, reader.selection
    )


def _are_patient_directories(groups: list[list[Header]]) -> bool:
    """Whether each group has one study, or one PatientID that is not an anonymiser's constant."""
    patients = [{header.patient_id for header in group} for group in groups]
    counts = Counter(patient_id for ids in patients for patient_id in ids)
    return all(
        len({header.study_key for header in group}) == 1
        or (len(ids) == counts[min(ids)] == 1 < len(groups))
        for group, ids in zip(groups, patients, strict=True)
    )


def _is_mask_file(path: Path) -> bool:
    file_format = FORMATS.get(get_format_suffix(path), DICOM)
    return file_format.family in ("nifti", "itk") and has_mask_word_suffix(get_stem(path))


def _read_headers(files: list[Path], is_disc: bool) -> list[Header] | None:
    """Return the DICOM headers of `files`, or None if they include scans of another format."""
    formats = {file: file_format for file in files if (file_format := detect_format(file))}
    families = {file_format.family for file_format in formats.values()}
    # Exports come with thumbnails, and discs with a viewer's icons.
    allowed = {"dicom", "raster"} if is_disc or "dicom" in families else set()
    if families - allowed:
        return None
    return [read_header(file) for file in formats if formats[file] == DICOM]
