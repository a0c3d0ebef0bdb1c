"""Each metric's distribution, paired changes and volume agreement, as functions of case rows.

A mean gives each case one weight, as in `summary`. Intervals and tests are over subjects.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from siteadapt.adaptation.evaluation.metrics import METRICS, Metric
from siteadapt.adaptation.evaluation.rows import EvaluationRow
from siteadapt.adaptation.evaluation.score_table import CaseKey, ScoreTable, pair_scores
from siteadapt.adaptation.evaluation.statistics import (
    ClusteredSample,
    apply_holm_correction,
    compute_mean_and_sd,
    compute_quartiles,
    compute_wilcoxon_p_value,
)
from siteadapt.planner.io.scan import Array

GroupKey = tuple[str, str | None, str | None]  # role, site and label

AGREEMENT_Z_SCORE = 1.96


@dataclass(frozen=True)
class MetricStatistics:
    """One model's distribution of one metric over cases. A `site` or `label` of None means all.

    `low` and `high` bound the 95% interval of `mean`, and `q1` and `q3` are the quartiles.
    Results that are pooled from aggregates have no quartiles.
    """

    role: str
    site: str | None
    label: str | None
    model: str
    metric: str
    unit: str | None
    cases: int
    subjects: int
    mean: float
    sd: float | None
    low: float | None
    high: float | None
    q1: float | None
    median: float | None
    q3: float | None


@dataclass(frozen=True)
class Comparison:
    """The mean `change` of one metric from the model `baseline` to `model`, on the same cases.

    `low` and `high` bound its 95% interval, and `p` has Holm's correction.
    """

    site: str | None
    model: str
    metric: str
    change: float
    low: float | None
    high: float | None
    p: float | None
    p_uncorrected: float | None
    cases_worse: int
    cases: int
    subjects: int
    unit: str | None
    baseline: str
    role: str
    label: str | None


@dataclass(frozen=True)
class VolumeAgreement:
    """Bland and Altman's `bias`, predicted minus reference, and their limits of agreement.

    `low` and `high` bound the 95% interval of `bias`.
    """

    role: str
    site: str | None
    label: str
    model: str
    unit: str
    cases: int
    bias: float
    low: float | None
    high: float | None
    lower_limit: float | None
    upper_limit: float | None


def compute_statistics(table: ScoreTable) -> tuple[MetricStatistics, ...]:
    """Return the statistics by role, site, label, metric and model."""
    results = []
    for key, group in _generate_groups(table):
        for metric, unit, case_means in _generate_case_means(group):
            for model, values, sample in _generate_samples(group, case_means):
                mean, sd = compute_mean_and_sd(values)
                low, high = sample.compute_interval(metric.value_range)
                q1, median, q3 = compute_quartiles(values.tolist())
                results.append(
                    MetricStatistics(
                        *key,
                        model,
                        metric.name,
                        unit,
                        cases=len(values),
                        subjects=len(sample.sums),
                        mean=mean,
                        sd=sd,
                        low=low,
                        high=high,
                        q1=q1,
                        median=median,
                        q3=q3,
                    )
                )
    return tuple(results)


def compare_models(table: ScoreTable) -> tuple[Comparison, ...]:
    """Compare each model with the first, by role, site, label and metric."""
    return correct_p_values(
        [item for key, group in _generate_groups(table) for item in _compare_group(key, group)]
    )


def correct_p_values(comparisons: Sequence[Comparison]) -> tuple[Comparison, ...]:
    """Apply Holm's correction. A family has one role and metric, and whole cases or structures."""
    corrected = apply_holm_correction(
        [item.p_uncorrected for item in comparisons],
        [(item.role, item.metric, item.label is None) for item in comparisons],
    )
    return tuple(replace(item, p=p) for item, p in zip(comparisons, corrected, strict=True))


