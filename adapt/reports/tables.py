"""Result tables: formatted for the terminal, a page or LaTeX, and unformatted as CSV."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from decimal import Decimal
from itertools import batched
from pathlib import Path
from typing import Any

from siteadapt.planner.runtime.csv_files import write_csv
from siteadapt.planner.runtime.text import escape_unprintable

Cells = tuple[str, ...]

_MAX_ROWS_PER_FLOAT = 36  # a float cannot break across pages
_MAX_PENDING_FLOATS = 12  # LaTeX fails if its queue of floats overflows
_LATEX_PREAMBLE = "% Needs \\usepackage{booktabs,graphicx} and \\usepackage[T1]{fontenc}.\n"
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "−": "$-$",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


@dataclass(frozen=True)
class TextTable:
    """A table of `blocks` of rows, whose first `text_column_count` columns are left-aligned."""

    title: str
    caption: str
    columns: Cells
    text_column_count: int
    blocks: tuple[tuple[Cells, ...], ...]

    def to_latex(self) -> str:
        """Return one captioned float, or several if the table is longer than a page."""
        block_size = max(map(len, self.blocks), default=1) or 1
        floats: list[str] = []
        for blocks in batched(self.blocks, max(_MAX_ROWS_PER_FLOAT // block_size, 1)):
            caption = f"{self.title}, continued." if floats else f"{self.title}. {self.caption}"
            alignment = ("l" * self.text_column_count).ljust(len(self.columns), "r")
            body = "".join("\\midrule\n" + "".join(map(self._format_row, b)) for b in blocks)
            floats.append(
                f"\\begin{{table}}[htbp]\n\\centering\n\\caption{{{_escape_latex(caption)}}}\n"
                "\\smallskip\\small\\setlength{\\tabcolsep}{4pt}\n"
                "\\resizebox{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}{!}{%\n"
                f"\\begin{{tabular}}{{{alignment}}}\n\\toprule\n{self._format_row(self.columns)}"
                f"{body}\\bottomrule\n\\end{{tabular}}}}\n\\end{{table}}\n"
            )
        return "\\clearpage\n".join(floats)

    def _format_row(self, cells: Cells) -> str:
        count = self.text_column_count
        numbers = (re.sub(r"-(?=\d)", "−", cell) for cell in cells[count:])
        # The braces keep a leading [ or * from being read as an option of the line before.
        return "{}" + " & ".join(map(_escape_latex, (*cells[:count], *numbers))) + " \\\\\n"


def make_blocks(rows: Iterable[tuple[Cells, Cells]]) -> tuple[tuple[Cells, ...], ...]:
    """Group `rows`, pairs of a key and other cells, and show each key in its first row only."""
    blocks: dict[Cells, list[Cells]] = {}
    for key, cells in rows:
        block = blocks.setdefault(key, [])
        block.append((*(("",) * len(key) if block else key), *cells))
    return tuple(map(tuple, blocks.values()))


def format_latex_tables(tables: Iterable[TextTable]) -> str:
    groups = batched((table.to_latex() for table in tables), _MAX_PENDING_FLOATS)
    return _LATEX_PREAMBLE + "\\clearpage\n".join(map("\n".join, groups))


def write_records(path: Path, record_type: Any, records: Iterable[Any]) -> None:
    """Write dataclass instances as CSV, with a column for each field."""
    write_table(path, [field.name for field in fields(record_type)], map(astuple, records))


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file in which a small number, such as a p-value, is not rounded to zero."""

    def keep_digits(value: object) -> object:
        is_small = isinstance(value, float) and 0 < abs(value) < 1e-3
        return Decimal(f"{value:.4g}") if is_small else value

    write_csv(path, columns, (map(keep_digits, row) for row in rows))


def _escape_latex(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(c, c) for c in escape_unprintable(text))
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)  # a doubled character would be a ligature
