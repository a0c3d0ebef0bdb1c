"""Distributions of per-subject changes in Dice, with known means."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from siteadapt.adaptation.evaluation.statistics import compute_interval


@dataclass(frozen=True)
class Distribution:
    mean: float
    sample_changes: Callable


def make_failure_distribution(rate, size):
    return Distribution(
        0.05 - rate * size,
        lambda rng, count: rng.normal(0.05, 0.03, count) - size * (rng.random(count) < rate),
    )


DISTRIBUTIONS = {
    "normal, SD 0.05": Distribution(0.05, lambda rng, count: rng.normal(0.05, 0.05, count)),
    "normal, SD 0.2": Distribution(0.05, lambda rng, count: rng.normal(0.05, 0.2, count)),
    "skewed gains, Beta(0.5, 3)": Distribution(1 / 7, lambda rng, count: rng.beta(0.5, 3, count)),
    "Beta(8, 1) minus Beta(2, 1)": Distribution(
        8 / 9 - 2 / 3, lambda rng, count: rng.beta(8, 1, count) - rng.beta(2, 1, count)
    ),
    "5% lose 0.8": make_failure_distribution(0.05, 0.8),
    "10% lose 0.5": make_failure_distribution(0.1, 0.5),
    "10% lose 0.8": make_failure_distribution(0.1, 0.8),
    "25% lose 0.6": make_failure_distribution(0.25, 0.6),
}


def simulate_intervals(distribution, subject_count, repetitions):
    """Return an array of lower bounds and one of upper bounds."""
    rng = np.random.default_rng(subject_count)
    samples = (
        dict(enumerate(distribution.sample_changes(rng, subject_count))) for _ in range(repetitions)
    )
    return np.array([compute_interval([sample]) for sample in samples]).T
