"""The results of `evaluate` and `score`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from siteadapt.adaptation.evaluation.comparisons import (
    Comparison,
    MetricStatistics,
    VolumeAgreement,
    compare_models,
    compute_statistics,
    compute_volume_agreement,
)
from siteadapt.adaptation.evaluation.model_identity import ModelIdentity
from siteadapt.adaptation.evaluation.notes import generate_row_notes
from siteadapt.adaptation.evaluation.objects import AggregateObjectMetrics, summarise_objects
from siteadapt.adaptation.evaluation.rows import COLUMNS, EvaluationRow
from siteadapt.adaptation.evaluation.score_table import ScoreTable
from siteadapt.adaptation.evaluation.summary import (
    AggregateMetrics,
    aggregate_metrics,
    select_headline_metrics,
)
from siteadapt.adaptation.quality.site_estimate import SiteEstimate
from siteadapt.planner.metrics.surface import SURFACE_DICE_TOLERANCE
from siteadapt.planner.runtime.errors import Problem
from siteadapt.planner.runtime.version import VERSION

if TYPE_CHECKING:
    import pandas as pd

    from siteadapt.adaptation.review.page import ReviewItem


@dataclass(frozen=True)
class QualityEstimates:
    """The estimates for unlabelled cases. `rows` are those of estimates.csv."""

    rows: list[dict[str, object]] = field(default_factory=list)
    sites: tuple[SiteEstimate, ...] = ()
    notes: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    examples: tuple["ReviewItem", ...] = ()


@dataclass(frozen=True)
class EvaluationSummary:
    """The content of summary.json.

    `headline` holds each model's metrics over all unseen cases or, without any, over the adapted
    ones. It is empty if a model was trained on every case. Only instances have `objects`.
    `estimates` are of the `unlabelled` cases, and all else is measured. `model_identities` is by
    name, and empty for `score`.
    """

    models: tuple[str, ...]
    labels: tuple[str, ...]
    surface_tolerance: float
    headline: tuple[AggregateMetrics, ...]
    figures: tuple[AggregateMetrics, ...]
    unlabelled: tuple[str, ...]
    notes: tuple[str, ...]
    problems: tuple[str, ...]
    objects: tuple[AggregateObjectMetrics, ...] = ()
    estimates: tuple[SiteEstimate, ...] = ()
    siteadapt_version: str = VERSION
    nsd_tolerance: float | None = None
    distance_unit: str = "mm"
    statistics: tuple[MetricStatistics, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    volume_agreement: tuple[VolumeAgreement, ...] = ()
    methods: str = ""
    model_identities: dict[str, ModelIdentity] = field(default_factory=dict)

    @property
    def primary_metric(self) -> str:
        return "ap50" if self.objects else "dice"

    def select(
        self, *, role: str = "unseen", site: str | None = None, label: str | None = None
    ) -> dict[str, AggregateMetrics]:
        """Return each model's metrics for one group of cases; empty if there is no such group."""
        key = (role, site, label)
        return {
            item.model: item for item in self.figures if (item.role, item.site, item.label) == key
        }

    def list_site_metrics(self, role: str) -> list[AggregateMetrics]:
        """Return each site's metrics over all labels, then the total of several sites."""
        return _sort_sites_before_total(
            [item for item in self.figures if item.role == role and item.label is None]
        )

    def list_site_object_metrics(self, role: str) -> list[AggregateObjectMetrics]:
        return _sort_sites_before_total([item for item in self.objects if item.role == role])


def summarise_rows(
    rows: Sequence[EvaluationRow], models: Sequence[str], labels: Sequence[str]
) -> EvaluationSummary:
    """Return all that follows from `rows` alone. The first model in them is the baseline.

    Each model needs the same cases and structures, and equal subject ids denote one person.
    """
    table = ScoreTable.from_rows(rows)
    metrics, tolerances = aggregate_metrics(table), table.list_values("nsd_tolerance")
    return EvaluationSummary(
        models=tuple(models),
        labels=tuple(labels),
        surface_tolerance=SURFACE_DICE_TOLERANCE,
        headline=select_headline_metrics(metrics),
        figures=metrics,
        unlabelled=(),
        notes=tuple(generate_row_notes(table)),
        problems=(),
        objects=tuple(summarise_objects(table)),
        nsd_tolerance=tolerances.pop() if len(tolerances) == 1 else None,
        distance_unit=" or ".join(sorted(table.list_values("unit"))),
        statistics=compute_statistics(table),
        comparisons=compare_models(table),
        volume_agreement=compute_volume_agreement(table),
    )


def _sort_sites_before_total[Metrics: (AggregateMetrics, AggregateObjectMetrics)](
    metrics: list[Metrics],
) -> list[Metrics]:
    sites = [item for item in metrics if item.site is not None]
    total = [item for item in metrics if item.site is None]
    return sites + total if len(sites) > len(total) else sites


@dataclass(frozen=True)
class Evaluation:
    """The rows of cases.csv, the content of summary.json, and the path of report.html."""

    rows: tuple[EvaluationRow, ...]
    summary: EvaluationSummary
    report: Path

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0].to_dict()) if self.rows else COLUMNS

    def to_dataframe(self) -> "pd.DataFrame":
        """Return cases.csv as a table, with one row per model, case and structure."""
        import pandas as pd

        return pd.DataFrame([row.to_dict() for row in self.rows], columns=self.columns)
