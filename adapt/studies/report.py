"""Writing a study's tables, figures and report."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields
from functools import partial
from pathlib import Path

from siteadapt.adaptation.evaluation.metrics import METRICS
from siteadapt.adaptation.reports.figures import save_figure
from siteadapt.adaptation.reports.pages import write_page
from siteadapt.adaptation.reports.tables import format_latex_tables, write_records, write_table
from siteadapt.adaptation.studies.comparisons import ArmComparison, compare_arms, group_scores
from siteadapt.adaptation.studies.methods import describe_study
from siteadapt.adaptation.studies.overall import ArmRank, ArmSummary, rank_arms, summarise_transfers
from siteadapt.adaptation.studies.plots import render_figures
from siteadapt.adaptation.studies.scores import CaseScore, StudyScores
from siteadapt.adaptation.studies.study_file import Study
from siteadapt.adaptation.studies.tables import (
    make_comparison_tables,
    make_overall_table,
    make_rank_table,
)
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.csv_files import write_csv
from siteadapt.planner.runtime.documents import parse_document, read_json, to_json
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.migration import add_program_version, migrate_document
from siteadapt.planner.runtime.version import VERSION
from siteadapt.planner.runtime.workspace import Workspace

_MIGRATIONS = (add_program_version,)
FORMAT_VERSION = len(_MIGRATIONS) + 1
_REMEDY = "Repeat the study's command to write it again"


@dataclass(frozen=True)
class StudySummary:
    """The content of summary.json, which contains no case name."""

    format_version: int
    title: str
    metric: str
    seeds: tuple[int, ...]
    notes: tuple[str, ...]
    overall: tuple[ArmSummary, ...]
    ranks: tuple[ArmRank, ...]
    comparisons: tuple[ArmComparison, ...]
    siteadapt_version: str = VERSION


def read_summary(path: Path) -> StudySummary:
    document = migrate_document(read_json(path, _REMEDY), _MIGRATIONS, path, _REMEDY)
    return parse_document(StudySummary, document, path, _REMEDY)


def write_study_report(study: Study, scores: StudyScores, workspace: Workspace) -> StudySummary:
    """Write all result files. Earlier ones are kept unless the new result only extends them."""
    groups, metric = group_scores(scores.primary), study.primary_metric
    summary = StudySummary(
        FORMAT_VERSION,
        study.title,
        metric.title,
        study.seeds,
        tuple(scores.notes),
        tuple(summarise_transfers(groups)),
        tuple(rank_arms(groups)),
        tuple(compare_arms(groups)),
    )
    tables = {
        "overall": make_overall_table(summary.overall, metric.title),
        "ranks": make_rank_table(summary.ranks),
        **make_comparison_tables(summary.comparisons, metric),
    }
    metric_rows = []
    for (name, unit), metric_scores in scores.by_metric.items():
        rows = compare_arms(group_scores(metric_scores, METRICS[name]), METRICS[name])
        metric_rows += [(name, unit, *astuple(row)) for row in rows]
        table = make_comparison_tables(rows, METRICS[name], unit).get("held-out")
        if table and name != metric.name:
            tables[table.title] = table
    metric_columns = ["metric", "unit", *(field.name for field in fields(ArmComparison))]
    figures = list(render_figures(groups, summary.comparisons, metric.title))
    methods = describe_study(study, scores, summary.comparisons)
    writers: dict[str, Callable[[Path], None]] = {
        "overall.csv": partial(write_records, record_type=ArmSummary, records=summary.overall),
        "ranks.csv": partial(write_records, record_type=ArmRank, records=summary.ranks),
        "comparisons.csv": partial(
            write_records, record_type=ArmComparison, records=summary.comparisons
        ),
        "metrics.csv": partial(write_table, columns=metric_columns, rows=metric_rows),
        "tables.tex": partial(write_atomically, content=format_latex_tables(tables.values())),
        "methods.txt": partial(write_atomically, content=methods),
        "report.html": partial(
            write_page,
            template_name="study.html.jinja",
            summary=summary,
            tables=tables,
            figures=figures,
            methods=methods,
        ),
        # These come last: after an interruption, they still describe the previous result.
        "summary.json": partial(write_atomically, content=to_json(summary)),
        "cases.csv": partial(_write_cases, scores.primary),
    }
    keep_previous = not _extends_previous_result(summary, scores.primary, workspace)
    for figure in figures:
        save_figure(workspace, figure.name, figure.files, keep_previous=keep_previous)
    for name, write in writers.items():
        workspace.write_output(workspace.directory / name, write, keep_previous=keep_previous)
    return summary


def _extends_previous_result(
    summary: StudySummary, scores: Sequence[CaseScore], workspace: Workspace
) -> bool:
    """Return whether this version wrote the stored result, and all of its rows remain."""
    new_path = workspace.scratch_directory / "cases.csv"
    _write_cases(scores, new_path)
    new_lines = set(new_path.read_bytes().splitlines())
    new_path.unlink()
    try:
        previous_lines = set((workspace.directory / "cases.csv").read_bytes().splitlines())
        previous = read_summary(workspace.directory / "summary.json")
    except (OSError, InputError):
        return False
    return (
        previous.siteadapt_version == VERSION
        and previous_lines <= new_lines
        # An arm leaves the overall table when a new transfer lacks it.
        and {row.arm for row in previous.overall} <= {row.arm for row in summary.overall}
    )


def _write_cases(scores: Sequence[CaseScore], path: Path) -> None:
    write_csv(path, [field.name for field in fields(CaseScore)], map(astuple, scores))