def compute_volume_agreement(table: ScoreTable) -> tuple[VolumeAgreement, ...]:
    """Return the agreement by role, site, label, unit and model, without true negatives."""
    results = []
    for (role, site, label), group in _generate_groups(table):
        if label is not None:
            continue
        for (structure, unit), part in group.split_by("label", "volume_unit").items():
            case_means = part.compute_case_means("volume_error")
            for model, errors, sample in _generate_samples(part, case_means):
                bias, sd = compute_mean_and_sd(errors)
                low, high = sample.compute_interval()
                values = len(errors), bias, low, high, *compute_agreement_limits(bias, sd)
                results.append(VolumeAgreement(role, site, structure, model, unit, *values))
    return tuple(results)


def compute_agreement_limits(bias: float, sd: float | None) -> tuple[float | None, float | None]:
    if sd is None:
        return None, None
    return bias - AGREEMENT_Z_SCORE * sd, bias + AGREEMENT_Z_SCORE * sd


def generate_case_values(
    rows: Sequence[EvaluationRow],
) -> Iterator[tuple[Metric, str | None, dict[str, dict[CaseKey, float]]]]:
    """Yield each metric with its unit and each model's value for each scored case."""
    table = ScoreTable.from_rows(rows)
    for metric, unit, case_means in _generate_case_means(table):
        yield metric, unit, {model: table.name_cases(means) for model, means in case_means.items()}


def _generate_case_means(
    table: ScoreTable,
) -> Iterator[tuple[Metric, str | None, dict[str, Array]]]:
    """Yield each metric with its unit and `ScoreTable.compute_case_means`.

    A metric is omitted if it has no value, or if `table` mixes its units or tolerances.
    """
    has_mixed_tolerances = len(table.list_values("nsd_tolerance")) > 1
    for metric in METRICS.values():
        units = table.list_values(metric.unit_column) if metric.unit_column else [None]
        if len(units) > 1 or (metric.name == "nsd" and has_mixed_tolerances):
            continue
        case_means = table.compute_case_means(metric.name)
        if not np.isnan(list(case_means.values())).all():
            yield metric, units[0], case_means


def _generate_samples(
    table: ScoreTable, case_means: dict[str, Array]
) -> Iterator[tuple[str, Array, ClusteredSample]]:
    """Yield each model that has a scored case, with its values by case and by subject."""
    for model, means in case_means.items():
        if (is_scored := ~np.isnan(means)).any():
            values, subjects = means[is_scored], table.subject_indices[is_scored]
            yield model, values, ClusteredSample.from_values(values, subjects)


def _generate_groups(table: ScoreTable) -> Iterator[tuple[GroupKey, ScoreTable]]:
    """Yield each group once: no total of a single site, and no part for a single structure."""
    has_several_labels = len(table.list_values("label")) > 1
    for role, role_table in table.split_by_role().items():
        sites = role_table.split_by("site")
        for site, site_table in (sites | {None: role_table} if len(sites) > 1 else sites).items():
            yield (role, site, None), site_table
            if has_several_labels:
                for label, label_table in site_table.split_by("label").items():
                    yield (role, site, label), label_table


def _compare_group(key: GroupKey, table: ScoreTable) -> Iterator[Comparison]:
    role, site, label = key
    if len(table.list_values("model")) < 2:
        return
    for metric, unit, case_means in _generate_case_means(table):
        is_paired, scores = pair_scores(case_means, metric.best_value)
        (baseline, before), *others = scores.items()
        for model, after in others:
            changes = after - before
            sample = ClusteredSample.from_values(changes, table.subject_indices[is_paired])
            low, high = sample.compute_interval(metric.change_range)
            yield Comparison(
                site=site,
                model=model,
                metric=metric.name,
                change=fmean(changes.tolist()),
                low=low,
                high=high,
                p=None,
                p_uncorrected=compute_wilcoxon_p_value(sample.subject_means),
                cases_worse=sum(map(metric.is_worse, changes.tolist())),
                cases=len(changes),
                subjects=len(sample.sums),
                unit=unit,
                baseline=baseline,
                role=role,
                label=label,
            )
