import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from siteadapt.adaptation.evaluation.metrics import METRICS
from siteadapt.adaptation.evaluation.statistics import apply_holm_correction, compute_interval
from siteadapt.adaptation.studies.cohort import Cohort
from siteadapt.adaptation.studies.comparisons import compare_arms, group_scores
from siteadapt.adaptation.studies.overall import rank_arms, summarise_transfers
from siteadapt.adaptation.studies.plots import render_figures
from siteadapt.adaptation.studies.scores import CaseScore
from siteadapt.adaptation.studies.study_file import CollectionConfig, Study
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.runtime.errors import InputError
from tests.adapt.studies.simulation import DISTRIBUTIONS, simulate_intervals


def make_scores(arms, collection="c", seeds=(0,), subjects=None):
    return [
        CaseScore(
            *(collection, "a", "b", arm, seed, "held-out", "b"),
            *(str(subjects[case] if subjects else case), str(case), value and value + 0.02 * seed),
        )
        for arm, score in arms.items()
        for seed in seeds
        for case, value in enumerate(score)
    ]


CONTROL_SCORES = np.linspace(0.3, 0.5, 6)
GAINS = np.linspace(0.05, 0.15, 6)


def test_holm_correction():
    corrected = apply_holm_correction([0.04, 0.01, 0.03, 0.6, None, 0.02], "aaaaab")
    assert corrected == pytest.approx([0.09, 0.04, 0.09, 0.6, None, 0.02])


def test_paired_comparison():
    arms = {
        "source-only": CONTROL_SCORES,
        "target-trained": CONTROL_SCORES + 0.4,
        "good": CONTROL_SCORES + GAINS,
        "mixed": CONTROL_SCORES + np.array([0.1, -0.11, 0.12, -0.13, 0, 0.02]),
    }
    rows = {row.arm: row for row in compare_arms(group_scores(make_scores(arms, seeds=(0, 1, 2))))}
    good = rows["good"]
    assert (good.score, good.seed_sd, good.change) == pytest.approx((0.52, 0.02, 0.1))
    assert good.gap_closed == pytest.approx(0.25) and (good.low, good.high) == pytest.approx(
        # Student's margin, and a failure of 0.5 in 1 of 7 subjects
        np.add(stats.ttest_1samp(GAINS, 0).confidence_interval(), (-0.5 / 7, 0.5 / 7)).tolist()
    )
    assert good.p_holm == pytest.approx(2 * 2 / 2**6)
    assert rows["mixed"].cases_worse == 2 and rows["mixed"].low < 0 < rows["mixed"].high


def test_distance_is_better_when_lower():
    arms = {"source-only": [10, 20, 30, 80], "new": [5, 25, 10, None]}
    metric = METRICS["hd95"]
    control, new = compare_arms(group_scores(make_scores(arms), metric), metric)
    assert (new.change, new.cases_worse, new.median, control.q3) == (-25, 1, 10, 42.5)
    assert new.low < -25 and new.high > 1


def test_figures_show_each_source_and_target():
    scores = [
        replace(score, source=source, target=target, site=target)
        for source, target, level in (("a", "b", 0.25), ("b", "a", 0.5))
        for score in make_scores({"source-only": [level] * 3, "new": [level + 0.11] * 3})
    ]
    groups = group_scores(scores)
    paired, heat_map = render_figures(groups, compare_arms(groups), "Dice")
    assert b">a to b<" in paired.files["svg"] and b">b to a<" in paired.files["svg"]
    assert re.findall(rb">(0\.\d\d)<", heat_map.files["svg"]) == [
        b"0.25",
        b"0.50",
        b"0.36",
        b"0.61",
    ]


def test_scans_are_averaged_per_subject():
    arms = {"source-only": [0.5] * 4, "new": [0.9, 0.9, 0.9, 0.5]}
    row = compare_arms(group_scores(make_scores(arms, subjects=[0, 0, 0, 1])))[1]
    assert (row.subjects, row.cases, row.change) == (2, 4, pytest.approx(0.2))


def test_gap_closed_requires_positive_interval():
    large_gap = {
        "source-only": CONTROL_SCORES,
        "target-trained": CONTROL_SCORES + 0.4,
        "new": CONTROL_SCORES + 0.3,
    }
    no_gap = {
        "source-only": CONTROL_SCORES,
        "target-trained": CONTROL_SCORES + GAINS - 0.1,
        "new": CONTROL_SCORES - 0.1,
    }
    groups = group_scores(make_scores(large_gap, "wide") + make_scores(no_gap, "none"))
    assert [row.gap_closed for row in compare_arms(groups)[2::3]] == [pytest.approx(0.75), None]
    new = summarise_transfers(groups)[-1]
    assert (new.gap_closed, new.worst_change) == pytest.approx((0.5, -0.1))


def test_rank_intervals():
    noise = GAINS - 0.1
    arms = {
        "source-only": CONTROL_SCORES,
        "x": CONTROL_SCORES + 0.201 + noise,
        "y": CONTROL_SCORES + 0.2 - noise,
    }
    x, y, control = rank_arms(group_scores(make_scores(arms)))
    assert (x.arm, x.place, x.low, x.high) == ("x", 1, 1, 2) and 0.4 < y.first < 0.6
    assert (control.low, control.high, control.first) == (3, 3, 0)


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 40)), min_size=12, max_size=40),
    st.sampled_from(["pairs", "leave-one-out", "one-against-all"]),
)
def test_splits_are_subject_disjoint(scans, protocol):
    cases = tuple(
        Case(site, str(i), (), None, str(subject)) for i, (site, subject) in enumerate(scans)
    )
    collection = CollectionConfig("c", protocol=protocol)
    cohort = Cohort(collection, Dataset(Path(), cases), {})
    with suppress(InputError):
        for transfer in cohort.list_transfers(Study((collection,))):
            split_subjects = [
                {case.subject for case in split_cases}
                for split_cases in (
                    transfer.source_training_cases,
                    transfer.target_training_cases,
                    transfer.target_test_cases,
                    transfer.other_test_cases,
                )
            ]
            assert all(split_subjects[:3]) and sum(map(len, split_subjects)) == len(
                set().union(*split_subjects)
            )
    folds = [{case.subject for case in fold} for fold in cohort.split_folds(3)]
    assert sum(map(len, folds)) == len({case.subject for case in cases})


