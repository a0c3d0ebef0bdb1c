"""Confidence intervals and paired tests, in which the subject is the statistical unit."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

SubjectSample = Mapping[str, float]  # a value for each subject of one transfer
Interval = tuple[float, float] | tuple[None, None]

ALPHA = 0.05
MIN_SUBJECT_COUNT = 3
# A small sample often holds no failed segmentation, so its variance is an underestimate.
_FAILURE_RATE = 0.1
_FAILURE_SIZE = 0.5
_FAILURE_FACTOR = 2  # times the largest value, for a metric without an upper bound
_MAX_EXACT_TEST_SIZE = 50
_ROUNDING_ERROR = 1e-12


def compute_mean(samples: Sequence[SubjectSample]) -> float:
    """Return the mean of the samples' means."""
    return fmean(fmean(sample.values()) for sample in samples)


def has_enough_subjects(samples: Sequence[SubjectSample]) -> bool:
    subject_count = len(set().union(*samples))
    return subject_count >= MIN_SUBJECT_COUNT and all(len(sample) > 1 for sample in samples)


def compute_quartiles(values: Collection[float]) -> tuple[float, float, float]:
    first, median, third = np.percentile(list(values), (25, 50, 75)).tolist()
    return first, median, third


def compute_mean_and_sd(values: NDArray[np.float64]) -> tuple[float, float | None]:
    """Return the mean and the sample standard deviation, which no reordering changes."""
    sd = float(np.sort(values).std(ddof=1)) if len(values) > 1 else None
    return fmean(values.tolist()), sd


def sum_by_group(
    values: NDArray[np.float64], groups: NDArray[np.int_], group_count: int = 0
) -> tuple[NDArray[np.float64], NDArray[np.int_]]:
    """Return the sum and the count of the values for each index in `groups`."""
    sizes = np.bincount(groups, minlength=group_count)
    if sizes.max(initial=0) > 2:  # the sum of more terms depends on their order
        order = np.argsort(values)
        values, groups = values[order], groups[order]
    return np.bincount(groups, values, group_count).astype(float), sizes


@dataclass(frozen=True)
class ClusteredSample:
    """Each subject's sum and count of values, sorted so that no result depends on names."""

    sums: NDArray[np.float64]
    sizes: NDArray[np.int_]

    @classmethod
    def from_values(cls, values: NDArray[np.float64], subject_indices: NDArray[np.int_]) -> Self:
        sums, sizes = sum_by_group(values, subject_indices)
        order = np.lexsort((sums, sizes))[np.count_nonzero(sizes == 0) :]
        return cls(sums[order], sizes[order])

    @property
    def subject_means(self) -> list[float]:
        return (self.sums / self.sizes).tolist()

    def compute_interval(
        self, value_range: tuple[float, float] = (-math.inf, math.inf)
    ) -> Interval:
        """Return an interval as `compute_interval` does, for the mean of all values."""
        sums, sizes, count = self.sums, self.sizes, len(self.sums)
        if count < MIN_SUBJECT_COUNT:
            return None, None
        # Jackknife pseudo-values, which are the subjects' means if the clusters have equal sizes.
        mean = float(sums.sum() / sizes.sum())
        means_without = (sums.sum() - sums) / (sizes.sum() - sizes)
        deviations = (count - 1) * (means_without.mean() - means_without)
        residuals = deviations / math.sqrt(count * (count - 1))
        return _add_failure_margins(
            mean,
            _compute_sampling_margins(residuals, np.zeros(count, int), ALPHA),
            float(sizes.sum() ** 2 / np.square(sizes).sum()),
            float(np.abs(mean + deviations).max()),
            value_range,
        )


def compute_interval(
    samples: Sequence[SubjectSample],
    alpha: float = ALPHA,
    value_range: tuple[float, float] = (-1.0, 1.0),
) -> Interval:
    """Return a confidence interval for `compute_mean` of values in `value_range`.

    It is Student's t interval with a variance clustered by subject, widened for skewness and for
    failures that the samples may have missed. The bounds are None with too few subjects.
    """
    if not has_enough_subjects(samples):
        return None, None
    residuals: dict[str, float] = {}
    weights: dict[str, float] = {}
    strata: dict[str, int] = {}  # the index of each subject's smallest sample
    for index, sample in enumerate(sorted(samples, key=len)):
        sample_mean, count = fmean(sample.values()), len(sample)
        scale = len(samples) * math.sqrt(count * (count - 1))
        for subject, value in sample.items():
            residuals[subject] = residuals.get(subject, 0) + (value - sample_mean) / scale
            weights[subject] = weights.get(subject, 0) + 1 / (len(samples) * count)
            strata.setdefault(subject, index)

    margins = _compute_sampling_margins(
        np.array(list(residuals.values())), np.array(list(strata.values())), alpha
    )
    return _add_failure_margins(
        compute_mean(samples),
        margins,
        1 / sum(weight**2 for weight in weights.values()),
        max(abs(value) for sample in samples for value in sample.values()),
        value_range,
    )


