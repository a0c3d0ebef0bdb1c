"""Read the rows of a CSV file or an Excel workbook, with its header on any line."""

import csv
import io
import itertools
import math
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from siteadapt.planner.data.paths import resolve_listed_path
from siteadapt.planner.io.validation import check_file_present, explain_read_errors
from siteadapt.planner.runtime.csv_files import unescape_cell
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.limits import MAX_MANIFEST_BYTES, MAX_MANIFEST_ROWS

Row = tuple[int, dict[str, str]]  # the line's number, and its cells by column
_Lines = Iterator[tuple[int, list[str]]]

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")
_MAX_HEADER_LINES = 50
_MAX_COLUMNS = 256
# What spreadsheets save, in order of precedence where the text itself does not decide.
_ENCODINGS = (
    *("utf_8", "utf_16", "cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp1257", "cp932", "gb18030", "cp949", "cp950", "mac_roman", "cp850"),
)
_MAX_PROBED_PATHS = 50


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str], extra: Sequence[str] = ()
) -> list[Row]:
    """Read the rows below the first line that names every required column.

    `extra` columns are optional too, but the first of several with one name is taken.
    """
    with explain_read_errors(path), warnings.catch_warnings(action="ignore"):
        check_file_present(path)
        _check_file_size(path, path.stat().st_size)
        best_match: list[str] = []
        for lines in (
            _iterate_sheets(path)
            if path.suffix.lower().startswith(".xls")
            else _iterate_dialects(path)
        ):
            for _, cells in itertools.islice(lines, _MAX_HEADER_LINES):
                header = [_normalise_column_name(cell) for cell in cells]
                present_columns = [name for name in required if name in header]
                if len(present_columns) == len(required):
                    indices = _find_extra_columns(cells, extra)
                    indices |= _find_columns(path, header, [*required, *optional])
                    return _parse_rows(path, header, lines, indices)
                best_match = max(best_match, present_columns, key=len)
    raise InputError(
        path,
        f"lacks the column {', '.join(name for name in required if name not in best_match)}",
        f"Name the columns {', '.join(required)} and optionally {', '.join(optional)}",
    )


def _check_file_size(path: Path, size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        limit = MAX_MANIFEST_BYTES // 2**20
        raise InputError(path, f"is larger than the limit of {limit} MiB", "Split it")


def _normalise_column_name(cell: str) -> str:
    name = re.sub(r"[ _-]?(id|name|path|file|filename)$", "", cell.lower().lstrip("# "))
    return name.removesuffix("s")


def _decode_text(path: Path) -> str:
    """Return the text in the encoding under which most of the paths that it lists exist.

    A table has too few words for charset-normalizer's own ranking, which is by language.
    """
    from charset_normalizer import CharsetMatch, from_bytes

    def rank_match(match: CharsetMatch) -> tuple[bool, int, int]:
        cells = (cell.strip(' "') for cell in re.split(r"[,;\t|\r\n]", str(match)))
        paths = (cell for cell in cells if not cell.isascii() and re.search(r"[./\\]", cell))
        existing_count = sum(
            os.path.lexists(resolve_listed_path(path.parent, cell))
            for cell in itertools.islice(paths, _MAX_PROBED_PATHS)
        )
        index = min(map(_ENCODINGS.index, match.could_be_from_charset))
        return not _ENCODINGS[index].startswith("utf"), -existing_count, index

    matches = from_bytes(path.read_bytes(), threshold=math.inf, cp_isolation=list(_ENCODINGS))
    if not matches:
        raise InputError(path, "is not text", 'Save it as "CSV UTF-8" or .xlsx')
    return str(min(matches, key=rank_match))


def _iterate_dialects(path: Path) -> Iterator[_Lines]:
    text = _decode_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        yield ((reader.line_num, _convert_cells_to_text(cells)) for cells in reader)


def _iterate_sheets(path: Path) -> Iterator[_Lines]:
    import openpyxl

    content = io.BytesIO(path.read_bytes())
    with zipfile.ZipFile(content) as archive:
        _check_file_size(path, sum(member.file_size for member in archive.infolist()))
    for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()
        yield enumerate(map(_convert_cells_to_text, sheet.iter_rows(values_only=True)), 1)


def _convert_cells_to_text(cells: Iterable[object]) -> list[str]:
    limited_cells = itertools.islice(cells, _MAX_COLUMNS)
    return [
        "" if cell is None else str(cell).strip().strip("\ufeff\u200b\x1a")
        for cell in limited_cells
    ]


def _find_columns(path: Path, header: list[str], columns: Sequence[str]) -> dict[str, int]:
    for name in columns:
        if header.count(name) > 1:
            raise InputError(path, f"has more than one column for {name}", "Keep one")
    return {name: header.index(name) for name in columns if name in header}


def _find_extra_columns(cells: list[str], columns: Sequence[str]) -> dict[str, int]:
    indices: dict[str, int] = {}
    for index, cell in enumerate(cells):
        title = re.sub(r"[\W_]", "", cell.lower())
        for name in (title, re.sub(r"(u?ids?|s|no|nr|num|number|code)$", "", title)):
            if name in columns:
                indices.setdefault(name, index)
    return indices


def _parse_rows(path: Path, header: list[str], lines: _Lines, indices: dict[str, int]) -> list[Row]:
    rows: list[Row] = []
    for line_number, cells in lines:
        row = {name: cells[index] if index < len(cells) else "" for name, index in indices.items()}
        is_header = all(
            _normalise_column_name(row[name]) == header[index] for name, index in indices.items()
        )
        if is_header or not any(row.values()):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line_number}",
                "has more cells than the header",
                "Put quotes around text that holds the separator",
            )
        if len(rows) == MAX_MANIFEST_ROWS:
            raise InputError(path, f"has more than the limit of {len(rows):,} rows", "Split it")
        rows.append((line_number, {name: unescape_cell(text) for name, text in row.items()}))
    return rows
