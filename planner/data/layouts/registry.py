"""The layout detectors, in order of precedence: what is declared comes before what is inferred."""

from siteadapt.planner.data.layouts.bids import detect_bids
from siteadapt.planner.data.layouts.case_directories import (
    detect_case_directories,
    detect_single_case,
)
from siteadapt.planner.data.layouts.declared import detect_dataset_json, detect_manifest
from siteadapt.planner.data.layouts.detector import Detector
from siteadapt.planner.data.layouts.dicom_archive import detect_dicom_archive
from siteadapt.planner.data.layouts.sites import (
    detect_label_directory,
    detect_loose_scans,
    detect_site,
    detect_sites,
)

DETECTORS: tuple[Detector, ...] = (
    detect_dataset_json,
    detect_site,
    detect_manifest,
    detect_bids,
    detect_case_directories,
    detect_sites,
    detect_single_case,
    detect_label_directory,
    detect_dicom_archive,
    detect_loose_scans,
)
