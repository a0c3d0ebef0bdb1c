"""The encoder features and Dice scores of one case."""

from dataclasses import replace

import numpy as np

from siteadapt.adaptation.embedding.points import EncodedCase
from siteadapt.adaptation.evaluation.measure import get_scorer_type
from siteadapt.adaptation.quality.assessor import Assessor
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.loading import LoadedCase
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.metrics.overlap import compute_structure_dice
from siteadapt.planner.model.model import Model
from siteadapt.planner.runtime.errors import InputError


def encode_case(loaded: LoadedCase, predictor: Predictor) -> EncodedCase:
    name = str(loaded.case.images[0])
    features = predictor.extract_features(loaded.image, name)
    if not np.isfinite(features).all():
        raise InputError(name, "gives features that are not finite", "Check its intensities")
    return EncodedCase(features)


def add_dice_scores(
    encoded: EncodedCase,
    loaded: LoadedCase,
    model: Model,
    predictor: Predictor,
    assessor: Assessor,
    data_labels: Labels | None,
) -> EncodedCase:
    """Add the estimated Dice, and the measured one if the case has a label with foreground."""
    name = str(loaded.case.images[0])
    mask = predictor.predict_mask(loaded.image, name)
    assessment = assessor.assess_mask(loaded.image, mask, name)
    encoded = replace(encoded, estimated_dice=assessment.dice)
    if loaded.label is None:
        return encoded
    labels = replace(model.labels, ignore=data_labels.ignore) if data_labels else model.labels
    prediction, reference = (
        get_scorer_type(labels).encode_mask(scan, labels, is_reference=True)[0].array[0]
        for scan in (mask, loaded.label)
    )
    dice = compute_structure_dice(prediction, reference, labels, score_false_positives=False)
    return replace(encoded, dice=float(np.mean(list(dice.values()))) if dice else None)
