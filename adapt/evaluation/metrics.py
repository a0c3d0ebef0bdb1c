"""The metrics that are summarised and compared, with their ranges and directions."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A score from 0 to 1, or with a `unit_column` an error from 0 upwards.

    `name` and `unit_column` are columns of cases.csv. A metric that `requires_reference` is
    undefined for a structure that the reference lacks.
    """

    name: str
    title: str
    unit_column: str | None = None
    requires_reference: bool = False

    @property
    def is_score(self) -> bool:
        return self.unit_column is None

    @property
    def best_value(self) -> float:
        return 1.0 if self.is_score else 0.0

    @property
    def value_range(self) -> tuple[float, float]:
        return 0.0, 1.0 if self.is_score else math.inf

    @property
    def change_range(self) -> tuple[float, float]:
        return -self.value_range[1], self.value_range[1]

    def is_worse(self, change: float, margin: float = 0.0) -> bool:
        return change < -margin if self.is_score else change > margin

    def format_title(self, unit: str | None) -> str:
        """Return the title as a heading."""
        return self.title[0].upper() + self.title[1:] + (f" ({unit})" if unit else "")


METRICS = {
    metric.name: metric
    for metric in (
        Metric("ap50", "AP at IoU 0.5"),
        Metric("mean_ap", "mean AP"),
        Metric("panoptic_quality", "panoptic quality"),
        Metric("dice", "Dice"),
        Metric("iou", "IoU"),
        Metric("precision", "precision"),
        Metric("recall", "recall", requires_reference=True),
        Metric("hd95", "HD95", "unit"),
        Metric("assd", "ASSD", "unit"),
        Metric("surface_dice", "surface Dice"),
        Metric("nsd", "NSD"),
        Metric("absolute_volume_error", "absolute volume error", "volume_unit"),
        Metric("lesion_recall", "lesion recall", requires_reference=True),
        Metric("lesion_precision", "lesion precision"),
        Metric("lesion_f1", "lesion F1"),
    )
}
