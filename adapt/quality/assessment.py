"""The label-free quality estimate of one mask."""

from dataclasses import dataclass, field
from typing import Self

UNCALIBRATED_WARNING = (
    "The model has no calibration, so its masks are ranked and no Dice is estimated. "
    "Training calibrates with at least three subjects, except for a cascade or nnU-Net's recipe."
)

_INTERVAL_Z_SCORE = 1.96


@dataclass(frozen=True)
class Estimate:
    """An estimated score, with the bounds of its 95% interval and its standard `error`."""

    value: float
    low: float
    high: float
    error: float = field(default=0.0, compare=False)

    @classmethod
    def from_standard_error(cls, value: float, error: float) -> Self:
        margin = _INTERVAL_Z_SCORE * error
        return cls(value, max(value - margin, 0.0), min(value + margin, 1.0), error)


@dataclass(frozen=True)
class Assessment:
    """The estimated quality of one mask.

    `quality` is an uncalibrated score for ranking. `estimates` is by metric, and empty without a
    calibration. `reasons` say why the mask needs a review. `volumes` has an entry per structure.
    `agreement` is with the reference model, and is 1 if both find nothing in a scan that may be
    healthy.
    """

    quality: float
    estimates: dict[str, Estimate]
    reasons: tuple[str, ...]
    novelty: float | None
    volumes: tuple[float, ...]
    features: tuple[float, ...]
    agreement: float = 0.0
    reference_confidence: float | None = None

    @property
    def is_flagged(self) -> bool:
        return bool(self.reasons)

    @property
    def dice(self) -> float | None:
        return self.estimates["dice"].value if self.estimates else None
