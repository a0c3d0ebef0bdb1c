"""Writing and reading cases.csv. Numbers keep all digits, so its rows give the same statistics."""

import csv
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from siteadapt.adaptation.evaluation.rows import COLUMNS, MATCHING_COLUMNS, EvaluationRow
from siteadapt.planner.runtime.atomic import stage_atomic_write
from siteadapt.planner.runtime.csv_files import escape_cell, unescape_cell
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.text import escape_unprintable

_NAME_COLUMNS = ("model", "site", "case", "label", "subject")


def write_case_table(path: Path, columns: Sequence[str], rows: Sequence[EvaluationRow]) -> None:
    escape_name = cache(escape_cell)
    with (
        stage_atomic_write(path) as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        for cells in map(EvaluationRow.to_dict, rows):
            for name in _NAME_COLUMNS:
                cells[name] = escape_name(cells[name])
            writer.writerow(cells.values())


def read_case_table(path: Path, remedy: str) -> list[EvaluationRow]:
    """Return the rows of cases.csv, with `escape_unprintable` applied to their names."""
    adapter, rows = TypeAdapter(EvaluationRow), []
    for location, cells in read_result_table(path, COLUMNS, remedy):
        objects = None
        if cells.get(MATCHING_COLUMNS[0]):
            expected, predicted, *matched, iou_sum = map(cells.get, MATCHING_COLUMNS)
            objects = {"expected": expected, "predicted": predicted, "matched": matched}
            objects["iou_sum"] = iou_sum
        try:
            rows.append(adapter.validate_python(cells | {"objects": objects}))
        except ValidationError as error:
            column = error.errors()[0]["loc"][0]
            raise InputError(location, f"has an invalid value of {column}", remedy) from None
    return rows


def read_result_table(
    path: Path, columns: Sequence[str], remedy: str
) -> Iterator[tuple[str, dict[str, str | None]]]:
    """Yield the location and the cells of each row that `write_csv` wrote. A blank cell is None."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file, restval="")
            if missing := [name for name in columns if name not in (reader.fieldnames or ())]:
                raise InputError(path, f"lacks the comma-separated column {missing[0]}", remedy)
            for row in reader:
                cells = {name: text or None for name, text in row.items() if name}
                for name in cells.keys() & _NAME_COLUMNS:
                    cells[name] = escape_unprintable(unescape_cell(row[name])) or None
                if any(cells.values()):
                    yield f"{path}, line {reader.line_num}", cells
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(path, f"cannot be read ({error})", remedy) from error
