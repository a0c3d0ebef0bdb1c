"""The paired test that decides which weights `adapt` delivers, and each site's verdict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.quality.assessment import Assessment
from siteadapt.adaptation.training.comparison import CaseChange
from siteadapt.planner.model.history import Verdict
from siteadapt.planner.reference.agreement import compute_mean_score
from siteadapt.planner.reference.reference import Reference
from siteadapt.planner.reference.settings import SETTINGS

_OBJECT_METRIC = "ap50"


@dataclass(frozen=True)
class SiteEvidence:
    """What a site's scans show about the adapted model.

    `credited_gain` is the gain in agreement up to that of correct labels. A model that the
    reference has taught can exceed that level, but only by copying the reference's errors.
    """

    is_better: bool
    is_worse: bool
    credited_gain: float

    @classmethod
    def from_changes(cls, changes: Sequence[CaseChange], reference: Reference) -> Self:
        """Test the agreement of the unlabelled scans. Labelled scans outrank them."""
        measured = [change.measured_gain for change in changes if change.measured_gain is not None]
        changes = [change for change in changes if change.measured_gain is None] or changes
        # A scan that is empty both before and after says nothing about either model.
        changes = [c for c in changes if any(c.before.volumes) or any(c.after.volumes)] or changes
        before, after, margin = _run_paired_test(changes, lambda each: each.agreement)
        confidence = compute_mean_score(change.before.reference_confidence for change in changes)
        credited = min(after, max(reference.estimate_label_agreement(confidence), before)) - before
        if measured:
            gain = float(np.mean(measured))
            return cls(gain > 0, gain < 0, credited if after - before > margin else 0)
        is_worse = after - before < -margin
        # The reference sees one foreground, and not whether instances are still separated.
        if all(_OBJECT_METRIC in change.before.estimates for change in changes):
            old, new, object_margin = _run_paired_test(
                changes, lambda each: each.estimates[_OBJECT_METRIC].value
            )
            is_worse |= new - old < -object_margin
        # If no U-Net finds what the reference finds, even after learning from it, a gain is noise.
        is_found = reference.is_corroborated(max(after, reference.corroboration or 0))
        is_better = after - before > margin and credited > 0 and is_found
        return cls(is_better and not is_worse, is_worse, credited)


def _run_paired_test(
    changes: Sequence[CaseChange], get_score: Callable[[Assessment], float]
) -> tuple[float, float, float]:
    """Return the mean score over subjects before and after, and the margin of their difference."""
    subjects = group_by(changes, lambda change: change.subject).values()
    before, after = np.transpose(
        [np.mean([(get_score(c.before), get_score(c.after)) for c in s], axis=0) for s in subjects]
    )
    gains = after - before
    variance = (np.square(gains - gains.mean()).sum() + SETTINGS.prior_gain_std**2) / len(gains)
    margin = SETTINGS.test_z_score * math.sqrt(variance / len(gains))
    return float(before.mean()), float(after.mean()), margin


def is_adapted_better(changes: Sequence[CaseChange], reference: Reference) -> bool:
    """Return whether the adapted model is better at one site, and worse at none."""
    sites = group_by(changes, lambda change: change.case.site).values()
    evidence = [SiteEvidence.from_changes(site, reference) for site in sites]
    return any(each.is_better for each in evidence) and not any(each.is_worse for each in evidence)


def judge_site(
    changes: Sequence[CaseChange],
    reference: Reference | None,
    corroboration: float | None,
    is_delivered: bool,
) -> Verdict:
    """Return the verdict on the delivered model at one site.

    `corroboration` is the source U-Net's agreement with `reference` before adaptation.
    """
    if reference is None or not reference.is_independent:
        return "uncertain" if is_delivered else "unchanged"
    if corroboration is None:
        corroboration = float(np.mean([change.before.agreement for change in changes]))
    # A label settles which of two interpretations is right.
    has_label = any(change.measured_gain is not None for change in changes)
    if not (has_label or reference.is_corroborated(corroboration)):
        return "uncertain"
    evidence = SiteEvidence.from_changes(changes, reference)
    # Near the source's Dice, agreement can still rise while the estimate cannot.
    gains = [(c.after.dice or 0) - (c.before.dice or 0) for c in changes]
    gain = min(evidence.credited_gain, float(np.mean(gains)))
    if is_delivered and evidence.is_better and gain >= SETTINGS.min_helped_gain:
        return "helped"
    return "uncertain" if is_delivered and evidence.is_worse else "unchanged"
