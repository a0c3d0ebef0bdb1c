"""Scoring and rendering one case."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from siteadapt.adaptation.evaluation.rows import VoxelSize
from siteadapt.adaptation.reports.overlays import CaseImages, get_channel_names, render_errors
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import BINARY_FOREGROUNDS, IGNORE_INDEX, Labels
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.metrics.matching import Matching, match_objects
from siteadapt.planner.metrics.structures import StructureScores, score_structures
from siteadapt.planner.metrics.surface import SURFACE_DICE_TOLERANCE
from siteadapt.planner.runtime.errors import Problem


@dataclass(frozen=True)
class ModelResult:
    """One model's scores. If there are `problems`, they are those of an empty prediction."""

    scores: tuple[StructureScores, ...]
    unknown_values: tuple[int, ...]
    problems: tuple[Problem, ...]
    objects: Matching | None = None


@dataclass(frozen=True)
class CaseResult:
    """All models' scores on one case. `content_hash` is None if the case has no image."""

    content_hash: str | None
    voxel_size: VoxelSize
    unknown_values: tuple[int, ...]
    models: tuple[ModelResult, ...]

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(problem for model in self.models for problem in model.problems)


class CaseScorer:
    """Scores semantic masks against one reference. Add one prediction or failure per model."""

    matches_objects: ClassVar[bool] = False

    def __init__(
        self,
        case: Case,
        labels: Labels,
        label: Scan,
        image: Scan | None = None,
        content_hash: str | None = None,
        *,
        nsd_tolerance: float = SURFACE_DICE_TOLERANCE,
    ) -> None:
        self.case, self.label = case, label
        self._labels, self._image, self._content_hash = labels, image, content_hash
        self._reference, self._unknown_values = self.encode_mask(label, labels, is_reference=True)
        self._spacing, self._voxel_size = _measure_voxel(label)
        self._nsd_tolerance = nsd_tolerance
        self._results: list[ModelResult] = []
        self._predictions: list[Scan] = []

    @staticmethod
    def encode_mask(
        mask: Scan, labels: Labels, *, is_reference: bool
    ) -> tuple[Scan, tuple[int, ...]]:
        """Return class indices, and the values that `labels` lacks, which become background."""
        values = {value for plane in mask.array[0] for value in np.unique(plane).tolist()}
        foreground = values - {0, labels.ignore}
        indices = {value: index for index, value in enumerate(labels.values)}
        if labels.is_binary_mask and len(foreground) == 1 and foreground <= BINARY_FOREGROUNDS:
            indices[min(foreground)] = 1
        if labels.ignore is not None and is_reference:
            indices[labels.ignore] = IGNORE_INDEX
        table = np.zeros(max(*values, *indices) + 1, np.uint8)
        table[list(indices)] = list(indices.values())
        return mask.replace_array(table[mask.array]), tuple(sorted(foreground - indices.keys()))

    def add_prediction(self, mask: Scan) -> None:
        """Score `mask`, which has the values of `labels` and the grid of `label`."""
        classes, unknown_values = self.encode_mask(mask, self._labels, is_reference=False)
        scores = score_structures(
            classes.array[0],
            self._reference.array[0],
            replace(self._labels, instances=False),
            self._spacing,
            self._nsd_tolerance,
        )
        objects = match_objects(mask.array, self.label.array) if self.matches_objects else None
        self._results.append(ModelResult(scores, unknown_values, (), objects))
        self._predictions.append(mask if self.matches_objects else classes)

    def add_failure(self, problems: tuple[Problem, ...]) -> None:
        """Score a missing or unreadable prediction as an empty one."""
        self.add_prediction(self.label.replace_array(np.zeros(self.label.array.shape, np.uint8)))
        self._results[-1] = replace(self._results[-1], problems=problems)

    def get_result(self) -> CaseResult:
        unknown_values = tuple(self.case.find_stored_values(self._unknown_values))
        return CaseResult(
            self._content_hash, self._voxel_size, unknown_values, tuple(self._results)
        )

    def render_images(self) -> CaseImages:
        reference = self.label if self.matches_objects else self._reference
        channel_names = get_channel_names(self.case)
        return render_errors(self._image, reference, self._predictions, self._labels, channel_names)


class InstanceCaseScorer(CaseScorer):
    """Scores all objects as one foreground, and also matches them one to one."""

    matches_objects = True

    @staticmethod
    def encode_mask(
        mask: Scan, labels: Labels, *, is_reference: bool
    ) -> tuple[Scan, tuple[int, ...]]:
        return mask.replace_array((mask.array > 0).view(np.uint8)), ()


def get_scorer_type(labels: Labels) -> type[CaseScorer]:
    """Return the scorer of a task. The task classes need PyTorch, which `score` does not import."""
    return InstanceCaseScorer if labels.instances else CaseScorer


def has_instance_ids(results: Mapping[Case, CaseResult]) -> bool:
    """Return whether a reference has several ids. In a binary one, all objects count as one."""
    matchings = (model.objects for result in results.values() for model in result.models)
    return any(matching and matching.expected > 1 for matching in matchings)


def _measure_voxel(scan: Scan) -> tuple[tuple[float, ...], VoxelSize]:
    """Return the spacing in the unit of distances, and the volume or area of one voxel."""
    if not scan.has_position:
        pixel_size = min(scan.spacing[1:])
        return tuple(step / pixel_size for step in scan.spacing), VoxelSize("px", 1.0, "px")
    if 1 in scan.shape:
        area = float(np.delete(scan.spacing, scan.shape.index(1)).prod())
        return scan.spacing, VoxelSize("mm", area, "mm²")
    return scan.spacing, VoxelSize("mm", abs(float(np.linalg.det(scan.affine))) / 1000, "mL")
