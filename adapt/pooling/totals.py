"""Adding sites without rows to a summary, with the totals that follow from their aggregates."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from statistics import fmean
from typing import Any

from siteadapt.adaptation.evaluation.comparisons import (
    AGREEMENT_Z_SCORE,
    Comparison,
    MetricStatistics,
    VolumeAgreement,
    compute_agreement_limits,
    correct_p_values,
)
from siteadapt.adaptation.evaluation.metrics import METRICS
from siteadapt.adaptation.evaluation.objects import AggregateObjectMetrics
from siteadapt.adaptation.evaluation.results import EvaluationSummary
from siteadapt.adaptation.evaluation.roles import ROLES
from siteadapt.adaptation.evaluation.summary import (
    AGGREGATED_METRICS,
    AggregateMetrics,
    group_by,
    select_headline_metrics,
)
from siteadapt.adaptation.pooling.export_file import Aggregates

_TABLES = [item.name for item in fields(Aggregates)]


def rename_aggregates(
    aggregates: Aggregates, models: Mapping[str, str], structures: Mapping[str, str]
) -> Aggregates:
    """Return the entries of `models`, which maps ids to names, with the pooled names."""

    def rename(item: Any) -> Any:
        changes: dict[str, object] = {"model": models[item.model]}
        if getattr(item, "label", None):
            changes["label"] = structures[item.label]
        if isinstance(item, Comparison):
            changes["baseline"] = models[item.baseline]
        if isinstance(item, AggregateMetrics) and len(models) == 1:
            changes |= {"dice_change": None, "cases_worse": None}
        return replace(item, **changes)

    aggregates = aggregates if len(models) > 1 else replace(aggregates, comparisons=())
    return Aggregates(
        *(
            tuple(rename(item) for item in getattr(aggregates, name) if item.model in models)
            for name in _TABLES
        )
    )


def add_aggregates(summary: EvaluationSummary, sites: Sequence[Aggregates]) -> EvaluationSummary:
    """Return `summary` with `sites`. A total with one has no interval, quartile or test."""
    roles = {item.role for site in sites for item in site.figures}
    tables = {
        name: [item for item in getattr(summary, name) if item.site or item.role not in roles]
        + [item for site in sites for item in getattr(site, name)]
        for name in _TABLES
    }
    site_counts = Counter(role for role, _ in {(i.role, i.site) for i in tables["figures"]})
    recall_counts = {
        (item.role, item.site, item.model): item.cases
        for item in tables["statistics"]
        if item.metric == "recall" and item.label is None
    }
    combine_functions: dict[str, Callable[[list[Any]], Any]] = {
        "figures": partial(_combine_figures, recall_counts=recall_counts),
        "statistics": _combine_statistics,
        "comparisons": _combine_comparisons,
        "volume_agreement": _combine_volume_agreement,
        "objects": _combine_objects,
    }
    for name, items in tables.items():
        # As in `summarise_rows`, two tables start with the total and have it for a single site.
        is_total_first = name in ("figures", "objects")
        parts = [
            i for i in items if i.role in roles and (is_total_first or site_counts[i.role] > 1)
        ]
        totals = map(combine_functions[name], group_by(parts, _get_total_key).values())
        items += filter(None, totals)
        items.sort(key=partial(_get_sort_key, summary=summary, is_total_first=is_total_first))
    fields_by_name: dict[str, Any] = {name: tuple(items) for name, items in tables.items()}
    fields_by_name["comparisons"] = _correct_p_values(tables["comparisons"])
    return replace(summary, headline=select_headline_metrics(tables["figures"]), **fields_by_name)


def _get_total_key(item: Any) -> tuple[object, ...]:
    unit = item.unit if isinstance(item, VolumeAgreement) else None
    return item.role, item.model, getattr(item, "label", None), getattr(item, "metric", None), unit


def _get_sort_key(item: Any, summary: EvaluationSummary, is_total_first: bool) -> tuple[Any, ...]:
    label, metric = getattr(item, "label", None), getattr(item, "metric", None)
    return (
        ROLES.index(item.role),
        (item.site is None) != is_total_first,
        item.site or "",
        summary.labels.index(label) if label else -1,
        list(METRICS).index(metric) if metric else -1,
        summary.models.index(item.model),
    )


def _correct_p_values(comparisons: Sequence[Comparison]) -> tuple[Comparison, ...]:
    """Apply Holm's correction. A total's missing test still counts, so no p-value gets smaller."""
    corrected = correct_p_values(
        [
            replace(item, p_uncorrected=1.0)
            if item.site is None and item.p_uncorrected is None
            else item
            for item in comparisons
        ]
    )
    return tuple(
        item if item.p_uncorrected is None else replace(item, p=other.p)
        for item, other in zip(comparisons, corrected, strict=True)
    )


def _combine_moments(
    parts: Iterable[tuple[int, float | None, float | None]],
) -> tuple[Any, float | None]:
    """Return the mean and standard deviation of all values, from each part's count, mean and sd."""
    known = [(count, mean, sd or 0) for count, mean, sd in parts if count and mean is not None]
    if not known:
        return None, None
    counts, means, _ = zip(*known, strict=True)
    total_mean, total_count = fmean(means, counts), sum(counts)
    squares = math.fsum((n - 1) * sd**2 + n * (mean - total_mean) ** 2 for n, mean, sd in known)
    return total_mean, math.sqrt(squares / (total_count - 1)) if total_count > 1 else None


