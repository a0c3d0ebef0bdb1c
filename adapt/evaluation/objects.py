"""Instance metrics, pooled over the objects of all cases as is usual in the literature."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from siteadapt.adaptation.evaluation.score_table import ScoreTable
from siteadapt.planner.metrics.matching import IOU_THRESHOLD_PERCENTS, Matching
from siteadapt.planner.runtime.csv_files import write_csv


@dataclass(frozen=True)
class AggregateObjectMetrics:
    """Metrics at the IoU thresholds 0.5, 0.55 … 0.95. A `site` of None means all sites."""

    role: str
    site: str | None
    model: str
    cases: int
    reference_objects: int
    predicted_objects: int
    mean_ap: float
    panoptic_quality: float
    matched: tuple[int, ...]
    precision: tuple[float, ...]
    recall: tuple[float, ...]
    f1: tuple[float, ...]
    ap: tuple[float, ...]

    @classmethod
    def from_matchings(
        cls, role: str, site: str | None, model: str, cases: int, parts: Iterable[Matching]
    ) -> Self:
        pooled = Matching.from_parts(sorted(parts, key=lambda part: part.iou_sum))
        return cls(
            role=role,
            site=site,
            model=model,
            cases=cases,
            reference_objects=pooled.expected,
            predicted_objects=pooled.predicted,
            mean_ap=pooled.mean_ap,
            panoptic_quality=pooled.panoptic_quality,
            matched=pooled.matched,
            precision=pooled.precision,
            recall=pooled.recall,
            f1=pooled.f1,
            ap=pooled.ap,
        )

    def to_matching(self) -> Matching:
        counts = self.reference_objects, self.predicted_objects
        return Matching(*counts, self.matched, self.panoptic_quality * sum(counts) / 2)


def summarise_objects(table: ScoreTable) -> Iterator[AggregateObjectMetrics]:
    with_objects = ScoreTable.from_rows(row for row in table.list_rows() if row.objects)
    for role, role_table in with_objects.split_by_role().items():
        for site, site_table in ({None: role_table} | role_table.split_by("site")).items():
            for model, own in site_table.split_by("model").items():
                parts = (row.objects for row in own.list_rows() if row.objects)
                yield AggregateObjectMetrics.from_matchings(role, site, model, own.row_count, parts)


def write_matching_table(path: Path, metrics: Sequence[AggregateObjectMetrics]) -> None:
    """Write matching.csv, with one row per group and IoU threshold."""
    rows = []
    for item in metrics:
        by_threshold = item.matched, item.precision, item.recall, item.f1, item.ap
        for percent, matched, *ratios in zip(IOU_THRESHOLD_PERCENTS, *by_threshold, strict=True):
            counts = matched, item.predicted_objects - matched, item.reference_objects - matched
            rows.append([item.model, item.site, item.role, percent / 100, *counts, *ratios])
    columns = ["model", "site", "role", "iou", "tp", "fp", "fn", "precision", "recall", "f1", "ap"]
    write_csv(path, columns, rows)
