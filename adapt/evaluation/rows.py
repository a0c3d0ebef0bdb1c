"""A row of cases.csv: one model's scores on one structure of one case."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from operator import attrgetter

from siteadapt.planner.data.case import Case
from siteadapt.planner.metrics.lesions import LesionCounts
from siteadapt.planner.metrics.matching import IOU_THRESHOLD_PERCENTS, Matching
from siteadapt.planner.metrics.overlap import Overlap
from siteadapt.planner.metrics.structures import StructureScores
from siteadapt.planner.metrics.surface import SURFACE_DICE_TOLERANCE


class StructureOutcome(StrEnum):
    COMPARED = "compared"
    MISSED = "missed"  # only in the reference
    FALSE_ALARM = "false_alarm"  # only in the prediction
    ABSENT = "absent"  # in neither
    NO_PREDICTION = "no_prediction"  # missing or unusable, and scored as an empty one


@dataclass(frozen=True)
class VoxelSize:
    """`unit` is that of distances, "mm" or "px". `volume_unit` is "mL", "mm²" or "px"."""

    unit: str
    volume: float
    volume_unit: str


@dataclass(frozen=True, slots=True)
class EvaluationRow:
    """The scores are None where both masks are empty. `unit` is that of distances: "mm" or "px".

    Instances have `objects` instead of lesions; their other scores are of the whole foreground.
    """

    model: str
    site: str
    case: str
    label: str
    role: str
    dice: float | None
    iou: float | None
    precision: float | None
    recall: float | None
    hd95: float | None
    surface_dice: float | None
    unit: str
    outcome: StructureOutcome
    reference_voxels: int
    predicted_voxels: int
    subject: str
    assd: float | None
    nsd: float | None
    nsd_tolerance: float
    reference_volume: float
    predicted_volume: float
    volume_error: float | None
    absolute_volume_error: float | None
    relative_volume_error: float | None
    volume_unit: str
    reference_lesions: int | None = None
    predicted_lesions: int | None = None
    detected_lesions: int | None = None
    lesion_recall: float | None = None
    lesion_precision: float | None = None
    lesion_f1: float | None = None
    objects: Matching | None = None

    @property
    def ranking_score(self) -> float | None:
        """The score that ranks cases: Dice, or for instances AP at an IoU of 0.5."""
        return self.dice if self.objects is None else self.get_value("ap50")

    def get_value(self, name: str) -> float | None:
        """Return a numeric column of cases.csv, or None where it is blank or missing."""
        return get_value_reader(name)(self)

    def to_dict(self) -> dict[str, object]:
        cells, objects = dict(zip(COLUMNS, _read_columns(self), strict=True)), self.objects
        if objects is None:
            return cells
        cells |= {name: self.get_value(name) for name in _OBJECT_SCORES}
        counts = objects.expected, objects.predicted, *objects.matched, objects.iou_sum
        return cells | dict(zip(MATCHING_COLUMNS, counts, strict=True))


COLUMNS = [field.name for field in fields(EvaluationRow) if field.name != "objects"]
MATCHING_COLUMNS = [
    *("reference_objects", "predicted_objects"),
    *(f"matched{percent}" for percent in IOU_THRESHOLD_PERCENTS),
    "matched_iou_sum",
]
_read_columns = attrgetter(*COLUMNS)
_OBJECT_SCORES: dict[str, Callable[[Matching], float]] = {
    "ap50": lambda objects: objects.ap[0],
    "ap75": lambda objects: objects.ap[IOU_THRESHOLD_PERCENTS.index(75)],
    "mean_ap": lambda objects: objects.mean_ap,
    "precision50": lambda objects: objects.precision[0],
    "recall50": lambda objects: objects.recall[0],
    "f1_50": lambda objects: objects.f1[0],
    "panoptic_quality": lambda objects: objects.panoptic_quality,
}


def get_value_reader(name: str) -> Callable[[EvaluationRow], float | None]:
    """Return a function that reads the numeric column `name` of a row."""
    if (compute_score := _OBJECT_SCORES.get(name)) is None:
        return attrgetter(name)
    return lambda row: compute_score(row.objects) if row.objects and row.dice is not None else None


def make_row(
    model: str,
    case: Case,
    role: str,
    scores: StructureScores,
    *,
    voxel_size: VoxelSize,
    has_prediction: bool,
    nsd_tolerance: float = SURFACE_DICE_TOLERANCE,
    objects: Matching | None = None,
) -> EvaluationRow:
    overlap = scores.overlap
    metrics = {name: getattr(overlap, name) for name in ("dice", "iou", "precision", "recall")}
    excess = overlap.predicted_count - overlap.expected_count
    metrics |= asdict(scores.surface) | {
        "volume_error": excess * voxel_size.volume,
        "absolute_volume_error": abs(excess) * voxel_size.volume,
        "relative_volume_error": excess / overlap.expected_count
        if overlap.expected_count
        else None,
    }
    cells = dict.fromkeys(metrics) if overlap.is_empty else metrics
    if objects is None:
        cells |= _make_lesion_cells(scores.lesions)
    return EvaluationRow(
        model=model,
        site=case.site,
        case=case.name,
        label=scores.name,
        role=role,
        unit=voxel_size.unit,
        outcome=_classify_outcome(overlap) if has_prediction else StructureOutcome.NO_PREDICTION,
        reference_voxels=overlap.expected_count,
        predicted_voxels=overlap.predicted_count,
        subject=case.subject,
        nsd_tolerance=nsd_tolerance,
        reference_volume=overlap.expected_count * voxel_size.volume,
        predicted_volume=overlap.predicted_count * voxel_size.volume,
        volume_unit=voxel_size.volume_unit,
        objects=objects,
        **cells,
    )


def _make_lesion_cells(counts: LesionCounts) -> dict[str, float]:
    cells: dict[str, float] = {
        "reference_lesions": counts.expected,
        "predicted_lesions": counts.predicted,
        "detected_lesions": counts.detected,
    }
    detected = counts.detected
    ratios = Overlap(detected, counts.predicted - detected, counts.expected - detected)
    if not ratios.is_empty:
        cells |= {
            "lesion_recall": ratios.recall,
            "lesion_precision": ratios.precision,
            "lesion_f1": ratios.dice,
        }
    return cells


def _classify_outcome(overlap: Overlap) -> StructureOutcome:
    if overlap.expected_count:
        return StructureOutcome.COMPARED if overlap.predicted_count else StructureOutcome.MISSED
    return StructureOutcome.FALSE_ALARM if overlap.predicted_count else StructureOutcome.ABSENT
