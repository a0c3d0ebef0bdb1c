"""The layouts of a site with images/ and labels/, of several sites, and of loose scans."""

from dataclasses import replace
from pathlib import Path

from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.directories import (
    DATASET_JSON,
    assign_split,
    find_splits,
    find_subdirectory,
    get_site_name,
    is_site,
    list_data_directories,
    merge_datasets,
    read_pairs,
    read_site,
    read_unstructured_directory,
)
from siteadapt.planner.data.filenames import SIBLING_LABEL_DIRECTORIES
from siteadapt.planner.data.layouts.bids import detect_bids
from siteadapt.planner.data.layouts.case_directories import detect_case_directories
from siteadapt.planner.data.layouts.detector import LayoutReader
from siteadapt.planner.data.layouts.dicom_archive import detect_dicom_archive
from siteadapt.planner.data.listing import is_series
from siteadapt.planner.data.paths import find_file
from siteadapt.planner.runtime.errors import Problem


def detect_site(directory: Path, reader: LayoutReader) -> Dataset | None:
    """Read a site that has an image subdirectory."""
    return read_site(directory, reader.selection) if is_site(directory) else None


def detect_sites(directory: Path, reader: LayoutReader) -> Dataset | None:
    """Read a directory of sites, or of splits such as train/ and test/."""
    subdirectories, splits = list_data_directories(directory), find_splits(directory)
    if not splits and not any(map(_is_structured, subdirectories)):
        return None
    sites = [_read_site_directory(path, reader) for path in subdirectories if path not in splits]
    for path, split in splits.items():
        part = reader.read_directory(path)
        sites.append(assign_split(part, split, path.name, get_site_name(directory)))
    return merge_datasets(directory, sites)


def detect_label_directory(directory: Path, reader: LayoutReader) -> Dataset | None:
    """Read a label directory beside the scans themselves, or beside one directory of any name."""
    labels = find_subdirectory(directory, SIBLING_LABEL_DIRECTORIES)
    if not labels:
        return None
    site, others = get_site_name(directory), set(list_data_directories(directory)) - {labels}
    scans = read_unstructured_directory(directory, reader.selection, labels=labels)
    if any(case.label for case in scans.cases):
        return scans
    if len(others) != 1:
        return None
    return merge_datasets(directory, [read_pairs(site, others.pop(), [labels], reader.selection)])


def detect_loose_scans(directory: Path, reader: LayoutReader) -> Dataset:
    """Read the scans in `directory` or, if it has none, each subdirectory as a site."""
    sites = [
        _read_inferred_site(path, reader, nested=True)
        for path in list_data_directories(directory)
        if not is_series(path)
    ]
    sites = [site for site in sites if site.cases]
    top_level = read_unstructured_directory(directory, reader.selection)
    if not top_level.cases:
        return merge_datasets(directory, [top_level, *sites])
    skipped = [
        Problem(str(site.root), "is a subdirectory that is not read", "Pass it by itself to use it")
        for site in sites
    ]
    return replace(top_level, warnings=(*top_level.warnings, *skipped))


def _read_site_directory(directory: Path, reader: LayoutReader) -> Dataset:
    if _is_structured(directory):
        return reader.read_directory(directory)
    return _read_inferred_site(directory, reader, nested=False)


def _read_inferred_site(directory: Path, reader: LayoutReader, *, nested: bool) -> Dataset:
    """Read a subdirectory as one site, in any layout that needs no images/."""
    detectors = (detect_bids, detect_case_directories, detect_label_directory, detect_dicom_archive)
    for detect in detectors:
        if dataset := detect(directory, reader):
            return dataset
    return read_unstructured_directory(directory, reader.selection, nested=nested)


def _is_structured(directory: Path) -> bool:
    return bool(find_file(directory, DATASET_JSON) or is_site(directory) or find_splits(directory))
