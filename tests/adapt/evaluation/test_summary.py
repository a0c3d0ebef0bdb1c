from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from siteadapt.adaptation.evaluation.examples import choose_examples
from siteadapt.adaptation.evaluation.rows import VoxelSize, make_row
from siteadapt.adaptation.evaluation.score_table import ScoreTable
from siteadapt.adaptation.evaluation.summary import (
    AGGREGATED_METRICS,
    aggregate_metrics,
    select_headline_metrics,
)
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.metrics.structures import score_structures

LABELS = Labels((Structure("a", (1,), 1), Structure("b", (2,), 2)))
three_masks = arrays(np.uint8, (3, 4), elements=st.integers(0, 2), fill=st.nothing())


def make_rows(name, prediction, reference, model="m", role="unseen"):
    case = Case("site", name, (), None, name)
    masks = (np.array([[mask]], np.uint8) for mask in (prediction, reference))
    return [
        make_row(
            model, case, role, scores, voxel_size=VoxelSize("mm", 0.001, "mL"), has_prediction=True
        )
        for scores in score_structures(*masks, LABELS, (1, 1, 1))
    ]


def compute_headline(references, **predictions):
    rows = [
        row
        for model, masks in predictions.items()
        for index, pair in enumerate(zip(masks, references, strict=True))
        for row in make_rows(str(index), *pair, model)
    ]
    return select_headline_metrics(aggregate_metrics(ScoreTable.from_rows(rows)))


@given(three_masks, three_masks.filter(np.any), st.integers(0, 2), st.sets(st.integers(1, 2)))
def test_missed_structure_never_improves_mean(predictions, references, case, erased):
    emptied = predictions.copy()
    emptied[case][np.isin(emptied[case], list(erased & set(references[case])))] = 0
    before, after = compute_headline(references, before=predictions, after=emptied)
    assert before.cases == after.cases
    for metric in AGGREGATED_METRICS:
        gain = getattr(after, metric) - getattr(before, metric)
        assert gain >= 0 if metric == "hd95" else gain <= 0


@given(three_masks, three_masks.filter(np.any), three_masks)
def test_removing_false_positives_never_lowers_dice(predictions, references, others):
    cleaned = [mask * np.isin(mask, references[index]) for index, mask in enumerate(predictions)]
    before, after, other = compute_headline(references, a=predictions, b=cleaned, c=others)
    assert after.dice >= before.dice and after.dice_change >= 0 and after.cases_worse == 0
    assert before.paired_cases == after.paired_cases == other.paired_cases
    (alone,) = compute_headline(references, b=cleaned)
    assert (alone.cases, alone.dice, alone.hd95) == (after.cases, after.dice, after.hd95)


def test_paired_change_counts_false_positives_on_healthy_cases():
    references, noisy = [[1, 0], [0, 0], [0, 0]], [[1, 0], [1, 0], [0, 0]]
    first, second = compute_headline(references, noisy=noisy, exact=references)
    assert (first.dice, first.cases, second.dice, second.cases) == (0.5, 2, 1, 1)
    assert (second.dice_change, second.cases_worse, second.paired_cases) == (0.5, 0, 2)
    _, second = compute_headline(references, exact=references, noisy=noisy)
    assert (second.dice_change, second.cases_worse) == (-0.5, 1)


def test_false_positive_structure_lowers_a_diseased_case():
    (metrics,) = compute_headline([[1, 0]], model=[[1, 2]])
    assert (metrics.dice, metrics.precision, metrics.recall) == (0.5, 0.5, 1)


def test_false_positive_can_be_the_worst_example():
    rows = [
        row
        for model, prediction in (("noisy", [1, 0]), ("exact", [0, 0]))
        for row in make_rows("ill", [1, 0], [1, 0], model)
        + make_rows("healthy", prediction, [0, 0], model)
    ]
    worst = choose_examples(rows)[-1]
    assert (worst.case, worst.scores) == ("healthy", {"noisy": 0, "exact": None})


def test_false_positives_lower_the_headline():
    rows = make_rows("ill", [1, 0], [1, 0]) + make_rows("healthy", [1, 0], [0, 0])
    assert [(row.outcome, row.dice) for row in rows[2:]] == [("false_alarm", 0), ("absent", None)]
    (metrics,) = select_headline_metrics(aggregate_metrics(ScoreTable.from_rows(rows)))
    assert (metrics.cases, metrics.dice, metrics.false_alarms, metrics.absent) == (2, 0.5, 1, 3)


def test_cases_have_equal_weight():
    rows = make_rows("both", [1, 2], [1, 2]) + make_rows("one", [0, 0], [1, 0])
    (metrics,) = select_headline_metrics(aggregate_metrics(ScoreTable.from_rows(rows)))
    assert (metrics.dice, metrics.missed) == (0.5, 1)


def test_mixed_units_have_no_mean_hd95():
    pixels = [replace(row, unit="px") for row in make_rows("image", [1, 0], [1, 1])]
    assert (
        select_headline_metrics(
            aggregate_metrics(ScoreTable.from_rows(make_rows("scan", [1, 0], [1, 1]) + pixels))
        )[0].hd95
        is None
    )


@pytest.mark.parametrize(
    ("roles", "expected_roles"),
    [
        (("trained", "adapted", "unseen"), ["unseen"]),
        (("trained", "adapted"), ["adapted"]),
        (("trained",), []),
    ],
)
def test_headline_uses_least_exposed_role(roles, expected_roles):
    rows = [row for role in roles for row in make_rows(role, [1, 0], [1, 0], role=role)]
    assert [
        (item.role, item.cases)
        for item in select_headline_metrics(aggregate_metrics(ScoreTable.from_rows(rows)))
    ] == [(role, 1) for role in expected_roles]


def test_examples_rank_unseen_cases():
    rows = make_rows("memorised", [1] * 6, [1] * 6, role="trained")
    for voxel_count in (2, 5, 1, 4, 3):
        rows += make_rows(str(voxel_count), [1] * voxel_count + [0] * (6 - voxel_count), [1] * 6)
    ranks = {example.rank: example.case for example in choose_examples(rows)}
    assert ranks == {"best": "5", "median": "3", "worst": "1"}
