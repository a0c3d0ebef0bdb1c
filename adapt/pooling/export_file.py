"""The file of `export-results`. Its types are the allowlist: a value without a field stays behind.

The only text that is not a keyword, a checksum or a pseudonym is a site's or a structure's name.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from siteadapt.adaptation.embedding.projection import PROJECTED_FEATURE_COUNT
from siteadapt.adaptation.evaluation.comparisons import (
    Comparison,
    MetricStatistics,
    VolumeAgreement,
)
from siteadapt.adaptation.evaluation.objects import AggregateObjectMetrics
from siteadapt.adaptation.evaluation.rows import StructureOutcome
from siteadapt.adaptation.evaluation.summary import AggregateMetrics
from siteadapt.adaptation.quality.assessment import Estimate
from siteadapt.planner.metrics.matching import Matching
from siteadapt.planner.runtime.documents import parse_document
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.migration import migrate_document
from siteadapt.planner.runtime.version import VERSION

PSEUDONYM_PATTERN = r"^[cs]-[0-9a-f]{16}$"

Pseudonym = Annotated[str, Field(pattern=PSEUDONYM_PATTERN)]
Checksum = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
ModelId = Annotated[str, Field(pattern=r"^(model-[0-9a-f]{8}|masks-[0-9a-f]{4})$")]
Count = Annotated[int, Field(ge=0)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Score = Annotated[float, Field(ge=0, le=1 + 1e-6)]  # a ratio of areas may have a rounding error
Method = Literal["mean-teacher", "perone", "dann", "histogram", "ema-only", "other"]

_FORMAT_NAME = "siteadapt results"
_REMEDY = "Ask the site to run export-results again, and to send the file unchanged"


class Caveat(StrEnum):
    """A note of `evaluate` or `score` that the pooled report repeats, without its case names."""

    UNCHECKED_OVERLAP = "unchecked_overlap"
    IDENTICAL_SCANS = "identical_scans"
    PREDICTED_REFERENCES = "predicted_references"
    UNKNOWN_VALUES = "unknown_values"
    FAILED_CASES = "failed_cases"


class ScoreRow(NamedTuple):
    """The exported columns of cases.csv."""

    case: Pseudonym
    subject: Pseudonym
    model: ModelId
    label: str
    role: Literal["unseen", "adapted", "trained"]
    outcome: StructureOutcome
    dice: Score | None
    iou: Score | None
    precision: Score | None
    recall: Score | None
    hd95: Amount | None
    assd: Amount | None
    unit: Literal["mm", "px"]
    surface_dice: Score | None
    nsd: Score | None
    reference_voxels: Count
    predicted_voxels: Count
    reference_volume: Amount
    predicted_volume: Amount
    volume_error: Number | None
    absolute_volume_error: Amount | None
    relative_volume_error: Number | None
    volume_unit: Literal["mL", "mm²", "px"]
    reference_lesions: Count | None
    predicted_lesions: Count | None
    detected_lesions: Count | None
    lesion_recall: Score | None
    lesion_precision: Score | None
    lesion_f1: Score | None
    objects: Matching | None


class EstimateRow(NamedTuple):
    """The exported columns of estimates.csv."""

    case: Pseudonym
    subject: Pseudonym
    model: ModelId
    estimated_dice: Score | None
    low: Score | None
    high: Score | None
    review: bool
    novelty: Amount | None
    estimated_ap50: Score | None


class FeatureRow(NamedTuple):
    """One model's projected features of a case."""

    case: Pseudonym
    subject: Pseudonym
    model: ModelId
    trained: bool
    dice: Score | None
    estimated_dice: Score | None
    features: Annotated[
        tuple[Number, ...],
        Field(min_length=PROJECTED_FEATURE_COUNT, max_length=PROJECTED_FEATURE_COUNT),
    ]


@dataclass(frozen=True)
class ExportedStep:
    method: Method
    has_new_labels: bool


@dataclass(frozen=True)
class ExportedModel:
    """A `ModelIdentity`. The masks of `score` have no checksum."""

    id: ModelId
    checksum: Checksum | None = None
    adapted_from: Checksum | None = None
    steps: tuple[ExportedStep, ...] = ()


@dataclass(frozen=True)
class ExportedEstimate:
    """A model's `SiteEstimate`. `audited` labelled cases turned `uncorrected` into its Dice."""

    model: ModelId
    cases: Count
    to_review: Count
    estimates: dict[Literal["dice", "ap50"], Estimate]
    audited: Count = 0
    uncorrected: Estimate | None = None


