"""The result of `embed`, and the choice between points for cases and for patches."""

import math
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from siteadapt.adaptation.embedding.separation import SiteAccuracy
from siteadapt.planner.io.scan import Array

if TYPE_CHECKING:
    import pandas as pd

_MIN_CASES_FOR_CASE_POINTS = 40  # enough to show the sites with one point per case
_TARGET_POINT_COUNT = 80
_MIN_PATCHES = 3

# Nested lists in JSON, and a float32 array in memory.
_FeatureArray = Annotated[
    Array,
    PlainValidator(lambda values: np.asarray(values, np.float32)),
    PlainSerializer(lambda array: array.tolist()),
]


@dataclass(frozen=True)
class EncodedCase:
    """One model's (patch, feature) values for a case, with the measured and the estimated Dice."""

    features: _FeatureArray
    dice: float | None = None
    estimated_dice: float | None = None
    trained: bool = False


@dataclass(frozen=True)
class EmbeddingPoint:
    """A row of embedding.csv. `patch` is None if the point represents the whole case.

    `dice` is measured. Both scores refer to the whole case. With `trained`, the model was
    trained on the scan's label.
    """

    model: str
    site: str
    case: str
    patch: int | None
    x: float
    y: float
    dice: float | None = None
    estimated_dice: float | None = None
    trained: bool = False


POINT_COLUMNS = [item.name for item in fields(EmbeddingPoint)]


@dataclass(frozen=True)
class Embedding:
    """The points of all models. `method` is "PCA" if they were too few for the requested one.

    `site_accuracy` and `site_distance` are by model, and None where the sites are too small.
    """

    points: tuple[EmbeddingPoint, ...]
    method: str
    site_accuracy: dict[str, SiteAccuracy | None]
    plot_path: Path
    page_path: Path
    site_distance: dict[str, float | None] = field(default_factory=dict)

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(point.model for point in self.points))

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(point.site for point in self.points))

    def to_dataframe(self) -> "pd.DataFrame":
        """Return embedding.csv as a table, with one row per model and point."""
        import pandas as pd

        return pd.DataFrame(map(astuple, self.points), columns=POINT_COLUMNS)


def select_case_vectors(
    patches: Array, case_count: int, points: str = "auto"
) -> dict[int | None, Array]:
    """Return evenly spaced patches by index if `case_count` is small, or else their mean."""
    if (
        points == "case"
        or (points == "auto" and case_count >= _MIN_CASES_FOR_CASE_POINTS)
        or len(patches) == 1
    ):
        return {None: patches.mean(axis=0)}
    count = min(len(patches), max(_MIN_PATCHES, math.ceil(_TARGET_POINT_COUNT / case_count)))
    centres = (np.arange(count) + 0.5) * len(patches) / count
    return {int(index): patches[int(index)] for index in centres}