def _add_failure_margins(
    mean: float,
    margins: tuple[float, float],
    effective_count: float,
    largest_magnitude: float,
    value_range: tuple[float, float],
) -> tuple[float, float]:
    """Return the interval around `mean`. `effective_count` is the effective number of subjects."""
    (lower_margin, upper_margin), (minimum, maximum) = margins, value_range
    missed_rate = _compute_missed_rate(effective_count)
    # A distance or a volume has no scale but that of the sample.
    failure_size = _FAILURE_FACTOR * largest_magnitude if math.isinf(maximum) else _FAILURE_SIZE
    lower_margin += missed_rate * min(failure_size, mean - minimum)
    upper_margin += missed_rate * min(failure_size, maximum - mean)
    return max(mean - lower_margin, minimum), min(mean + upper_margin, maximum)


def _compute_missed_rate(subject_count: float) -> float:
    """Return the rate of failures to allow for, given the effective number of subjects."""
    # On average, 1 / (n + 1) of a population lies beyond the extreme of a sample of n.
    assumed_rate = max(_FAILURE_RATE, 1 / (subject_count + 1))
    # A higher rate than this appears in the sample with a probability over 1 - ALPHA.
    return float(min(assumed_rate, 1 - ALPHA ** (1 / subject_count)))


def _compute_sampling_margins(
    residuals: NDArray[np.float64], strata: NDArray[np.int_], alpha: float
) -> tuple[float, float]:
    """Return the margins below and above the mean. The squared `residuals` sum to its variance."""
    variance = float(np.square(residuals).sum())
    if variance < _ROUNDING_ERROR**2:
        return 0.0, 0.0
    # Welch and Satterthwaite's degrees of freedom
    variance_fractions = np.bincount(strata, np.square(residuals) / variance)
    degrees_of_freedom = 1 / np.sum(variance_fractions**2 / np.maximum(np.bincount(strata) - 1, 1))
    quantile = float(special.stdtrit(degrees_of_freedom, 1 - alpha / 2))
    # The first Cornish-Fisher term of the t statistic. It only ever widens the interval.
    skewness = float((residuals**3).sum()) / variance**1.5
    shift = skewness * (2 * float(special.ndtri(alpha / 2)) ** 2 + 1) / 6
    standard_error = math.sqrt(variance)
    return (quantile + max(-shift, 0)) * standard_error, (quantile + max(shift, 0)) * standard_error


def compute_wilcoxon_p_value(differences: Collection[float]) -> float | None:
    """Return the two-sided signed-rank test's p-value without zeros, or None for one subject."""
    if len(differences) < 2:
        return None
    # Rounding keeps ties and zeros.
    values = np.array([float(f"{x:.10g}") for x in differences if abs(x) > _ROUNDING_ERROR])
    if len(values) > _MAX_EXACT_TEST_SIZE:
        from scipy import stats

        return float(stats.wilcoxon(values).pvalue)
    # With ties, SciPy's exact test enumerates all signs, which is too slow for thousands of tests.
    _, indices, counts = np.unique(np.abs(values), return_inverse=True, return_counts=True)
    doubled_ranks = (2 * np.cumsum(counts) - counts + 1)[indices]
    probabilities = np.zeros(doubled_ranks.sum() + 1)  # by the sum of the positive ones
    probabilities[0] = 1
    for rank in doubled_ranks:
        probabilities[rank:] += probabilities[:-rank]
        probabilities /= 2
    statistic = min(doubled_ranks[values > 0].sum(), doubled_ranks[values < 0].sum())
    return min(2 * float(probabilities[: statistic + 1].sum()), 1.0)


def apply_holm_correction(
    p_values: Sequence[float | None], families: Sequence[Hashable]
) -> list[float | None]:
    """Correct the p-values that have equal entries in `families` together. None is no test."""
    tests = defaultdict(list)
    for index, (p_value, family) in enumerate(zip(p_values, families, strict=True)):
        if p_value is not None:
            tests[family].append((p_value, index))
    corrected = list(p_values)
    for members in tests.values():
        highest = 0.0
        for rank, (p_value, index) in enumerate(sorted(members)):
            corrected[index] = highest = max(highest, min(p_value * (len(members) - rank), 1.0))
    return corrected
