"""Each model's mean scores, and paired changes between models.

In a mean, a false positive scores 0 and a structure that both masks lack is left out, as in
nnU-Net. The cases in a mean thus depend on the model, so changes use `pair_scores` instead.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from siteadapt.adaptation.evaluation.roles import ROLES
from siteadapt.adaptation.evaluation.rows import EvaluationRow, StructureOutcome
from siteadapt.adaptation.evaluation.score_table import CaseKey, ScoreTable, pair_scores
from siteadapt.adaptation.evaluation.statistics import compute_mean_and_sd
from siteadapt.planner.io.scan import Array

TRUE_NEGATIVE_SCORE = 1.0  # in paired comparisons only
AGGREGATED_METRICS = ("dice", "iou", "precision", "recall", "hd95", "surface_dice")


@dataclass(frozen=True)
class AggregateMetrics:
    """One model's means over a group of cases. A `site` or `label` of None means all.

    `role` is the most exposed role that any of the compared models has on these cases, and
    `own_roles` counts this model's. The means cover the `cases` whose reference or prediction
    is not empty. `dice_change` and `cases_worse` compare with the first model on `paired_cases`
    cases, which are the same for all models. `absent` counts the structures that a reference
    lacks, and `false_alarms` those of them that were predicted nevertheless.
    """

    role: str
    site: str | None
    label: str | None
    model: str
    cases: int
    dice: float | None
    iou: float | None
    precision: float | None
    recall: float | None
    hd95: float | None
    surface_dice: float | None
    unit: str | None
    dice_sd: float | None
    dice_change: float | None
    cases_worse: int | None
    missed: int
    absent: int
    false_alarms: int
    own_roles: dict[str, int]
    paired_cases: int = 0


def aggregate_metrics(table: ScoreTable) -> tuple[AggregateMetrics, ...]:
    """Return metrics by role, site, label and model, each total before its parts."""
    return tuple(
        metrics
        for role, role_table in table.split_by_role().items()
        for site, site_table in ({None: role_table} | role_table.split_by("site")).items()
        for label, group in ({None: site_table} | site_table.split_by("label")).items()
        for metrics in _compare_models(group, role, site, label)
    )


def select_headline_metrics(metrics: Sequence[AggregateMetrics]) -> tuple[AggregateMetrics, ...]:
    """Return each model's total over the least exposed role, unless that is "trained"."""
    totals = [item for item in metrics if item.site is None and item.label is None]
    return tuple(item for item in totals if item.role == totals[0].role != "trained")


def group_by_role(rows: Sequence[EvaluationRow]) -> dict[str, list[EvaluationRow]]:
    """Return the rows of `ScoreTable.split_by_role`."""
    tables = ScoreTable.from_rows(rows).split_by_role()
    return {role: table.list_rows() for role, table in tables.items()}


def compute_case_means(rows: Iterable[EvaluationRow], metric: str = "dice") -> dict[CaseKey, float]:
    """Return `ScoreTable.compute_case_means` for the `rows` of one model, by scored case."""
    table = ScoreTable.from_rows(rows)
    return next(map(table.name_cases, table.compute_case_means(metric).values()), {})


def group_by[Item, Key: Hashable](
    rows: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _compare_models(
    table: ScoreTable, role: str, site: str | None, label: str | None
) -> Iterator[AggregateMetrics]:
    unit, *other_units = table.list_values("unit")
    case_means = {metric: table.compute_case_means(metric) for metric in AGGREGATED_METRICS}
    _, paired_dice = pair_scores(case_means["dice"], TRUE_NEGATIVE_SCORE)
    baseline = next(iter(paired_dice))
    for model, own in table.split_by("model").items():
        dice = case_means["dice"][model]
        means = {metric: _summarise(values[model])[0] for metric, values in case_means.items()}
        if other_units:
            means["hd95"] = None  # millimetres and pixels cannot be averaged
        changes = paired_dice[model] - paired_dice[baseline]
        change = None if model == baseline else _summarise(changes)[0]
        has_reference = own.get_numbers("reference_voxels") > 0
        false_alarms = own.split_by("outcome").get(StructureOutcome.FALSE_ALARM)
        own_roles = own.split_by("role")
        yield AggregateMetrics(
            role=role,
            site=site,
            label=label,
            model=model,
            cases=int(np.sum(~np.isnan(dice))),
            **means,
            unit=None if other_units else unit,
            dice_sd=_summarise(dice)[1],
            dice_change=change,
            cases_worse=None if change is None else int(np.sum(changes < 0)),
            missed=int(np.sum(has_reference & (own.get_numbers("predicted_voxels") == 0))),
            absent=int(np.sum(~has_reference)),
            false_alarms=false_alarms.row_count if false_alarms else 0,
            own_roles={name: own_roles[name].case_count for name in ROLES if name in own_roles},
            paired_cases=len(changes),
        )


def _summarise(values: Array) -> tuple[float | None, float | None]:
    """Return the mean and the standard deviation of the `values` that are not NaN."""
    values = values[~np.isnan(values)]
    return compute_mean_and_sd(values) if len(values) else (None, None)
