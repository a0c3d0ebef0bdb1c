"""The provenance tag of the SEG and RTSTRUCT files that we write."""

from typing import Any

import numpy as np

from siteadapt.planner.io.provenance import compute_mask_crc, format_provenance_tag, parse_checksum
from siteadapt.planner.io.scan import Array

CONTOUR_DATA_TAG = 0x30060050


def add_provenance_tag(dataset: Any) -> None:
    setattr(dataset, _get_keyword(dataset), format_provenance_tag(_get_payload(dataset)))


def is_unedited_output(dataset: Any) -> bool:
    """Whether we wrote `dataset`, and its pixels or its still unparsed contours are unchanged."""
    checksum = parse_checksum(dataset.get(_get_keyword(dataset)))
    return checksum is not None and checksum == compute_mask_crc(_get_payload(dataset))


def _get_keyword(dataset: Any) -> str:
    return "ContentDescription" if "SegmentSequence" in dataset else "StructureSetDescription"


def _get_payload(dataset: Any) -> Array:
    """Return the bytes of the pixels or contours without padding, in the shape of a mask."""
    if "SegmentSequence" in dataset:
        payload = dataset.PixelData.rstrip(b"\0")
    else:
        payload = b"".join(
            (contour.get_item(CONTOUR_DATA_TAG).value or b"").rstrip(b"\0 ")
            for roi in dataset.ROIContourSequence
            for contour in roi.get("ContourSequence") or []
        )
    return np.frombuffer(payload or b"\0", np.uint8).reshape(1, 1, 1, -1)
