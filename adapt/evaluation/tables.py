"""The statistics of `evaluate` and `score` as captioned tables."""

import math
from collections.abc import Sequence

from siteadapt.adaptation.evaluation.comparisons import Comparison, MetricStatistics
from siteadapt.adaptation.evaluation.metrics import METRICS, Metric
from siteadapt.adaptation.evaluation.results import EvaluationSummary
from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.reports.formatting import (
    ROLE_MEANINGS,
    ROLE_TITLES,
    format_interval,
    format_number,
    format_p_value,
    format_site,
    format_with_range,
)
from siteadapt.adaptation.reports.tables import Cells, TextTable, make_blocks

_OVERVIEW_METRICS = ("ap50", "panoptic_quality", "dice", "nsd", "hd95", "assd", "lesion_f1")
_LONG_NAMES = {
    "ap50": "AP is the average precision of matched objects, TP / (TP + FP + FN), in each case.",
    "mean_ap": "Mean AP is the average precision of matched objects at IoU 0.5 to 0.95.",
    "iou": "IoU is the intersection over union.",
    "hd95": "HD95 is the 95th percentile Hausdorff distance.",
    "assd": "ASSD is the average symmetric surface distance.",
    "surface_dice": "Surface Dice counts surface voxels within {surface} {unit}.",
    "nsd": "NSD is the area-weighted surface Dice within {nsd} {unit}.",
}


def make_tables(summary: EvaluationSummary, role: str) -> list[TextTable]:
    """Return one role's overview, each metric's distribution and changes, and volume agreement."""
    statistics = [item for item in summary.statistics if item.role == role]
    if not statistics:
        return []
    tables = [_make_overview_table(summary, [item for item in statistics if item.label is None])]
    distributions = group_by(statistics, _get_table_key)
    changes = group_by((c for c in summary.comparisons if c.role == role), _get_table_key)
    for key in sorted(distributions, key=lambda key: (list(METRICS).index(key[0]), key[2])):
        tables.append(_make_distribution_table(summary, distributions[key]))
        if key in changes:
            tables.append(make_change_table(changes[key]))
    return [*tables, _make_volume_table(summary, role)]


def make_change_table(comparisons: Sequence[Comparison]) -> TextTable:
    """Return the table of `comparisons`, which have one role, metric and unit."""
    first = comparisons[0]
    metric = METRICS[first.metric]
    style = f"+.{choose_decimals(metric, [item.change for item in comparisons])}f"
    blocks = make_blocks(
        (
            _format_group(item),
            (
                item.model,
                format(item.change, style),
                format_interval(item.low, item.high, style),
                format_p_value(item.p),
                f"{item.cases_worse} of {item.cases}",
            ),
        )
        for item in comparisons
    )
    names = _get_name_columns(first)
    return TextTable(
        f"{ROLE_TITLES[first.role]}: change in {_format_metric(first)} from {first.baseline}",
        f"A {'positive' if metric.is_score else 'negative'} change is an improvement. Each p-value "
        "is from Wilcoxon's signed-rank test over subjects, with Holm's correction. An interval "
        "allows for rare failed masks that the sample missed, so it can include zero although p "
        "is small.",
        (*names, "Change", "95% interval", "p (Holm)", "Cases worse"),
        len(names),
        blocks,
    )


def choose_decimals(metric: Metric, values: Sequence[float]) -> int:
    """Return the decimals for a table: three for a score, and else at least three digits."""
    return 3 if metric.is_score else _count_decimals(values)


