"""The layouts that a dataset.json or a manifest declares."""

from dataclasses import replace
from pathlib import Path

from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.dataset_json import attach_declarations, read_dataset_json
from siteadapt.planner.data.directories import DATASET_JSON, is_site
from siteadapt.planner.data.layouts.detector import LayoutReader
from siteadapt.planner.data.listing import list_entries, list_subdirectories
from siteadapt.planner.data.manifest import read_manifest
from siteadapt.planner.data.paths import find_file
from siteadapt.planner.data.spreadsheets import is_table


def detect_dataset_json(directory: Path, reader: LayoutReader) -> Dataset | None:
    path = find_file(directory, DATASET_JSON)
    return read_declared_dataset(path, reader) if path else None


def read_declared_dataset(path: Path, reader: LayoutReader) -> Dataset:
    """Return the cases that the JSON file lists, or else those that other detectors find."""
    detectors = [d for d in reader.detectors if d not in (detect_dataset_json, detect_manifest)]
    read_directory = replace(reader, detectors=detectors).read_directory
    return attach_declarations(read_dataset_json(path, read_directory))


def detect_manifest(directory: Path, reader: LayoutReader) -> Dataset | None:
    """Read the directory's only file named `manifest`, unless the directory holds sites."""
    tables = filter(is_table, list_entries(directory))
    manifests = [path for path in tables if path.stem.lower() == "manifest"]
    if len(manifests) != 1 or any(map(is_site, list_subdirectories(directory))):
        return None
    return read_manifest(manifests[0], reader.selection)
