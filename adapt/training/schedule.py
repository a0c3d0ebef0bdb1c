"""Dividing an adaptation's work, and choosing the target scans that teach and that validate.

Work is in the unit of `planning.budget`. It follows from the stored plans, so a resumed run
makes the same choices.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, zip_longest

import numpy as np

from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.training.inputs import AdaptationCase
from siteadapt.planner.inference.sliding_window import count_tiles, list_flip_axes
from siteadapt.planner.model.model import Model
from siteadapt.planner.planning.budget import compute_patch_work
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.reference.inference import estimate_encoding_work
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.time_budget import BLEND_HEAD_WORK_RATIOS, TILES_PER_TRAINED_PATCH

MIN_SCANS_PER_SITE = 3

_MAX_VALIDATION_SCANS_PER_SITE = 24
_MIN_SUBJECTS_TO_WITHHOLD = 16  # at a smaller site, every scan is needed for teaching
_WITHHELD_SUBJECT_INTERVAL = 4


@dataclass(frozen=True)
class TargetSite:
    """A site's cases in a fixed random order. With enough subjects, none teaches and validates."""

    teaching: Sequence[AdaptationCase]
    validation: Sequence[AdaptationCase]
    labelled: Sequence[AdaptationCase]


def split_target(cases: Sequence[AdaptationCase], is_cross_fitted: bool) -> list[TargetSite]:
    """Group `cases` by site. A head that `is_cross_fitted` never validates its own subjects."""
    sites = []
    for _, site in sorted(group_by(cases, lambda case: case.record.case.site).items()):
        shuffled = sorted(site, key=lambda case: compute_digest(case.record.content_hash))
        unlabelled = [case for case in shuffled if not case.label_hash]
        subjects = list(dict.fromkeys(case.record.subject for case in unlabelled))
        withheld = set()
        if len(subjects) >= _MIN_SUBJECTS_TO_WITHHOLD:
            withheld = set(subjects[1::_WITHHELD_SUBJECT_INTERVAL])
        elif is_cross_fitted:
            withheld = set(subjects[1::2])
        teaching = [case for case in unlabelled if case.record.subject not in withheld]
        validation = [case for case in unlabelled if case.record.subject in withheld]
        labelled = [case for case in shuffled if case.label_hash]
        sites.append(TargetSite(teaching, validation or teaching, labelled))
    return sites


def compute_training_work(plan: Plan) -> float:
    """Return the work of adapting one network, with a labelled and an unlabelled batch a step."""
    return 2 * plan.training.steps * plan.training.batch * compute_patch_work(plan)


def compute_blend_work_ratio(model: Model) -> float:
    """Return the work of the blend's head, as a fraction of the work of training the U-Net.

    It grows with the odds of the reference's weight, so that the better network gets more time.
    """
    if model.labels.instances:
        return 0.0
    weight = model.reference.weight if model.reference else 0.5
    minimum, maximum = BLEND_HEAD_WORK_RATIOS
    return min(max(minimum * weight / (1 - weight), minimum), maximum)


def list_comparison_work(
    sites: Sequence[TargetSite], model: Model, cases: Sequence[AdaptationCase]
) -> list[float]:
    """Return the approximate work of comparing two such models on each of `cases`."""
    encoded = {case for site in sites for case in site.teaching}
    return [
        _compute_prediction_work(model, case)
        + (case not in encoded) * estimate_encoding_work(model.reference, case.record.is_volumetric)
        for case in cases
    ]


def _compute_prediction_work(model: Model, case: AdaptationCase) -> float:
    """Return the approximate work of predicting and assessing `case` with two such models."""
    work = 0.0
    for stage in model.stages:
        plan, record = stage.plan, case.record
        # The scan's own axes are not known here, so they are paired with the plan's by spacing.
        order = (
            np.argsort(record.spacing, kind="stable")[::-1] if record.is_volumetric else [0, 1, 2]
        )
        extents = np.multiply(record.shape, record.spacing)[order]
        spacing = (record.spacing[order[0]], *plan.preprocessing.spacing)[-3:]
        tile_count = count_tiles(np.ceil(extents / spacing).astype(int).tolist(), plan)
        pass_count = 2 * len(stage.folds) * len(list_flip_axes(plan)) + 1
        work += pass_count * tile_count * compute_patch_work(plan) / TILES_PER_TRAINED_PATCH
    return work


def select_validation_cases(
    sites: Sequence[TargetSite], model: Model, work: float = math.inf
) -> list[AdaptationCase]:
    """Return a few labelled cases of each site, and as many unlabelled ones as `work` allows."""
    labelled = [case for site in sites for case in site.labelled[:MIN_SCANS_PER_SITE]]
    rounds = zip_longest(*(site.validation[:_MAX_VALIDATION_SCANS_PER_SITE] for site in sites))
    unlabelled = [case for case in chain(*rounds) if case]
    totals = accumulate(list_comparison_work(sites, model, unlabelled))
    min_count = sum(len(site.validation[:MIN_SCANS_PER_SITE]) for site in sites)
    return labelled + unlabelled[: max(min_count, sum(total <= work for total in totals))]
