"""Summaries and ranks of the arms on held-out target subjects, with transfers weighted equally."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy import stats

from siteadapt.adaptation.evaluation.statistics import (
    ALPHA,
    SubjectSample,
    compute_interval,
    compute_mean,
    has_enough_subjects,
)
from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.studies.comparisons import (
    ScoreGroups,
    ScoresByArm,
    compute_gap_closed,
    summarise_seeds,
)
from siteadapt.adaptation.studies.study_file import (
    BEFORE_ADAPTATION_SUFFIX,
    CONTROL_ARM,
    POOLED_ARM,
    SOURCE_ARM,
    TARGET_TRAINED_ARM,
)
from siteadapt.planner.io.scan import Array

_RESAMPLE_COUNT = 2000

ArmSamples = list[list[SubjectSample]]  # of one collection, by arm and transfer


@dataclass(frozen=True)
class ArmSummary:
    """One arm's results over all transfers.

    `worst_change` is the worst transfer's change against the control. The changes at the source are
    against the model before adapting. `gap_closed` is a ratio of means, or None unless the gap's
    interval lies above zero.
    """

    arm: str
    transfers: int
    score: float | None
    seed_sd: float | None
    change: float
    low: float | None
    high: float | None
    gap_closed: float | None
    worst_change: float
    source_change: float | None
    worst_source_change: float | None


@dataclass(frozen=True)
class ArmRank:
    """One arm's rank over all collections.

    `place` is the rank by `mean_rank`, and `low` and `high` bound its 95% interval. `first` is the
    fraction of bootstrap resamples in which the arm ranks first. These three are None with too few
    subjects.
    """

    arm: str
    place: float
    mean_rank: float
    low: float | None = None
    high: float | None = None
    first: float | None = None


def summarise_transfers(groups: ScoreGroups) -> list[ArmSummary]:
    transfers = list(_select_held_out(groups).values())
    rows = []
    for arm in _find_comparable_arms(transfers):
        changes = [arms[arm].subtract(arms[CONTROL_ARM]) for arms in transfers]
        low, high = (None, None) if arm == CONTROL_ARM else compute_interval(changes)
        score, seed_sd = summarise_seeds(arms[arm] for arms in transfers)
        source_changes = [
            compute_mean(
                [arms[arm].subtract(arms.get(arm + BEFORE_ADAPTATION_SUFFIX, arms[SOURCE_ARM]))]
            )
            for (_, source, _, part, sites), arms in groups.items()
            if part == "source" and sites == source and {arm, SOURCE_ARM} <= arms.keys()
        ]
        rows.append(
            ArmSummary(
                arm=arm,
                transfers=len(transfers),
                score=score,
                seed_sd=seed_sd,
                change=compute_mean(changes),
                low=low,
                high=high,
                gap_closed=compute_gap_closed(transfers, arm),
                worst_change=min(fmean(sample.values()) for sample in changes),
                source_change=fmean(source_changes) if source_changes else None,
                worst_source_change=min(source_changes, default=None),
            )
        )
    return rows


def rank_arms(groups: ScoreGroups) -> list[ArmRank]:
    """Rank within each collection, and order by the mean of those ranks."""
    held_out = _select_held_out(groups)
    arm_names = _find_comparable_arms(list(held_out.values()))
    arm_names = [arm for arm in arm_names if arm not in (TARGET_TRAINED_ARM, POOLED_ARM)]
    if not arm_names:
        return []
    collections = [
        [[_get_sample(held_out[key], arm) for key in keys] for arm in arm_names]
        for keys in group_by(held_out, lambda key: key[0]).values()
    ]
    means = np.array([list(map(compute_mean, collection)) for collection in collections])
    mean_ranks = _compute_ranks(means.T).mean(axis=1)
    columns = [_compute_ranks(-mean_ranks), mean_ranks]
    if all(has_enough_subjects(collection[0]) for collection in collections):
        columns += [*_compute_rank_bounds(collections), _compute_top_rank_fractions(collections)]
    rows = [
        ArmRank(arm, *map(float, values)) for arm, *values in zip(arm_names, *columns, strict=True)
    ]
    return sorted(rows, key=lambda row: row.place)


def _compute_ranks(means: Array) -> Array:
    """Rank along the first axis, the highest first. Ties share their mean rank."""
    return stats.rankdata(-means, axis=0)


def _get_sample(arms: ScoresByArm, arm: str) -> SubjectSample:
    return arms[arm].average_subjects(arms[arm].case_scores)


def _compute_rank_bounds(collections: Sequence[ArmSamples]) -> tuple[Array, Array]:
    """Return the best and worst final rank that the intervals of all pairs of arms allow.

    Bonferroni's correction makes those intervals, and so all bounds, hold simultaneously.
    """
    arm_count = len(collections[0])
    pairs = list(combinations(range(arm_count), 2))
    wins = np.zeros((len(collections), arm_count, arm_count), bool)  # collection, winner, loser
    for index, collection in enumerate(collections):
        for left, right in pairs:
            differences = [
                {subject: sample[subject] - other[subject] for subject in sample}
                for sample, other in zip(collection[left], collection[right], strict=True)
            ]
            low, high = compute_interval(differences, ALPHA / (len(pairs) * len(collections)))
            if low is not None and high is not None:
                wins[index, left, right], wins[index, right, left] = low > 0, high < 0
    best_sums = (1 + wins.sum(axis=1)).sum(axis=0)
    worst_sums = (arm_count - wins.sum(axis=2)).sum(axis=0)
    final_wins = worst_sums[:, None] < best_sums
    return 1 + final_wins.sum(axis=0), arm_count - final_wins.sum(axis=1)


def _compute_top_rank_fractions(collections: Sequence[ArmSamples]) -> Array:
    """Return the fraction of resamples in which each arm ranks first.

    The Bayesian bootstrap gives a subject one weight in all of its transfers.
    """
    subjects = sorted({s for collection in collections for sample in collection[0] for s in sample})
    weight_samples = np.random.default_rng(0).exponential(size=(len(subjects), _RESAMPLE_COUNT))
    weights = dict(zip(subjects, weight_samples, strict=True))

    def resample_mean(sample: SubjectSample) -> Array:
        sample_weights = np.array([weights[subject] for subject in sample])
        return np.array(list(sample.values())) @ sample_weights / sample_weights.sum(axis=0)

    rank_sums = sum(
        _compute_ranks(np.array([sum(map(resample_mean, samples)) for samples in collection]))
        for collection in collections
    )
    is_first = np.equal(rank_sums, np.min(rank_sums, axis=0))
    return (is_first / is_first.sum(axis=0)).mean(axis=1)


def _select_held_out(groups: ScoreGroups) -> ScoreGroups:
    return {
        key: arms
        for key, arms in groups.items()
        if key[3] == "held-out" and key[4] == key[2] and CONTROL_ARM in arms
    }


def _find_comparable_arms(transfers: Sequence[ScoresByArm]) -> list[str]:
    """Return the arms that have exactly the control's cases in every transfer."""
    return [
        arm
        for arm in (transfers[0] if transfers else ())
        if all(
            arm in arms and arms[arm].subjects == arms[CONTROL_ARM].subjects for arms in transfers
        )
    ]
