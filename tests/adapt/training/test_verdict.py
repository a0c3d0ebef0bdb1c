from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from siteadapt.adaptation.quality.assessment import Assessment, Estimate
from siteadapt.adaptation.training.comparison import CaseChange
from siteadapt.adaptation.training.guard import describe_guard_intervention
from siteadapt.adaptation.training.verdict import is_adapted_better, judge_site
from siteadapt.planner.data.case import Case
from siteadapt.planner.reference.reference import HoldoutScores, Reference

REFERENCE = Reference("mind", None, {}, holdout=HoldoutScores(0.8, 0.8, 0.85))


def make_changes(*pairs, site="site", measured_gain=None, subject=None, confidence=0.95):
    changes = []
    for index, pair in enumerate(pairs):
        before, after = (
            Assessment(
                each,
                {"dice": Estimate(min(each, 0.78), 0, 1)},
                (),
                None,
                (1,),
                (),
                each,
                confidence,
            )
            for each in pair
        )
        case = Case(site, str(index), (), None, str(index))
        changes.append(CaseChange(case, subject or str(index), before, after, measured_gain, 0, ()))
    return changes


def test_consistent_gain_is_delivered_and_helped():
    changes = make_changes((0.4, 0.7), (0.5, 0.75), (0.3, 0.6))
    assert is_adapted_better(changes, REFERENCE)
    assert judge_site(changes, REFERENCE, 0.6, is_delivered=True) == "helped"


def test_gain_within_noise_is_not_delivered():
    changes = make_changes((0.4, 0.7), (0.7, 0.5), (0.6, 0.6))
    assert not is_adapted_better(changes, REFERENCE)
    assert judge_site(changes, REFERENCE, 0.6, is_delivered=False) == "unchanged"


def test_agreement_above_that_of_labels_is_no_evidence():
    assert not is_adapted_better(make_changes(*[(0.82, 0.95)] * 9), REFERENCE)


def test_agreement_with_an_unconfident_reference_is_no_evidence():
    pairs = [(0.5, 0.7)] * 9
    assert is_adapted_better(make_changes(*pairs), REFERENCE)
    assert not is_adapted_better(make_changes(*pairs, confidence=0.75), REFERENCE)


def test_gain_that_ends_far_from_the_reference_is_no_evidence():
    assert not is_adapted_better(make_changes(*[(0.04, 0.15)] * 9), REFERENCE)


def test_helped_needs_a_higher_estimate():
    changes = make_changes(*[(0.76, 0.9)] * 9)
    assert is_adapted_better(changes, REFERENCE)
    assert judge_site(changes, REFERENCE, 0.8, is_delivered=True) == "unchanged"


def test_scans_of_one_subject_count_once():
    pairs = [(0.5, 0.54)] * 9
    assert is_adapted_better(make_changes(*pairs), REFERENCE)
    assert not is_adapted_better(make_changes(*pairs, subject="one"), REFERENCE)


def test_loss_at_one_site_keeps_the_original():
    gain, loss = make_changes(*[(0.2, 0.8)] * 9), make_changes(*[(0.7, 0.5)] * 3, site="other")
    assert not is_adapted_better(gain + loss, REFERENCE)


@pytest.mark.parametrize("measured_gain", [-0.1, 0.1])
def test_labels_outrank_the_reference(measured_gain):
    opposed = make_changes(*[(0.5, 0.5 - 2 * measured_gain)] * 9)
    changes = opposed + make_changes((0.5, 0.5), measured_gain=measured_gain)
    assert is_adapted_better(changes, REFERENCE) == (measured_gain > 0)


def test_labels_of_one_site_do_not_outrank_a_loss_at_another():
    loss = make_changes(*[(0.8, 0.1)] * 9, site="other")
    assert not is_adapted_better(loss + make_changes((0.5, 0.5), measured_gain=0.01), REFERENCE)


def test_measured_loss_forbids_helped():
    changes = make_changes(*[(0.3, 0.7)] * 9) + make_changes((0.5, 0.5), measured_gain=-0.3)
    assert judge_site(changes, REFERENCE, 0.6, is_delivered=True) == "uncertain"


def test_merged_instances_outweigh_a_better_foreground():
    changes = [
        replace(
            change,
            before=replace(change.before, estimates={"ap50": Estimate(0.7, 0, 1)}),
            after=replace(change.after, estimates={"ap50": Estimate(0.3, 0, 1)}),
        )
        for change in make_changes(*[(0.5, 0.7)] * 9)
    ]
    assert not is_adapted_better(changes, REFERENCE)


def test_helped_needs_an_independent_and_corroborated_reference():
    changes = make_changes(*[(0.1, 0.7)] * 9)
    assert judge_site(changes, REFERENCE, 0.15, is_delivered=True) == "uncertain"
    assert judge_site(changes, replace(REFERENCE, is_independent=False), 0.7, True) == "uncertain"


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=9))
def test_helped_implies_delivery_and_a_higher_score(pairs):
    changes = make_changes(*pairs)
    if judge_site(changes, REFERENCE, 0.8, is_delivered=True) == "helped":
        assert is_adapted_better(changes, REFERENCE)
        assert sum(after - before for before, after in pairs) > 0
    assert judge_site(changes, REFERENCE, 0.8, is_delivered=False) != "helped"


def test_description_reads_both_formats():
    clause = "took the weights halfway back, because Dice at the source fell from 0.90 to 0.70"
    assert describe_guard_intervention({"guard": clause}) == clause
    for details in ({}, {"guard": None}, {"guard": "passed"}):
        assert describe_guard_intervention(details) is None