def _count_decimals(values: Sequence[float]) -> int:
    magnitudes = sorted(abs(value) for value in values if value) or [1]
    return max(2 - math.floor(math.log10(magnitudes[len(magnitudes) // 2])), 0)


def _make_overview_table(
    summary: EvaluationSummary, statistics: Sequence[MetricStatistics]
) -> TextTable:
    shown = [item for item in statistics if item.metric in _OVERVIEW_METRICS]
    shown.sort(key=lambda item: _OVERVIEW_METRICS.index(item.metric))
    columns = group_by(shown, lambda item: (item.metric, item.unit))
    cells = {}
    for column, items in columns.items():
        style = f".{choose_decimals(METRICS[column[0]], [item.mean for item in items])}f"
        for item in items:
            spread = "" if item.sd is None else f" ± {item.sd:{style}}"
            cells[item.site, item.model, column] = f"{item.mean:{style}}{spread}"
    rows = [
        (
            (format_site(item.site),),
            (
                item.model,
                str(item.cases),
                *(cells.get((item.site, item.model, c), "–") for c in columns),
            ),
        )
        for item in statistics
        if item.metric == "dice"
    ]
    role = statistics[0].role
    return TextTable(
        f"{ROLE_TITLES[role]}: accuracy by site",
        _join_sentences(
            "Each cell is the mean ± the standard deviation over cases.",
            *dict.fromkeys(_describe_metric(summary, name) for name, _ in columns),
            ROLE_MEANINGS[role],
        ),
        ("Site", "Model", "Cases", *(METRICS[name].format_title(unit) for name, unit in columns)),
        2,
        make_blocks(rows),
    )


def _make_distribution_table(
    summary: EvaluationSummary, statistics: Sequence[MetricStatistics]
) -> TextTable:
    first = statistics[0]
    metric = METRICS[first.metric]
    typical_values = [item.mean if item.median is None else item.median for item in statistics]
    style = f".{choose_decimals(metric, typical_values)}f"
    blocks = make_blocks(
        (
            _format_group(item),
            (
                *(item.model, str(item.cases), str(item.subjects)),
                format_with_range(item.mean, item.low, item.high, style),
                "–"
                if item.median is None
                else format_with_range(item.median, item.q1, item.q3, style),
            ),
        )
        for item in statistics
    )
    names = _get_name_columns(first)
    return TextTable(
        f"{ROLE_TITLES[first.role]}: {_format_metric(first)} by {' and '.join(names[:-1]).lower()}",
        _join_sentences(
            _describe_metric(summary, metric.name),
            f"{'Higher' if metric.is_score else 'Lower'} values are better.",
            "Confidence intervals are over subjects, and need at least three subjects.",
        ),
        (*names, "Cases", "Subjects", "Mean (95% interval)", "Median (quartiles)"),
        len(names),
        blocks,
    )


def _make_volume_table(summary: EvaluationSummary, role: str) -> TextTable:
    agreements = [item for item in summary.volume_agreement if item.role == role]
    rows = []
    for items in group_by(agreements, lambda item: (item.site, item.label, item.unit)).values():
        style = f"+.{_count_decimals([item.upper_limit or item.bias for item in items])}f"
        for item in items:
            bias = format_with_range(item.bias, item.low, item.high, style)
            limits = format_interval(item.lower_limit, item.upper_limit, style)
            key = format_site(item.site), item.label, item.unit
            rows.append((key, (item.model, str(item.cases), bias, limits)))
    return TextTable(
        f"{ROLE_TITLES[role]}: volume agreement",
        "The bias is the mean of the predicted minus the reference volume. The limits of agreement "
        "are the bias ± 1.96 standard deviations.",
        (
            "Site",
            "Structure",
            "Unit",
            "Model",
            "Cases",
            "Bias (95% interval)",
            "Limits of agreement",
        ),
        4,
        make_blocks(rows),
    )


def _describe_metric(summary: EvaluationSummary, name: str) -> str:
    return _LONG_NAMES.get(name, "").format(
        surface=f"{summary.surface_tolerance:g}",
        nsd=format_number(summary.nsd_tolerance, "g"),
        unit=summary.distance_unit,
    )


def _get_table_key(item: MetricStatistics | Comparison) -> tuple[str, str | None, bool]:
    return item.metric, item.unit, item.label is not None


def _get_name_columns(item: MetricStatistics | Comparison) -> Cells:
    return ("Site", "Model") if item.label is None else ("Site", "Structure", "Model")


def _format_group(item: MetricStatistics | Comparison) -> Cells:
    site = format_site(item.site)
    return (site,) if item.label is None else (site, item.label)


def _format_metric(item: MetricStatistics | Comparison) -> str:
    return METRICS[item.metric].title + (f" ({item.unit})" if item.unit else "")


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
