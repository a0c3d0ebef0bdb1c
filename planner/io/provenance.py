"""The provenance tag in the header of every mask that we write: a version and a checksum."""

import re
import zlib
from itertools import chain

import numpy as np

from siteadapt.planner.io.scan import Array
from siteadapt.planner.runtime.version import VERSION

_PROVENANCE_TAG = re.compile(r"siteadapt \S+ prediction crc32=([0-9a-f]{8})")


def compute_mask_crc(mask: Array) -> int:
    """Return the CRC-32 of the shape and the values, whatever integer type holds them."""
    dtype = np.min_scalar_type(int(mask.max())).newbyteorder("<")
    checksum = zlib.crc32(repr(mask.shape).encode())
    for plane in chain.from_iterable(mask):
        checksum = zlib.crc32(np.ascontiguousarray(plane, dtype).data, checksum)
    return checksum


def format_provenance_tag(mask: Array) -> str:
    return f"siteadapt {VERSION} prediction crc32={compute_mask_crc(mask):08x}"


def parse_checksum(header_text: object) -> int | None:
    """Return the checksum of the provenance tag in `header_text`, or None if it has no tag."""
    match = _PROVENANCE_TAG.search(str(header_text))
    return int(match[1], 16) if match else None
