"""Paired comparisons of each arm with the equal-compute control."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from siteadapt.adaptation.evaluation.metrics import METRICS, Metric
from siteadapt.adaptation.evaluation.statistics import (
    SubjectSample,
    apply_holm_correction,
    compute_interval,
    compute_mean,
    compute_quartiles,
    compute_wilcoxon_p_value,
)
from siteadapt.adaptation.evaluation.summary import CaseKey, group_by
from siteadapt.adaptation.studies.scores import CaseScore
from siteadapt.adaptation.studies.study_file import CONTROL_ARM, CONTROL_ARMS, TARGET_TRAINED_ARM

_DEGRADATION_THRESHOLD = 0.01  # a larger drop in a score counts towards `cases_worse`


@dataclass(frozen=True)
class ArmScores:
    """One arm's scores on one group of cases.

    `seed_means` and `subject_means` leave out true negatives, and so do not depend on other arms.
    `case_scores` are for pairing: they average the seeds, and a true negative has the best value.
    """

    seed_means: dict[int, float]
    case_scores: dict[CaseKey, float]
    subjects: dict[CaseKey, str]
    subject_means: SubjectSample

    def average_subjects(self, values: Mapping[CaseKey, float]) -> SubjectSample:
        """Return each subject's mean of `values`, over this arm's cases."""
        groups = group_by(self.subjects, self.subjects.__getitem__)
        return {subject: fmean(values[case] for case in groups[subject]) for subject in groups}

    def can_pair(self, other: "ArmScores") -> bool:
        return self.case_scores.keys() <= other.case_scores.keys()

    def subtract(self, other: "ArmScores") -> SubjectSample:
        """Return each subject's difference from `other`, on this arm's cases."""
        return self.average_subjects(
            {case: score - other.case_scores[case] for case, score in self.case_scores.items()}
        )


@dataclass(frozen=True)
class ArmComparison:
    """One arm's paired comparison with the control on one group of cases.

    `low` and `high` bound the 95% interval of `change`. `subjects` and `cases` count the pairs.
    `score` is None if every case is a true negative. `gap_closed` is None unless the gap's own
    interval lies above zero. `score_low` and `score_high` bound the 95% interval of the subjects'
    mean, and `q1`, `median` and `q3` are their quartiles.
    """

    collection: str
    source: str
    target: str
    part: str
    sites: str
    arm: str
    subjects: int
    cases: int
    score: float | None
    seed_sd: float | None
    change: float | None = None
    low: float | None = None
    high: float | None = None
    p_holm: float | None = None
    cases_worse: int | None = None
    gap_closed: float | None = None
    score_low: float | None = None
    score_high: float | None = None
    q1: float | None = None
    median: float | None = None
    q3: float | None = None


GroupKey = tuple[str, str, str, str, str]  # collection, source, target, part and scored sites
ScoresByArm = dict[str, ArmScores]
ScoreGroups = dict[GroupKey, ScoresByArm]


def group_scores(scores: Sequence[CaseScore], metric: Metric = METRICS["dice"]) -> ScoreGroups:
    """Group `scores` by transfer and split. Grouped sites are scored jointly and separately."""
    groups: dict[GroupKey, list[CaseScore]] = {}
    for case_score in scores:
        site_group = {"source": case_score.source, "other": case_score.site}.get(
            case_score.part, case_score.target
        )
        for sites in dict.fromkeys([site_group, case_score.site]):
            groups.setdefault(
                (
                    case_score.collection,
                    case_score.source,
                    case_score.target,
                    case_score.part,
                    sites,
                ),
                [],
            ).append(case_score)
    return {
        key: arms for key, members in groups.items() if (arms := _summarise_arms(members, metric))
    }


def compare_arms(groups: ScoreGroups, metric: Metric = METRICS["dice"]) -> list[ArmComparison]:
    """Compare each arm with the control, with Holm's correction within each split.

    Control arms get no p-value.
    """
    rows = [_compare_arm(key, arm, arms, metric) for key, arms in groups.items() for arm in arms]
    corrected = apply_holm_correction([row.p_holm for row in rows], [row.part for row in rows])
    return [replace(row, p_holm=p_value) for row, p_value in zip(rows, corrected, strict=True)]


def summarise_seeds(transfers: Iterable[ArmScores]) -> tuple[float | None, float | None]:
    """Return the mean and the standard deviation over seeds of an arm's mean over `transfers`."""
    items = (item for scores in transfers for item in scores.seed_means.items())
    seeds = group_by(items, lambda item: item[0]).values()
    means = [fmean(mean for _, mean in seed_items) for seed_items in seeds]
    return fmean(means) if means else None, stdev(means) if len(means) > 1 else None


