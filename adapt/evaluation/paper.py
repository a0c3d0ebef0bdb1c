"""The files for a paper: statistics as CSV and LaTeX, figures, and the methods paragraph."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from siteadapt.adaptation.evaluation.comparisons import (
    Comparison,
    MetricStatistics,
    VolumeAgreement,
)
from siteadapt.adaptation.evaluation.figures import FIGURE_NAMES
from siteadapt.adaptation.evaluation.results import EvaluationSummary
from siteadapt.adaptation.evaluation.roles import ROLES
from siteadapt.adaptation.evaluation.tables import make_tables
from siteadapt.adaptation.reports.figures import list_figure_paths, save_figure
from siteadapt.adaptation.reports.plots import CaptionedFigure
from siteadapt.adaptation.reports.tables import format_latex_tables, write_records
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.workspace import Workspace

_CSV_FILES = {
    "statistics.csv": MetricStatistics,
    "comparisons.csv": Comparison,
    "comparisons_by_structure.csv": Comparison,
    "volume_agreement.csv": VolumeAgreement,
}
_TEXT_FILES = ("tables.tex", "methods.txt")


def list_paper_paths(directory: Path) -> list[Path]:
    """Return every path that `write_paper_files` may write."""
    figure_paths = [path for name in FIGURE_NAMES for path in list_figure_paths(directory, name)]
    return [*(directory / name for name in (*_CSV_FILES, *_TEXT_FILES)), *figure_paths]


def write_paper_files(
    workspace: Workspace, summary: EvaluationSummary, figures: Iterable[CaptionedFigure]
) -> None:
    """Write the files that have content. Without a scored case, there is none."""
    records = (
        summary.statistics,
        [item for item in summary.comparisons if item.label is None],
        [item for item in summary.comparisons if item.label is not None],
        summary.volume_agreement,
    )
    for (name, record_type), items in zip(_CSV_FILES.items(), records, strict=True):
        if items:
            write = partial(write_records, record_type=record_type, records=items)
            workspace.write_output(workspace.directory / name, write)
    if summary.statistics:
        latex = format_latex_tables(table for role in ROLES for table in make_tables(summary, role))
        for name, content in zip(_TEXT_FILES, (latex, summary.methods), strict=True):
            write = partial(write_atomically, content=content)
            workspace.write_output(workspace.directory / name, write)
    for figure in figures:
        save_figure(workspace, figure.name, figure.files)
