"""A few features per case that are comparable between hospitals, for `export-results`."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from siteadapt.adaptation.embedding.points import EncodedCase
from siteadapt.planner.data.case import Case
from siteadapt.planner.io.scan import Array
from siteadapt.planner.runtime.text import escape_unprintable

PROJECTION_FILE = "projection.json"
PROJECTED_FEATURE_COUNT = 16

_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class ProjectedCase:
    """One model's projected features of a case. With `trained`, it was trained on the scan."""

    model_checksum: str
    site: str
    case: str
    subject: str
    trained: bool
    dice: float | None
    estimated_dice: float | None
    features: tuple[float, ...]


@dataclass(frozen=True)
class Projection:
    """The content of projection.json."""

    cases: tuple[ProjectedCase, ...]


def project_cases(
    encoded: Mapping[str, Mapping[Case, EncodedCase]], checksums: Mapping[str, str]
) -> Projection:
    """Project the mean features of each case. Both arguments are by model name."""
    return Projection(
        tuple(
            ProjectedCase(
                checksum,
                escape_unprintable(case.site),
                escape_unprintable(case.name),
                escape_unprintable(case.subject),
                result.trained,
                result.dice,
                result.estimated_dice,
                project_features(result.features.mean(axis=0)),
            )
            for checksum, model in {value: name for name, value in checksums.items()}.items()
            for case, result in encoded[model].items()
        )
    )


def project_features(features: Array) -> tuple[float, ...]:
    """Return a fixed random projection of one case's features, which roughly keeps distances.

    It is fitted to no data, so one model's projections are comparable wherever they were computed.
    """
    # NumPy does not promise that a seed gives the same numbers in another version.
    noise = hashlib.shake_256(b"siteadapt projection").digest(
        len(features) * PROJECTED_FEATURE_COUNT
    )
    signs = np.where(np.frombuffer(noise, np.uint8) < 128, -1, 1).reshape(len(features), -1)
    projected = features @ signs / np.sqrt(len(features))
    return tuple(float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for value in projected)
