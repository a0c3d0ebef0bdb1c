"""A site's mean Dice from a few randomly selected labels and the estimates of all its masks.

This is prediction-powered inference with a fitted slope. The labels alone set the level, so any
bias of the estimates cancels.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from siteadapt.adaptation.quality.assessment import Estimate
from siteadapt.adaptation.quality.site_estimate import SiteEstimate
from siteadapt.planner.data.case import Case

MIN_AUDIT_SIZE = 3

# Five labels say little about a slope or a variance, so both have a prior.
_PRIOR_SLOPE, _PRIOR_SLOPE_STD = 0.8, 0.4
_PRIOR_DEGREES_OF_FREEDOM = 4
_MIN_PRIOR_STD = 0.015
_PRIOR_STD_RATIO = 0.5  # of the residuals to the site's estimates


@dataclass(frozen=True)
class AuditedSiteEstimate(SiteEstimate):
    """Its Dice is corrected with `audited` labelled cases, and covers those too."""

    audited: int
    uncorrected: Estimate


def select_audit_cases(cases: Iterable[Case], count: int) -> list[Case]:
    """Return a pseudo-random sample of one site's `cases`, which depends only on their names.

    `evaluate` can thus verify that a site's labelled cases are the sample, and were not chosen.
    """

    def hash_name(case: Case) -> bytes:
        return hashlib.sha256(b"audit " + case.name.encode(errors="surrogatepass")).digest()

    return sorted(cases, key=hash_name)[:count]


def is_audit(labelled: Sequence[Case], unlabelled: Sequence[Case]) -> bool:
    """Return whether one site's `labelled` cases are exactly a sample of `select_audit_cases`."""
    sample = select_audit_cases([*labelled, *unlabelled], len(labelled))
    return len(labelled) >= MIN_AUDIT_SIZE and set(sample) == set(labelled)


def correct_estimate(
    dice: Sequence[float], estimates: Sequence[float], other_estimates: Sequence[float]
) -> Estimate:
    """Return the mean Dice of all cases, with a 95% interval.

    `dice` and `estimates` belong to the audited cases, and `other_estimates` to the rest.
    """
    from scipy import stats

    count, other_count = len(dice), len(other_estimates)
    x, y = np.subtract(estimates, np.mean(estimates)), np.subtract(dice, np.mean(dice))
    spread = np.std([*estimates, *other_estimates], ddof=1)
    prior_variance = _MIN_PRIOR_STD**2 + (_PRIOR_STD_RATIO * spread) ** 2
    penalty = prior_variance / _PRIOR_SLOPE_STD**2
    slope = (x @ y + penalty * _PRIOR_SLOPE) / (x @ x + penalty)
    squared_error = np.square(y - slope * x).sum() + penalty * (slope - _PRIOR_SLOPE) ** 2
    pooled_count = _PRIOR_DEGREES_OF_FREEDOM + count - 1
    pooled_variance = (_PRIOR_DEGREES_OF_FREEDOM * prior_variance + squared_error) / pooled_count
    # The prior may widen the interval but never narrow it: labels may vary more than estimates.
    deviation = max(
        stats.t.ppf(0.975, pooled_count) * math.sqrt(pooled_variance),
        stats.t.ppf(0.975, count - 1) * math.sqrt(squared_error / (count - 1)),
    )

    shift = np.mean(other_estimates) - np.mean(estimates)
    other_mean = np.mean(dice) + slope * shift
    margin = deviation * math.sqrt(1 / count + 1 / other_count + shift**2 / (x @ x + penalty))
    other_values = np.clip([other_mean, other_mean - margin, other_mean + margin], 0, 1)
    value, low, high = ((sum(dice) + other_count * other_values) / (count + other_count)).tolist()
    return Estimate(value, low, high, float((high - low) / (2 * stats.norm.ppf(0.975))))
