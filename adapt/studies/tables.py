"""A study's results as text tables, for the terminal, the report and LaTeX."""

from collections.abc import Sequence

from siteadapt.adaptation.evaluation.metrics import Metric
from siteadapt.adaptation.evaluation.tables import choose_decimals
from siteadapt.adaptation.reports.formatting import (
    format_interval,
    format_p_value,
    format_with_range,
)
from siteadapt.adaptation.reports.tables import Cells, TextTable, make_blocks
from siteadapt.adaptation.studies.comparisons import ArmComparison
from siteadapt.adaptation.studies.overall import ArmRank, ArmSummary

_SPLIT_DESCRIPTIONS = {
    "held-out": (
        "held out at the target",
        "No model saw the held-out subjects, with or without labels.",
    ),
    "seen": (
        "seen without labels",
        "The adapted models saw these scans, but not their labels. An arm with labels lacks the "
        "subjects that it labelled, so compare its change and not its score.",
    ),
    "source": (
        "held out at the source",
        "These subjects show whether adaptation costs accuracy at the source site.",
    ),
    "other": (
        "at other sites",
        "These subjects show whether adapting to one site helps at a site that is neither source "
        "nor target.",
    ),
}


def make_overall_table(rows: Sequence[ArmSummary], metric: str) -> TextTable:
    cells = tuple(
        (
            row.arm,
            _format_score(row.score, row.seed_sd),
            _format_number(row.change, "+.3f"),
            format_interval(row.low, row.high, "+.3f"),
            _format_number(row.gap_closed, ".0%"),
            _format_number(row.worst_change, "+.3f"),
            _format_number(row.source_change, "+.3f"),
            _format_number(row.worst_source_change, "+.3f"),
        )
        for row in rows
    )
    return TextTable(
        f"{metric} over all transfers",
        "The scores are of the targets' held-out subjects, and each pair of a source and a target "
        "has the same weight. A change is relative to source-only training with equal compute. "
        "A change at the source is relative to the model before adaptation.",
        (
            *("Arm", metric, "Change", "95% interval", "Gap closed"),
            *("Worst change", "Change at source", "Worst at source"),
        ),
        1,
        (cells,),
    )


def make_rank_table(rows: Sequence[ArmRank]) -> TextTable:
    cells = tuple(
        (
            row.arm,
            f"{row.place:g}",
            f"{row.mean_rank:.2f}",
            format_interval(row.low, row.high, ".3g"),
            _format_number(row.first, ".0%"),
        )
        for row in rows
    )
    return TextTable(
        "Ranks",
        "Arms are ranked within each collection. The column First has the fraction of "
        "bootstrap resamples in which an arm leads, which is not a probability.",
        ("Arm", "Rank", "Mean rank", "95% interval of the rank", "First"),
        1,
        (cells,),
    )


def make_comparison_tables(
    rows: Sequence[ArmComparison], metric: Metric, unit: str | None = None
) -> dict[str, TextTable]:
    """Return a table for each split that has rows."""
    decimals = choose_decimals(metric, [row.median for row in rows if row.median is not None])
    columns = (
        *("Collection", "Source", "Adapted to", "Scored at", "Arm", "Subjects", "Mean"),
        *("Median (quartiles)", "Change", "95% interval", "p (Holm)", "Cases worse"),
        *["Gap closed"] * metric.is_score,
    )
    tables = {}
    for part, (title, caption) in _SPLIT_DESCRIPTIONS.items():
        blocks = make_blocks(
            [
                (
                    (row.collection, row.source, row.target, row.sites),
                    _format_comparison_cells(row, decimals)[: len(columns) - 4],
                )
                for row in rows
                if row.part == part
            ]
        )
        if blocks:
            tables[part] = TextTable(
                f"{metric.format_title(unit)} of subjects {title}",
                f"{caption} A change is the mean paired difference from source-only training.",
                *(columns, 5, blocks),
            )
    return tables


def _format_comparison_cells(row: ArmComparison, decimals: int) -> Cells:
    style = f".{decimals}f"
    return (
        row.arm,
        str(row.subjects),
        _format_score(row.score, row.seed_sd, style),
        "" if row.median is None else format_with_range(row.median, row.q1, row.q3, style),
        _format_number(row.change, f"+{style}"),
        format_interval(row.low, row.high, f"+{style}"),
        format_p_value(row.p_holm),
        "" if row.cases_worse is None else f"{row.cases_worse} of {row.cases}",
        _format_number(row.gap_closed, ".0%"),
    )


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def _format_score(mean: float | None, standard_deviation: float | None, style: str = ".3f") -> str:
    spread = "" if standard_deviation is None else f" ± {standard_deviation:{style}}"
    return _format_number(mean, style) + spread
