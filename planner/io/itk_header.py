"""Parse what SimpleITK ignores in NRRD and MetaImage files: units, and truncated data."""

import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from siteadapt.planner.io.formats import get_format_suffix
from siteadapt.planner.io.grids import get_millimetres_per_unit
from siteadapt.planner.io.validation import CHUNK_BYTES, make_truncation_error
from siteadapt.planner.runtime.errors import InputError

_MAX_HEADER_BYTES = 2**22
_MAX_DATA_FILES = 2**16
_FILE_LIST_FIELD = re.compile(r"LIST(\s+\w+)?")
_FILE_PATTERN_FIELD = re.compile(r"(.*%\d*d\S*)((?:\s+-?\d+)*)")
_METAIMAGE_POSITION_FIELDS = {
    "offset",
    "position",
    "origin",
    "transformmatrix",
    "rotation",
    "orientation",
}
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


@dataclass(frozen=True)
class TextHeader:
    """A header's fields, with lower-case keys without spaces, and the offset at which it ends."""

    path: Path
    fields: dict[str, str]
    end_offset: int

    @property
    def has_position(self) -> bool:
        return not is_nrrd(self.path) or "spacedirections" in self.fields

    @property
    def has_default_origin(self) -> bool:
        return not is_nrrd(self.path) and _METAIMAGE_POSITION_FIELDS.isdisjoint(self.fields)

    @property
    def millimetres_per_unit(self) -> float:
        """The length in millimetres of the geometry's unit."""
        unit_field = self.fields.get("spaceunits") or self.fields.get("units", "")
        names = re.findall(r'"([^"]*)"', unit_field)
        if not is_nrrd(self.path):
            names = [unit_field := self.fields.get("distanceunits", "")]
        units = {name for name in names if name not in ("", "?", "pixel")}
        lengths = {get_millimetres_per_unit(unit) for unit in units} or {1.0}
        length = lengths.pop()
        if lengths or length is None:
            raise InputError(
                self.path, f"has unknown or mixed units ({unit_field})", "Save it in millimetres"
            )
        return length

    @property
    def data_file(self) -> str:
        """The field that names the data: LOCAL, a file name, LIST, or a pattern with its range."""
        return self.fields.get("datafile") or self.fields.get("elementdatafile", "LOCAL")

    def list_data_files(self) -> list[Path]:
        """Return the files other than the header that hold the voxels."""
        return [self.path.parent / name for name in self.list_data_names()]

    def list_data_names(self) -> list[str]:
        """Return the paths of `list_data_files` as the header spells them."""
        if self.data_file.upper() == "LOCAL":
            return []
        if _FILE_LIST_FIELD.fullmatch(self.data_file):
            with self.path.open("rb") as file:
                file.seek(self.end_offset)
                lines = file.read(_MAX_HEADER_BYTES).splitlines()
            return [os.fsdecode(line.strip()) for line in lines if line.strip()]
        if match := _FILE_PATTERN_FIELD.fullmatch(self.data_file):
            return [match[1] % index for index in self._get_file_indices(match[2])]
        return [self.data_file]

    def _get_file_indices(self, arguments: str) -> range:
        """Parse a pattern's first index, last index and step, which MetaImage may omit."""
        numbers = [int(word) for word in arguments.split()]
        first = numbers[0] if numbers else 1
        slice_count = int(self.fields.get("dimsize", "1").split()[-1])
        last = numbers[1] if len(numbers) > 1 else first + slice_count - 1
        step = numbers[2] if len(numbers) > 2 else 1
        return range(first, last + (1 if step > 0 else -1), step)[:_MAX_DATA_FILES]

    def check_data(self, size: int) -> None:
        """Refuse the file unless it holds `size` bytes of voxels with a valid checksum."""
        name = self.data_file
        if _FILE_LIST_FIELD.fullmatch(name) or _FILE_PATTERN_FIELD.fullmatch(name):
            return  # a file per slice
        is_local = name.upper() == "LOCAL"
        data, start = (self.path, self.end_offset) if is_local else (self.path.parent / name, 0)
        if not data.is_file() and not is_local:
            raise InputError(
                self.path, f"lacks its data file {name}", "Put the two in one directory"
            )
        encoding = self.fields.get("encoding", "raw").lower()
        if encoding in ("bz2", "bzip2"):
            raise InputError(self.path, "is compressed with bzip2", "Save it with gzip or raw")
        if encoding in ("gz", "gzip") or self.fields.get("compresseddata", "").lower() == "true":
            actual_size = _measure_inflated_size(data, start, size)
        else:
            actual_size = data.stat().st_size - start if encoding == "raw" else size
        if actual_size < size:
            raise make_truncation_error(self.path)


def is_nrrd(path: Path) -> bool:
    return get_format_suffix(path).endswith((".nrrd", ".nhdr"))


def read_text_header(path: Path) -> TextHeader:
    separator = ":" if is_nrrd(path) else "="
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while "elementdatafile" not in fields and file.tell() < _MAX_HEADER_BYTES:
            line = file.readline(_MAX_HEADER_BYTES).decode(errors="replace")
            if not line or (is_nrrd(path) and not line.strip()):
                break
            key, _, value = line.partition(separator)
            fields[key.lower().replace(" ", "")] = value.removeprefix("=").strip()
            if _FILE_LIST_FIELD.fullmatch(fields.get("datafile", "")):
                break  # the remaining lines are file names
        return TextHeader(path, fields, file.tell())


def _measure_inflated_size(path: Path, start: int, expected: int) -> int:
    inflater, size = zlib.decompressobj(_ZLIB_OR_GZIP), 0
    with path.open("rb") as file:
        file.seek(start)
        while not inflater.eof and size <= expected + CHUNK_BYTES:
            compressed = inflater.unconsumed_tail or file.read(CHUNK_BYTES)
            if not compressed:
                raise EOFError
            size += len(inflater.decompress(compressed, CHUNK_BYTES))
    return size