@dataclass(frozen=True)
class ExportedAdaptation:
    """A site's entry in the report of `adapt`. The estimates are of `scans` scans."""

    model: ExportedModel
    delivered: Literal["adapted", "original"]
    verdict: Literal["helped", "unchanged", "uncertain"]
    scans: Count
    subjects: Count
    estimated_before: Score | None
    interval_before: tuple[Score, Score] | None
    estimated_after: Score | None
    interval_after: tuple[Score, Score] | None


@dataclass(frozen=True)
class Aggregates:
    """The tables of an `EvaluationSummary`, for one site."""

    figures: tuple[AggregateMetrics, ...] = ()
    statistics: tuple[MetricStatistics, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    volume_agreement: tuple[VolumeAgreement, ...] = ()
    objects: tuple[AggregateObjectMetrics, ...] = ()


@dataclass(frozen=True)
class ExportedSite:
    """One site's results. `models` are those of its scores and estimates, the baseline first."""

    name: str
    models: tuple[ExportedModel, ...] = ()
    structures: tuple[str, ...] = ()
    nsd_tolerance: Amount | None = None
    caveats: tuple[Caveat, ...] = ()
    withheld_groups: Count = 0
    adaptations: tuple[ExportedAdaptation, ...] = ()
    estimates: tuple[ExportedEstimate, ...] = ()
    aggregates: Aggregates | None = None
    embedded_models: tuple[ExportedModel, ...] = ()
    case_scores: tuple[ScoreRow, ...] = ()
    case_estimates: tuple[EstimateRow, ...] = ()
    case_features: tuple[FeatureRow, ...] = ()

    @property
    def case_rows(self) -> tuple[ScoreRow | EstimateRow | FeatureRow, ...]:
        return (*self.case_scores, *self.case_estimates, *self.case_features)


_COLUMNS = {
    "case_scores": ScoreRow._fields,
    "case_estimates": EstimateRow._fields,
    "case_features": FeatureRow._fields,
}


@dataclass(frozen=True)
class ExportFile:
    """The whole file but its `checksum`. `columns` names the cells of the rows per case."""

    format: str = _FORMAT_NAME
    format_version: int = 1
    siteadapt_version: str = VERSION
    aggregate_only: bool = False
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    sites: tuple[ExportedSite, ...] = ()


def format_export_file(sites: tuple[ExportedSite, ...], aggregate_only: bool) -> str:
    """Return the file's text: JSON with a line for each row, and a checksum of the content."""
    columns = {} if aggregate_only else _COLUMNS
    content = ExportFile(aggregate_only=aggregate_only, columns=columns, sites=sites)
    document = TypeAdapter(ExportFile).dump_python(content, mode="json")
    checksum = _compute_checksum(_parse_json(json.dumps(document)))
    return "".join(_format_json(document | {"checksum": checksum})) + "\n"


def read_export_file(path: Path) -> ExportFile:
    """Read and verify a file, whatever its encoding, indentation and order of keys."""
    if path.is_dir():
        raise InputError(path, "is a directory", "Give the files that export-results wrote")
    try:
        document = _parse_json(path.read_bytes())
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})", "Check the path") from error
    except (ValueError, RecursionError) as error:
        cause = f"is damaged, or is not a file of export-results ({error})"
        raise InputError(path, cause, _REMEDY) from error
    if not isinstance(document, dict) or document.get("format") != _FORMAT_NAME:
        raise InputError(path, "is not a file of export-results", "Leave it out")
    version = document.get("format_version")
    if isinstance(version, float) and version.is_integer():
        migrate_document({"format_version": int(version)}, (), path, _REMEDY)
    if document.pop("checksum", None) != _compute_checksum(document):
        raise InputError(path, "is damaged or was edited, as its checksum does not match", _REMEDY)
    return parse_document(ExportFile, document, path, _REMEDY)


def _parse_json(text: str | bytes) -> Any:
    return json.loads(text, parse_int=float)  # JSON tools rewrite 1.0 as 1


def _compute_checksum(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _format_json(value: Any, indent: str = "", is_row: bool = False) -> Iterator[str]:
    """Yield indented JSON in which a row, or a list of plain values, takes a single line."""
    children = value.values() if isinstance(value, dict) else value
    if is_row or not (
        isinstance(value, dict | list) and any(isinstance(item, dict | list) for item in children)
    ):
        yield json.dumps(value, ensure_ascii=False)
        return
    is_list = isinstance(value, list)
    yield "[" if is_list else "{"
    for index, (key, item) in enumerate(
        value.items() if isinstance(value, dict) else enumerate(value)
    ):
        yield f"{',' * bool(index)}\n{indent}  " + ("" if is_list else f'"{key}": ')
        yield from _format_json(item, f"{indent}  ", is_list and isinstance(item, list))
    yield f"\n{indent}{']' if is_list else '}'}"
