"""A permutation test for a change point in a sequence of batches.

The statistic is the largest standardised difference between the scans before and after a batch,
over the batches, each signal alone, all signals together, and the encoder features. The test is
exact if the scans are exchangeable, so it needs no minimum sample size and no distribution.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from siteadapt.adaptation.monitoring.measurement import FEATURES, Measurement
from siteadapt.planner.io.scan import Array

FEATURE_VECTOR = (FEATURES, "encoder features")

_MIN_SEGMENT_SIZE = 3  # scans on each side of a change point
_SEGMENT_SIZE_RATIO = 1.5  # between neighbouring candidates; closer ones add time but no power
_INDICATOR_QUANTILES = (1 / 3, 1 / 2, 2 / 3)
# Without these floors, one rare value of a nearly constant signal would dominate the statistic.
_MIN_NORMAL_VARIANCE = 0.5
_MIN_INDICATOR_VARIANCE = 0.15
_RIDGE = 0.3  # in variances of one signal
_MAX_FEATURE_COUNT = 64
_EXCEEDANCE_COUNT = 10  # sampling stops at this many permuted statistics that reach the observed
_MIN_CHUNK_SIZE = 32  # permutations
_MAX_CHUNK_VALUES = 2**22
_TOLERANCE = 1e-4  # the order of a float32 sum must not break a tie


@dataclass(frozen=True)
class Observation:
    """A scan of `subject` in `batch`. A subject has at most one observation in a batch."""

    batch: int
    subject: str
    measurement: Measurement


class ChangePointTest:
    """Tests the signals of `groups` in `observations`."""

    def __init__(self, observations: Sequence[Observation], groups: Collection[str]) -> None:
        self._observations = observations
        self._batches = np.array([item.batch for item in observations], int)
        batches, counts = np.unique_counts(self._batches)
        order = np.argsort(batches)
        batches, counts = batches[order], counts[order]
        counts_before = counts.cumsum() - counts
        sizes = np.minimum(counts_before, len(observations) - counts_before)
        is_candidate = sizes >= _MIN_SEGMENT_SIZE
        self._candidates, self._counts_before = batches[is_candidate], counts_before[is_candidate]
        if self.is_possible:
            self._build_views(groups)

    @property
    def is_possible(self) -> bool:
        """Whether any batch has enough scans before it, and enough from it onwards."""
        return bool(self._candidates.size)

    def compute_p_value(self, level: float) -> float:
        """Return a sequential Monte Carlo p-value (Besag and Clifford) that resolves `level`."""
        candidates = self._thin_candidates()
        observed = self._compute_z_scores(self._batches[None], candidates).max() - _TOLERANCE
        # The seed depends on the data, so that a result is reproducible and no draw is shared.
        rng = np.random.default_rng(zlib.crc32(self._scores.tobytes()))
        strata = self._group_by_subject()
        max_count = math.ceil(_EXCEEDANCE_COUNT / level)
        max_chunk_size = max(1, _MAX_CHUNK_VALUES // (len(candidates) * max(self._scores.shape)))
        drawn_count = exceedance_count = 0
        while drawn_count < max_count:
            size = min(max(drawn_count, _MIN_CHUNK_SIZE), max_chunk_size, max_count - drawn_count)
            z_scores = self._compute_z_scores(self._permute_batches(strata, size, rng), candidates)
            indices = np.flatnonzero(z_scores.max(axis=(1, 2)) >= observed)
            if exceedance_count + len(indices) >= _EXCEEDANCE_COUNT:
                last_index = int(indices[_EXCEEDANCE_COUNT - exceedance_count - 1])
                return _EXCEEDANCE_COUNT / (drawn_count + last_index + 1)
            drawn_count, exceedance_count = drawn_count + size, exceedance_count + len(indices)
        return (exceedance_count + 1) / (max_count + 1)

    def locate_change(self) -> tuple[int, dict[tuple[str, str], float]]:
        """Return the first batch after the likeliest change, and a z-score by group and signal."""
        z_scores = self._compute_z_scores(self._batches[None], self._candidates)[0]
        index = z_scores.max(axis=1).argmax()
        # The last view has all signals together, and no name.
        by_signal = dict(zip(self._view_names, z_scores[index].tolist(), strict=False))
        return int(self._candidates[index]), by_signal

    def _build_views(self, groups: Collection[str]) -> None:
        """Set the score columns and null distribution of each view: a signal, or a block."""
        measurements = [item.measurement for item in self._observations]
        signals = measurements[0].signals
        self._view_names = [(group, name) for group in groups for name in signals[group]]
        quantiles = _compute_quantiles(
            np.array([[m.signals[g][name] for g, name in self._view_names] for m in measurements])
        )
        # Normal scores find a shift. Indicators find it where some scans move the opposite way.
        columns = [_standardise_scores(special.ndtri(quantiles), _MIN_NORMAL_VARIANCE)]
        columns += [
            _standardise_scores(1.0 * (quantiles > threshold), _MIN_INDICATOR_VARIANCE)
            for threshold in _INDICATOR_QUANTILES
        ]
        count, self._signal_count = quantiles.shape
        degrees_of_freedom = [(1.0, count - 2.0)] * self._signal_count
        blocks = [quantiles]
        if FEATURES in groups:
            features = np.array([item.features for item in measurements])
            step = math.ceil(features.shape[1] / _MAX_FEATURE_COUNT)
            blocks.insert(0, _compute_quantiles(features[:, ::step]))
            self._view_names.append(FEATURE_VECTOR)
        self._block_starts = []
        for block in blocks:  # a ridge-regularised Hotelling statistic of the ranks
            vectors, singular_values, _ = np.linalg.svd(block - 0.5, full_matrices=False)
            eigenvalues = 12 * singular_values**2 / count
            variances = eigenvalues / (eigenvalues + _RIDGE)
            self._block_starts.append(sum(column.shape[1] for column in columns))
            columns.append(vectors * np.sqrt(count * variances))
            degrees_of_freedom.append(_fit_beta(variances, count))
        self._scores = np.hstack(columns).astype(np.float32)
        self._degrees_of_freedom = np.array(degrees_of_freedom, np.float32).T

    def _compute_z_scores(self, batches: Array, candidates: Array) -> Array:
        """Return (permutation, candidate, view) z-scores for (permutation, scan) `batches`."""
        count = batches.shape[1]
        is_after = (batches[:, None] >= candidates[:, None]).astype(np.float32)
        sums = (is_after.reshape(-1, count) @ self._scores).reshape(*is_after.shape[:2], -1)
        sizes = is_after[0].sum(axis=1, keepdims=True)
        sums **= 2
        by_signal = sums[..., : self._block_starts[0]].reshape(
            *sums.shape[:2], -1, self._signal_count
        )
        by_block = np.add.reduceat(sums, self._block_starts, axis=2)
        squares = np.concatenate([by_signal.max(axis=2), by_block], axis=2)
        explained = np.minimum(squares / (sizes * (count - sizes)), 1 - 1e-6)
        # Paulson's normal approximation of the F distribution puts all views on one scale.
        first, second = self._degrees_of_freedom
        root = np.cbrt(explained / (1 - explained) * second / first)
        first, second = 2 / (9 * first), 2 / (9 * second)
        z_scores: Array = ((1 - second) * root - (1 - first)) / np.sqrt(first + second * root**2)
        return z_scores

    def _thin_candidates(self) -> Array:
        """Keep candidates at geometrically growing distances from both ends of the sequence."""
        odds = self._counts_before / (len(self._batches) - self._counts_before)
        bins = np.floor(np.log(odds) / np.log(_SEGMENT_SIZE_RATIO))
        is_kept = np.diff(bins, append=np.inf) > 0
        is_kept[0] = True
        kept: Array = self._candidates[is_kept]
        return kept

    def _group_by_subject(self) -> list[Array]:
        """Return (subject, scan) arrays of indices, one for each number of scans per subject."""
        by_subject, by_count = defaultdict(list), defaultdict(list)
        for index, item in enumerate(self._observations):
            by_subject[item.subject].append(index)
        for indices in by_subject.values():
            by_count[len(indices)].append(indices)
        return [np.array(rows) for rows in by_count.values()]

    def _permute_batches(self, strata: list[Array], count: int, rng: np.random.Generator) -> Array:
        """Exchange whole subjects and shuffle the scans of each, which preserves dependence."""
        batches = np.empty((count, len(self._batches)), int)
        for indices in strata:
            subject_order = rng.permuted(np.tile(np.arange(len(indices)), (count, 1)), axis=1)
            exchanged = self._batches[indices][subject_order]
            batches[:, indices] = (
                rng.permuted(exchanged, axis=2) if indices.shape[1] > 1 else exchanged
            )
        return batches


def _compute_quantiles(values: Array) -> Array:
    """Return the midranks in each column, scaled to a mean of 0.5."""
    quantiles: Array = (stats.rankdata(values, axis=0) - 0.5) / len(values)
    return quantiles


def _standardise_scores(scores: Array, min_variance: float) -> Array:
    deviations = np.sqrt(np.maximum(scores.var(axis=0), min_variance))
    standardised: Array = (scores - scores.mean(axis=0)) / deviations
    return standardised


def _fit_beta(variances: Array, count: int) -> tuple[float, float]:
    """Return the degrees of freedom of the fraction of variance that a random split explains.

    `variances` are those of a view's orthogonal columns, for `count` scans.
    """
    mean = variances.sum() / (count - 1)
    variance = 2 * ((variances**2).sum() / (count - 1) - mean**2) / (count + 1)
    if variance < 1e-12:  # no split differs from another
        return 1.0, count - 2.0
    total = 2 * (mean * (1 - mean) / variance - 1)
    return mean * total, (1 - mean) * total
