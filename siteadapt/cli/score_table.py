"""The scores of `evaluate` and `score` in the terminal."""

from collections.abc import Collection, Mapping, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from siteadapt.adaptation.evaluation.objects import AggregateObjectMetrics
from siteadapt.adaptation.evaluation.results import Evaluation, EvaluationSummary
from siteadapt.adaptation.evaluation.summary import AggregateMetrics
from siteadapt.adaptation.evaluation.tables import make_change_table
from siteadapt.adaptation.quality.site_estimate import SiteEstimate
from siteadapt.adaptation.reports.formatting import (
    METRIC_TITLES,
    ROLE_MEANINGS,
    ROLE_TITLES,
    describe_estimates,
    format_distance,
    format_estimate,
    format_interval,
    format_number,
    format_site,
)
from siteadapt.adaptation.reports.tables import TextTable
from siteadapt.planner.runtime.text import escape_unprintable

Columns = Mapping[str, Sequence[str]]


def show_scores(evaluation: Evaluation, console: Console) -> None:
    """Print a table for each role, the unseen cases first. The command has logged the notes."""
    summary = evaluation.summary
    for role, title in ROLE_TITLES.items():
        if rows := summary.list_site_metrics(role):
            console.print(Text.assemble((f"{title}. ", "bold"), ROLE_MEANINGS[role]))
            objects = summary.list_site_object_metrics(role)
            columns = (
                _make_object_columns(objects, rows)
                if objects
                else _make_class_columns(rows, summary)
            )
            console.print(_build_table([(row.site, row.model) for row in rows], columns))
            key = role, summary.primary_metric, None
            if changes := [c for c in summary.comparisons if (c.role, c.metric, c.label) == key]:
                show_table(make_change_table(changes), console)
    if sites := summary.estimates:
        caution = escape_unprintable(describe_estimates(sites))
        console.print(Text.assemble(("Estimates, not measurements. ", "bold"), caution))
        console.print(
            _build_table([(row.site, row.model) for row in sites], _make_estimate_columns(sites))
        )
    console.print(Text(f"Report: {escape_unprintable(str(evaluation.report))}"), soft_wrap=True)


def show_table(table: TextTable, console: Console, hidden_columns: Collection[str] = ()) -> None:
    indices = [index for index, title in enumerate(table.columns) if title not in hidden_columns]
    rich_table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index in indices:
        justify: JustifyMethod = "left" if index < table.text_column_count else "right"
        rich_table.add_column(table.columns[index], justify=justify, overflow="fold")
    for row in (row for block in table.blocks for row in block):
        rich_table.add_row(*(Text(escape_unprintable(row[index])) for index in indices))
    title = escape_unprintable(f"{table.title}. ")
    console.print(Text.assemble((title, "bold"), escape_unprintable(table.caption)), rich_table)


def _make_class_columns(rows: Sequence[AggregateMetrics], summary: EvaluationSummary) -> Columns:
    intervals = {
        (item.role, item.site, item.model): format_interval(item.low, item.high, ".2f")
        for item in summary.statistics
        if item.metric == "dice" and item.label is None
    }
    return {
        "Cases": [str(row.cases) for row in rows],
        "Dice": [format_number(row.dice) for row in rows],
        "95% interval\nof Dice": [intervals.get((r.role, r.site, r.model), "") for r in rows],
        "HD95": [format_distance(row.hd95, row.unit) for row in rows],
        "Surface\nDice": [format_number(row.surface_dice) for row in rows],
        "Missed": [str(row.missed or "") for row in rows],
        "False\nalarms": [str(row.false_alarms or "") for row in rows],
    }


def _make_object_columns(
    rows: Sequence[AggregateObjectMetrics], foreground: Sequence[AggregateMetrics]
) -> Columns:
    return {
        "Objects": [str(row.reference_objects) for row in rows],
        "AP at\n0.5": [format_number(row.ap[0]) for row in rows],
        "F1 at\n0.5": [format_number(row.f1[0]) for row in rows],
        "Mean\nAP": [format_number(row.mean_ap) for row in rows],
        "Panoptic\nquality": [format_number(row.panoptic_quality) for row in rows],
        "Dice": [format_number(row.dice) for row in foreground],
    }


def _make_estimate_columns(rows: Sequence[SiteEstimate]) -> Columns:
    return {
        f"Estimated\n{title}": [format_estimate(row.estimates.get(metric)) for row in rows]
        for metric, title in METRIC_TITLES.items()
        if any(metric in row.estimates for row in rows)
    } | {"To\nreview": [f"{row.to_review} of {row.cases}" for row in rows]}


def _build_table(names: Sequence[tuple[str | None, str]], columns: Columns) -> Table:
    """Return a table of the non-empty `columns`. `names` has each row's site and model."""
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("Site", "Model"):
        table.add_column(title, overflow="fold")
    for title in columns:
        table.add_column(title, justify="right", no_wrap=True)
    for (site, model), *cells in zip(names, *columns.values(), strict=True):
        site_cell = ""  # a site is named only in the row of the first model
        if model == names[0][1]:
            site_cell = format_site(site)
        table.add_row(Text(escape_unprintable(site_cell)), Text(escape_unprintable(model)), *cells)
    return table
