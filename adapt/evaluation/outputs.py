"""The files that `evaluate`, `score` and `pool-results` write alike."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from siteadapt.adaptation.evaluation.case_table import write_case_table
from siteadapt.adaptation.evaluation.objects import write_matching_table
from siteadapt.adaptation.evaluation.paper import list_paper_paths, write_paper_files
from siteadapt.adaptation.evaluation.results import Evaluation
from siteadapt.adaptation.evaluation.roles import ROLES
from siteadapt.adaptation.evaluation.score_table import ScoreTable
from siteadapt.adaptation.evaluation.tables import make_tables
from siteadapt.adaptation.reports.pages import write_page
from siteadapt.adaptation.reports.plots import CaptionedFigure, select_evenly
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.workspace import Workspace

CASES_FILE = "cases.csv"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
ESTIMATES_FILE = "estimates.csv"

_MATCHING_FILE = "matching.csv"
_MAX_STRIP_PLOT_POINTS = 200


def list_result_paths(directory: Path, has_instances: bool) -> list[Path]:
    """Return every path that `write_result_files` and `write_report` may write."""
    names = [CASES_FILE, SUMMARY_FILE, REPORT_FILE, *[_MATCHING_FILE] * has_instances]
    return [directory / name for name in names] + list_paper_paths(directory)


def write_result_files(
    workspace: Workspace,
    evaluation: Evaluation,
    figures: Sequence[CaptionedFigure],
    has_instances: bool,
) -> None:
    """Write cases.csv, summary.json, the files for a paper, and for instances matching.csv."""
    summary = evaluation.summary
    content = json.dumps(asdict(summary), indent=2, allow_nan=False) + "\n"
    writers = {
        CASES_FILE: partial(write_case_table, columns=evaluation.columns, rows=evaluation.rows),
        SUMMARY_FILE: partial(write_atomically, content=content),
    }
    if has_instances:
        writers[_MATCHING_FILE] = partial(write_matching_table, metrics=summary.objects)
    for name, write in writers.items():
        workspace.write_output(workspace.directory / name, write)
    write_paper_files(workspace, summary, figures)


def write_report(
    workspace: Workspace,
    evaluation: Evaluation,
    figures: Sequence[CaptionedFigure],
    template_name: str = "scores.html.jinja",
    **content: Any,
) -> None:
    """Write report.html. `content` has the template's other variables."""
    summary = evaluation.summary
    variables: dict[str, Any] = {
        "summary": summary,
        "tables": {role: make_tables(summary, role) for role in ROLES},
        "figures": figures,
        "case_dice": _select_strip_plot_points(ScoreTable.from_rows(evaluation.rows)),
        "examples": (),
        "review_examples": (),
    }
    write = partial(write_page, template_name=template_name, **variables | content)
    workspace.write_output(evaluation.report, write)


def _select_strip_plot_points(
    table: ScoreTable,
) -> dict[tuple[str, str | None, str], list[tuple[str, float]]]:
    """Return case names with their Dice, by role, site and model."""
    points = {}
    for role, role_table in table.split_by_role().items():
        for site, group in ({None: role_table} | role_table.split_by("site")).items():
            for model, means in group.compute_case_means("dice").items():
                pairs = [(case, dice) for (_, case), dice in group.name_cases(means).items()]
                pairs.sort(key=lambda pair: pair[1])
                points[role, site, model] = select_evenly(pairs, _MAX_STRIP_PLOT_POINTS)
    return points