def _sum_counts(parts: Sequence[Any], *names: str) -> dict[str, Any]:
    return {name: sum(getattr(part, name) or 0 for part in parts) for name in names}


def _combine_figures(
    parts: Sequence[AggregateMetrics], recall_counts: Mapping[tuple[str, str | None, str], int]
) -> AggregateMetrics:
    def count_cases(part: AggregateMetrics, metric: str) -> int:
        if metric != "recall":
            return part.cases
        if part.label is not None:
            return part.cases - part.false_alarms
        return recall_counts.get((part.role, part.site, part.model), 0)

    values = {
        metric: _combine_moments((count_cases(p, metric), getattr(p, metric), 0) for p in parts)[0]
        for metric in AGGREGATED_METRICS
    }
    values |= _sum_counts(
        parts, "cases", "cases_worse", "missed", "absent", "false_alarms", "paired_cases"
    )
    if len({part.unit for part in parts}) > 1:
        values |= {"unit": None, "hd95": None}
    change, _ = _combine_moments((part.paired_cases, part.dice_change, 0) for part in parts)
    if change is None:
        values["cases_worse"] = None
    own_roles = sum((Counter(part.own_roles) for part in parts), Counter[str]())
    return replace(
        parts[0],
        site=None,
        dice_sd=_combine_moments((part.cases, part.dice, part.dice_sd) for part in parts)[1],
        dice_change=change,
        own_roles={role: own_roles[role] for role in ROLES if role in own_roles},
        **values,
    )


def _combine_statistics(parts: Sequence[MetricStatistics]) -> MetricStatistics | None:
    if len({part.unit for part in parts}) > 1:
        return None
    mean, sd = _combine_moments((part.cases, part.mean, part.sd) for part in parts)
    unknown: dict[str, Any] = dict.fromkeys(("site", "low", "high", "q1", "median", "q3"))
    return replace(parts[0], mean=mean, sd=sd, **unknown | _sum_counts(parts, "cases", "subjects"))


def _combine_comparisons(parts: Sequence[Comparison]) -> Comparison | None:
    if len({part.unit for part in parts}) > 1:
        return None
    change, _ = _combine_moments((part.cases, part.change, 0) for part in parts)
    unknown: dict[str, Any] = dict.fromkeys(("site", "low", "high", "p", "p_uncorrected"))
    counts = _sum_counts(parts, "cases", "subjects", "cases_worse")
    return replace(parts[0], change=change, **unknown | counts)


def _combine_volume_agreement(parts: Sequence[VolumeAgreement]) -> VolumeAgreement:
    def get_sd(part: VolumeAgreement) -> float:
        return 0 if part.upper_limit is None else (part.upper_limit - part.bias) / AGREEMENT_Z_SCORE

    bias, sd = _combine_moments((part.cases, part.bias, get_sd(part)) for part in parts)
    first, cases = parts[0], sum(part.cases for part in parts)
    key = first.role, None, first.label, first.model, first.unit
    return VolumeAgreement(*key, cases, bias, None, None, *compute_agreement_limits(bias, sd))


def _combine_objects(parts: Sequence[AggregateObjectMetrics]) -> AggregateObjectMetrics:
    cases, matchings = sum(part.cases for part in parts), (part.to_matching() for part in parts)
    return AggregateObjectMetrics.from_matchings(
        parts[0].role, None, parts[0].model, cases, matchings
    )
