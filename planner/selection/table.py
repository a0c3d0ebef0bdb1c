"""The table of `select`'s trials, which is stored in the model directory."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.documents import parse_document
from siteadapt.planner.selection.choice import Trial

SELECTION_TABLE_FILE = "selection.csv"


@dataclass(frozen=True)
class SelectionRow:
    """`largest_component` lists the groups of label values that keep one connected component."""

    candidate: str
    largest_component: str
    dice: float
    chosen: bool


def write_selection_table(directory: Path, trials: Sequence[Trial], best: Trial) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, [field.name for field in fields(SelectionRow)])
    writer.writeheader()
    for trial in trials:
        groups = ", then ".join(f"of {' + '.join(map(str, group))}" for group in trial.keep_largest)
        row = SelectionRow(" + ".join(trial.candidate), groups, round(trial.dice, 5), trial is best)
        writer.writerow(asdict(row))
    write_atomically(directory / SELECTION_TABLE_FILE, text.getvalue())


def read_selection_table(directory: Path) -> tuple[SelectionRow, ...]:
    path = directory / SELECTION_TABLE_FILE
    with path.open(encoding="utf-8", newline="") as file:
        return parse_document(
            tuple[SelectionRow, ...], list(csv.DictReader(file)), path, "Restore the file"
        )
