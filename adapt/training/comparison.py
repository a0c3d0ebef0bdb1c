"""Comparing the original and the adapted model on target scans."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from siteadapt.adaptation.quality.assessment import Assessment
from siteadapt.adaptation.quality.assessor import Assessor
from siteadapt.adaptation.reports.overlays import (
    CaseImages,
    encode_classes,
    get_channel_names,
    render_change,
)
from siteadapt.adaptation.training.inputs import AdaptationCase
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.model.model import Model
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.runtime.progress import track_progress
from siteadapt.planner.tasks.task import make_task


@dataclass(frozen=True)
class CaseChange:
    """The assessments of one case's masks before and after adaptation.

    `measured_gain` is the change in Dice or mean AP, if the case has a label that may be opened.
    `difference` is the fraction of the masks' union in which they differ. `images` show both masks.
    """

    case: Case
    subject: str
    before: Assessment
    after: Assessment
    measured_gain: float | None
    difference: float
    images: CaseImages


def compare_models(
    before: Model, after: Model, cases: Sequence[AdaptationCase], device: Device
) -> list[CaseChange]:
    """Predict and assess each of `cases` with both models."""
    predictors = [Predictor([model], device) for model in (before, after)]
    assessors = list(map(Assessor, (before, after), predictors))
    changes = []
    for case in track_progress(cases, "Comparing"):
        record = case.record
        loaded = load_case(record.case, with_label=bool(case.label_hash))
        image, name = loaded.image, str(record.case.images[0])
        masks = [predictor.predict_mask(image, name) for predictor in predictors]
        original, adapted = (
            assessor.assess_mask(image, mask, name)
            for assessor, mask in zip(assessors, masks, strict=True)
        )
        gain = None
        # A mask that a reviewer accepted unchanged would favour the model that drew it.
        if loaded.label and not loaded.label.is_unedited_output:
            gain = _measure_gain(masks, loaded.label, before)
        difference, images = _compare_masks(image, masks, before.labels, record.case)
        changes.append(
            CaseChange(record.case, record.subject, original, adapted, gain, difference, images)
        )
    return changes


def _measure_gain(masks: Sequence[Scan], label: Scan, model: Model) -> float:
    labels = model.labels
    task = make_task(model.members[0].plan, labels)
    expected, *predicted = (
        torch.from_numpy(labels.encode_mask(s.array[0])) for s in (label, *masks)
    )
    before, after = (task.compute_scores(classes, expected) for classes in predicted)
    # There are no scores where a mask and its label are both empty.
    return (after or {}).get(task.tuning_metric, 1) - (before or {}).get(task.tuning_metric, 1)


def _compare_masks(
    image: Scan, masks: Sequence[Scan], labels: Labels, case: Case
) -> tuple[float, CaseImages]:
    """Return the `difference` and the `images` of a `CaseChange`."""
    before, after = (encode_classes(mask, labels) for mask in masks)
    old, new = (mask.array > 0 if labels.instances else mask.array for mask in (before, after))
    fraction = np.count_nonzero(old != new) / (np.count_nonzero(old | new) or 1)
    return float(fraction), render_change(image, before, after, labels, get_channel_names(case))