def compute_gap_closed(transfers: Sequence[ScoresByArm], arm: str) -> float | None:
    """Return the arm's mean change as a fraction of the target-trained arm's.

    The result is None unless the latter's confidence interval lies above zero.
    """
    if not all(
        TARGET_TRAINED_ARM in arms and arms[TARGET_TRAINED_ARM].can_pair(arms[CONTROL_ARM])
        for arms in transfers
    ):
        return None
    changes, gaps = (
        [arms[name].subtract(arms[CONTROL_ARM]) for arms in transfers]
        for name in (arm, TARGET_TRAINED_ARM)
    )
    low, _ = compute_interval(gaps)
    return compute_mean(changes) / compute_mean(gaps) if low is not None and low > 0 else None


def _summarise_arms(scores: Sequence[CaseScore], metric: Metric) -> ScoresByArm:
    # A case that is a true negative for every arm and seed is uninformative.
    informative_cases = {
        (case_score.site, case_score.case) for case_score in scores if case_score.score is not None
    }
    informative_scores = (
        case_score
        for case_score in scores
        if (case_score.site, case_score.case) in informative_cases
    )
    arms = {}
    for arm, arm_scores in group_by(informative_scores, lambda case_score: case_score.arm).items():
        # Each seed labels other subjects, and those are no longer among the unlabelled ones.
        seed_count = len({case_score.seed for case_score in arm_scores})
        all_cases = group_by(arm_scores, lambda case_score: (case_score.site, case_score.case))
        cases = {case: seeds for case, seeds in all_cases.items() if len(seeds) == seed_count}
        if not cases:
            continue
        defined_scores = [s for seeds in cases.values() for s in seeds if s.score is not None]
        seed_means = {
            seed: fmean(_average_by_subject(members, metric).values())
            for seed, members in group_by(defined_scores, lambda score: score.seed).items()
        }
        arms[arm] = ArmScores(
            seed_means,
            {case: _average_scores(seeds, metric) for case, seeds in cases.items()},
            {case: seeds[0].subject for case, seeds in cases.items()},
            _average_by_subject(defined_scores, metric),
        )
    return arms


def _average_by_subject(scores: Sequence[CaseScore], metric: Metric) -> SubjectSample:
    subjects = group_by(scores, lambda case_score: case_score.subject)
    return {subject: _average_scores(members, metric) for subject, members in subjects.items()}


def _average_scores(scores: Sequence[CaseScore], metric: Metric) -> float:
    return fmean(metric.best_value if item.score is None else item.score for item in scores)


def _compare_arm(key: GroupKey, arm: str, arms: ScoresByArm, metric: Metric) -> ArmComparison:
    scores, control = arms[arm], arms.get(CONTROL_ARM)
    subject_count, case_count = len(set(scores.subjects.values())), len(scores.case_scores)
    row = ArmComparison(*key, arm, subject_count, case_count, *summarise_seeds([scores]))
    if scores.subject_means:
        low, high = compute_interval([scores.subject_means], value_range=metric.value_range)
        q1, median, q3 = compute_quartiles(scores.subject_means.values())
        row = replace(row, score_low=low, score_high=high, q1=q1, median=median, q3=q3)
    if arm == CONTROL_ARM or control is None or not scores.can_pair(control):
        return row
    changes = scores.subtract(control)
    low, high = compute_interval([changes], value_range=metric.change_range)
    margin = _DEGRADATION_THRESHOLD if metric.is_score else 0
    has_gap = metric.is_score and row.part == "held-out"
    is_tested = arm not in CONTROL_ARMS
    return replace(
        row,
        change=compute_mean([changes]),
        low=low,
        high=high,
        p_holm=compute_wilcoxon_p_value(changes.values()) if is_tested else None,
        cases_worse=sum(
            metric.is_worse(score - control.case_scores[case], margin)
            for case, score in scores.case_scores.items()
        ),
        gap_closed=compute_gap_closed([arms], arm) if has_gap else None,
    )