def test_pairing_excludes_labelled_subjects():
    scores = make_scores(
        {"source-only": CONTROL_SCORES, "new": CONTROL_SCORES + GAINS}, seeds=(0, 1)
    )
    remaining_scores = [s for s in scores if s.arm != "new" or s.case != str(s.seed)]
    row = compare_arms(group_scores(remaining_scores))[1]
    assert (row.subjects, row.cases, row.change) == (4, 4, pytest.approx(GAINS[2:].mean()))


def test_single_subject_site_is_only_a_source():
    cases = tuple(Case(site, str(i), (), None, str(i)) for i, site in enumerate("aaabbbc"))
    collection = CollectionConfig("c", protocol="leave-one-out")
    transfers = Cohort(collection, Dataset(Path(), cases), {}).list_transfers(Study((collection,)))
    assert [
        (transfer.target, cases[-1] in transfer.source_training_cases) for transfer in transfers
    ] == [
        (("a",), True),
        (("b",), True),
    ]


@pytest.mark.parametrize("subject_count", [3, 6, 20])
@pytest.mark.parametrize("name", list(DISTRIBUTIONS)[:6])
def test_interval_coverage(name, subject_count):
    distribution = DISTRIBUTIONS[name]
    low, high = simulate_intervals(distribution, subject_count, repetitions=1000)
    assert np.mean((low <= distribution.mean) & (distribution.mean <= high)) >= 0.93


@pytest.mark.parametrize("subject_count", [1, 2])
def test_interval_requires_three_subjects(subject_count):
    arms = {"source-only": 0.1, "target-trained": 0.9, "new": 0.8}
    groups = group_scores(make_scores({arm: [arms[arm]] * subject_count for arm in arms}))
    rows = [*compare_arms(groups), *summarise_transfers(groups)]
    assert {(row.low, row.high, row.gap_closed) for row in rows} == {(None, None, None)}
    assert {(row.low, row.high, row.first) for row in rank_arms(groups)} == {(None, None, None)}


def test_overall_interval_matches_single_transfer():
    arms = {
        "source-only": CONTROL_SCORES,
        "target-trained": CONTROL_SCORES + 0.4,
        "new": CONTROL_SCORES + GAINS**0.5,
    }
    scores = make_scores(arms)
    expected = [(row.low, row.high, row.gap_closed) for row in compare_arms(group_scores(scores))][
        1:
    ]
    actual = [
        (row.low, row.high, row.gap_closed) for row in summarise_transfers(group_scores(scores))
    ][1:]
    assert actual == expected
    # The same subjects in more transfers are no further evidence.
    repeated = [replace(score, source=source) for source in "acde" for score in scores]
    actual = [
        (row.low, row.high, row.gap_closed) for row in summarise_transfers(group_scores(repeated))
    ][1:]
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("target_sizes", [(2, 2), (3, 20), (6, 6, 6)])
def test_overall_coverage_with_recurring_subjects(target_sizes):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(500):
        samples = []
        for target, size in enumerate(target_sizes):
            subject_effects = rng.normal(0, 0.4 / (1 + target), size)
            for _source in range(4):
                changes = subject_effects + rng.normal(0, 0.02, size)
                samples.append({f"{target}/{i}": change for i, change in enumerate(changes)})
        low, high = compute_interval(samples)
        is_covered.append(low <= 0 <= high)
    assert np.mean(is_covered) >= 0.93


@pytest.mark.parametrize("subject_count", [3, 6, 20])
def test_rank_interval_coverage(subject_count, monkeypatch):
    monkeypatch.setattr("siteadapt.adaptation.studies.overall._RESAMPLE_COUNT", 10)
    rng, is_covered = np.random.default_rng(0), []
    means = {"x": 0.52, "y": 0.51, "source-only": 0.5}
    for _ in range(100):
        arms = {arm: rng.normal(mean, 0.15, subject_count) for arm, mean in means.items()}
        rows = rank_arms(group_scores(make_scores(arms)))
        is_covered.append(all(r.low <= 1 + list(means).index(r.arm) <= r.high for r in rows))
    assert np.mean(is_covered) >= 0.93


def test_false_positives_lower_score():
    arms = {
        "source-only": [0.8, 0, None],
        "specific": [0.8, None, None],
        "same": [0.8, 0, None],
    }
    groups = group_scores(make_scores(arms))
    assert [row.cases for row in compare_arms(groups)] == [2, 2, 2]
    assert [(row.score, row.change) for row in summarise_transfers(groups)] == [
        (0.4, 0),
        (0.8, 0.5),
        (0.4, 0),
    ]
    assert rank_arms(groups)[0].arm == "specific"
    noisy = summarise_transfers(group_scores(make_scores(arms | {"noisy": [0.8, 0, 0]})))
    assert [row.score for row in noisy[:3]] == [0.4, 0.8, 0.4] and noisy[3].change < 0


def test_overall_table_excludes_unpaired_arm():
    groups = group_scores(make_scores({"source-only": CONTROL_SCORES, "new": CONTROL_SCORES[:4]}))
    assert [row.arm for row in summarise_transfers(groups)] == ["source-only"]
