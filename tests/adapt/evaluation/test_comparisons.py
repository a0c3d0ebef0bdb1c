from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from siteadapt.adaptation.evaluation.comparisons import compare_models, compute_statistics
from siteadapt.adaptation.evaluation.results import summarise_rows
from siteadapt.adaptation.evaluation.score_table import ScoreTable
from siteadapt.adaptation.evaluation.statistics import (
    ClusteredSample,
    compute_wilcoxon_p_value,
)
from tests.adapt.evaluation.test_summary import make_rows

TEMPLATE = make_rows("case", [1, 0], [1, 0])[0]
BASELINE = np.linspace(0.3, 0.8, 6)
GAINS = np.linspace(0.1, 0.2, 6)


def make_score_rows(metric="dice", site="site", **models):
    return [
        replace(
            TEMPLATE, model=model, site=site, case=str(index), subject=f"{site}/{index}", **cell
        )
        for model, values in models.items()
        for index, cell in enumerate({metric: value} for value in values)
    ]


def select_metric(items, metric="dice"):
    return [item for item in items if item.metric == metric]


@given(
    st.lists(st.integers(-3, 3), min_size=2, max_size=7).filter(lambda v: np.count_nonzero(v) > 1)
)
def test_wilcoxon_matches_scipy_with_ties(values):
    expected = stats.wilcoxon([value for value in values if value]).pvalue
    assert compute_wilcoxon_p_value(values) == pytest.approx(expected)


@pytest.mark.parametrize("count", [20, 50, 200])
def test_wilcoxon_matches_scipy_for_larger_samples(count):
    values = np.random.default_rng(0).normal(0.3, 1, count)
    assert compute_wilcoxon_p_value(values) == pytest.approx(stats.wilcoxon(values).pvalue)


def test_statistics_known_values():
    (item,) = select_metric(
        compute_statistics(ScoreTable.from_rows(make_score_rows(a=[0.1, 0.2, 0.3, 0.4, 1.0])))
    )
    assert (item.mean, item.q1, item.median, item.q3) == pytest.approx((0.4, 0.2, 0.3, 0.4))
    assert 0 <= item.low < 0.4 < item.high <= 1


def test_holm_correction_covers_sites_and_models():
    rows = [
        row
        for site in "xy"
        for row in make_score_rows(site=site, a=BASELINE, b=BASELINE + GAINS, c=BASELINE)
    ]
    results = {
        (item.site, item.model): item
        for item in select_metric(compare_models(ScoreTable.from_rows(rows)))
    }
    assert len(results) == 6
    better, same = results["x", "b"], results["x", "c"]
    assert (better.change, better.p_uncorrected) == pytest.approx((0.15, 2 / 2**6))
    assert results[None, "b"].p == pytest.approx(6 * 2 / 2**12)
    assert better.p == pytest.approx(5 * 2 / 2**6) and better.low > 0
    assert (same.change, same.p, same.cases_worse) == (0, 1, 0)


def test_repeated_scans_are_no_further_evidence():
    rows = make_score_rows(a=BASELINE, b=BASELINE + GAINS)
    repeated = [replace(row, case=f"{row.case}-{visit}") for row in rows for visit in range(5)]
    (once,), (often,) = (
        select_metric(compare_models(ScoreTable.from_rows(item))) for item in (rows, repeated)
    )
    assert (often.low, often.high, often.p) == pytest.approx((once.low, once.high, once.p))
    assert (often.cases, often.subjects) == (30, 6)


def test_means_match_the_summary_with_unequal_subjects():
    rows = make_score_rows(a=BASELINE, b=BASELINE + GAINS)
    rows = [replace(row, subject=min(row.case, "2")) for row in rows]
    summary = summarise_rows(rows, "ab", ["a"])
    (comparison,) = select_metric(summary.comparisons)
    assert comparison.change == summary.headline[1].dice_change and comparison.subjects == 3
    assert select_metric(summary.statistics)[1].mean == summary.headline[1].dice


def test_distance_change_is_scale_equivariant_and_worse_when_higher():
    small, large = (
        select_metric(
            compare_models(ScoreTable.from_rows(make_score_rows("hd95", a=a, b=b))), "hd95"
        )[0]
        for a, b in np.multiply.outer([1, 100], [[1, 2, 3, 4], [2, 4, 7, 3]])
    )
    assert (small.change, small.cases_worse) == (1.5, 3)
    assert (large.low, large.high) == pytest.approx((100 * small.low, 100 * small.high))


def test_removing_a_false_positive_improves_every_metric():
    rows = make_rows("healthy", [1, 0], [0, 0], "a") + make_rows("healthy", [0, 0], [0, 0], "b")
    changes = {
        item.metric: item.change
        for item in compare_models(ScoreTable.from_rows(rows))
        if item.label is None
    }
    assert (changes["dice"], changes["nsd"], changes["lesion_f1"]) == (1, 1, 1)
    assert (changes["assd"], changes["absolute_volume_error"]) == (-2, -0.001)
    assert "recall" not in changes and "lesion_recall" not in changes


def test_roles_units_and_tolerances_are_never_mixed():
    rows = make_score_rows(site="x", a=[0.5] * 3)
    rows += [replace(r, unit="px", nsd_tolerance=1) for r in make_score_rows(site="y", a=[0.5])]
    rows += [replace(row, role="trained") for row in make_score_rows(site="z", a=[1.0])]
    totals = {
        item.metric: item
        for item in compute_statistics(ScoreTable.from_rows(rows))
        if item.site is None
    }
    assert (totals["dice"].role, totals["dice"].mean) == ("unseen", 0.5)
    assert not {"hd95", "assd", "nsd"} & totals.keys()


@pytest.mark.parametrize("sizes", [(1,) * 10, (1,) * 20, (8, 1, 1, 2, 1, 3, 1, 1)])
def test_interval_covers_the_mean_of_a_skewed_distance(sizes):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(400):
        clusters = [rng.lognormal() * rng.uniform(0.9, 1.1, size) for size in sizes]
        subjects = np.repeat(np.arange(len(sizes)), sizes)
        sample = ClusteredSample.from_values(np.concatenate(clusters), subjects)
        low, high = sample.compute_interval((0, np.inf))
        is_covered.append(low <= np.exp(0.5) <= high)
    assert np.mean(is_covered) >= 0.93
