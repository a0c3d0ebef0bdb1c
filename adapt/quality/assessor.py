"""Estimated scores and the review flag of a mask, from its quality signals."""

import logging
import math
from dataclasses import replace
from functools import cache
from itertools import pairwise, product

import numpy as np
import torch

from siteadapt.adaptation.quality import novelty
from siteadapt.adaptation.quality.assessment import Assessment, Estimate
from siteadapt.adaptation.quality.signals import (
    QualitySignals,
    SegmentedScan,
    compute_quality_signals,
    compute_reference_signals,
)
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.model.calibration import LinearCalibration
from siteadapt.planner.model.model import Model
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.reference.inference import ReferencePredictor
from siteadapt.planner.reference.reference import Reference
from siteadapt.planner.reference.settings import SETTINGS

log = logging.getLogger(__name__)

BLOCK_SIDE = 2048
_MAX_BLOCKS = 4
_REVIEW_MARGIN = 0.1
_REVIEW_THRESHOLD_RANGE = (0.6, 0.8)  # minimum and maximum
_UNCALIBRATED_REVIEW_THRESHOLD = 0.7
_MIN_PLAUSIBILITY = 0.85
_NOVELTY_THRESHOLD = 6.0  # scans of another scanner reach 5 and may still get good masks


class Assessor:
    """Assesses masks with the first member of `predictor`, which must belong to `model`."""

    def __init__(self, model: Model, predictor: Predictor) -> None:
        self._model, self._segmenter = model, predictor.first_segmenter
        self._input_spec = InputSpec.from_plan(self._segmenter.plan, model.source)
        self._reference = model.reference
        if self._reference and not self._reference.is_available():
            _warn_without_encoder()
            self._reference = None
        self._validator = self._reference and ReferencePredictor(
            self._reference, model.labels, self._segmenter.inferer.device
        )
        self._uses_own_estimate = not self._reference or (
            self._reference.is_weak and model.calibration is not None
        )

    def assess_mask(
        self, image: Scan, mask: Scan, name: str, uncertainty: Scan | None = None
    ) -> Assessment:
        """Estimate the quality of `mask`.

        `uncertainty`, if given, is filled with the percentage by which the test-time augmentations
        differ from `mask` at each voxel.
        """
        image, model = self._input_spec.conform_scan(image, name), self._model
        boxes = self._split_into_blocks(mask)
        foreground_counts = np.array(
            [np.count_nonzero(_crop_scan(mask, box).array) for box in boxes]
        )
        by_foreground = np.argsort(-foreground_counts, kind="stable")[
            : max(1, np.count_nonzero(foreground_counts))
        ]
        selected = by_foreground[:: math.ceil(len(by_foreground) / _MAX_BLOCKS)].tolist()
        block_results = {}
        for index in range(len(boxes)) if uncertainty else selected:
            box = boxes[index]
            block_uncertainty = _crop_scan(uncertainty, box) if uncertainty else None
            block_results[index] = self._measure_block(
                _crop_scan(image, box), _crop_scan(mask, box), name, block_uncertainty
            )
        weights = np.maximum(foreground_counts[selected], 1)
        signals = QualitySignals.from_blocks(
            [block_results[index][0] for index in selected], weights, foreground_counts.sum()
        )
        features = np.mean([block_results[index][1] for index in selected], axis=0)
        statistics = model.calibration and model.calibration.familiar
        novelty_score = novelty.compute_novelty(features, statistics) if statistics else None
        return self._make_assessment(signals, novelty_score, tuple(features.tolist()))

    def _split_into_blocks(self, mask: Scan) -> list[tuple[slice, ...]]:
        """Split a large 2D image of many small objects into blocks. Any other is one block."""
        profile = self._model.source
        is_scaled_as_whole = self._reference and not self._reference.geometry.pixel_size
        if mask.shape[0] > 1 or is_scaled_as_whole or profile is None or any(profile.single_piece):
            return [(slice(None), slice(None))]
        edges = (
            np.linspace(0, n, math.ceil(n / BLOCK_SIDE) + 1, dtype=int) for n in mask.shape[1:]
        )
        return list(
            product(*([slice(*ends) for ends in pairwise(axis_edges)] for axis_edges in edges))
        )

    def _measure_block(
        self, image: Scan, mask: Scan, name: str, uncertainty: Scan | None
    ) -> tuple[QualitySignals, Array]:
        inferer, model = self._segmenter.inferer, self._model
        transform, network_input, prior = self._segmenter.preprocess_scan(image, name)
        classes = transform.transform_classes(
            image.replace_array(model.labels.encode_mask(mask.array))
        )
        scan = SegmentedScan(network_input, prior, classes, np.array(transform.spacing))
        fractions = torch.zeros(classes.shape) if uncertainty else None
        own_signals = None
        if uncertainty or self._uses_own_estimate or model.labels.instances:
            own_signals = compute_quality_signals(inferer, scan, model.source, fractions)
        signals = own_signals
        if self._reference and self._validator:
            logits = self._validator.predict_scan(image, transform)
            is_blended = self._reference.blend is not None
            signals = compute_reference_signals(inferer, scan, model.source, logits, is_blended)
            if own_signals and self._uses_own_estimate:
                signals = replace(signals, raw_scores=own_signals.raw_scores)
            elif own_signals:
                signals = signals.add_object_scores(own_signals)
        assert signals is not None
        if uncertainty and fractions is not None:
            transform.get_cropped_view(uncertainty)[:] = (
                transform.inverse_resizer.resize_linear(100 * fractions[None]).round().numpy()
            )
        return signals, inferer.extract_features(
            network_input, prior, novelty.FEATURE_PATCH_COUNT
        ).mean(0).numpy()

    def _make_assessment(
        self, signals: QualitySignals, novelty_score: float | None, features: tuple[float, ...]
    ) -> Assessment:
        raw, model = signals.raw_scores, self._model
        calibrations = dict(model.calibration.lines) if model.calibration else {}
        if self._reference and not self._uses_own_estimate:
            calibrations["dice"] = _calibrate_agreement(self._reference, raw["dice"])
        estimates = {
            m: Estimate.from_standard_error(calibration(raw[m]), calibration.error)
            for m, calibration in calibrations.items()
        }
        disagreement = (
            "disagrees with the reference model" if self._reference else "unstable between views"
        )
        is_low = [
            estimates[metric].value
            < np.clip(calibration.typical - _REVIEW_MARGIN, *_REVIEW_THRESHOLD_RANGE)
            for metric, calibration in calibrations.items()
        ]
        is_poor = any(is_low) if calibrations else raw["dice"] < _UNCALIBRATED_REVIEW_THRESHOLD
        conditions = {
            "unlike the scans that the model knows": (novelty_score or 0) > _NOVELTY_THRESHOLD,
            "unusual volume": is_poor and signals.volume_plausibility < _MIN_PLAUSIBILITY,
            "in several pieces": is_poor and signals.shape_plausibility < _MIN_PLAUSIBILITY,
            disagreement: is_poor
            and signals.agreement
            <= max(_MIN_PLAUSIBILITY, min(signals.volume_plausibility, signals.shape_plausibility)),
        }
        reasons = [reason for reason, applies in conditions.items() if applies]
        if is_poor and not reasons:
            reasons = ["low estimate"]
        if not any(signals.volumes):
            reasons = ["empty mask"]
        quality = raw["dice"] if self._reference else float(np.mean(list(raw.values())))
        return Assessment(
            quality,
            estimates,
            tuple(reasons),
            novelty_score,
            signals.volumes,
            features,
            signals.agreement,
            signals.reference_confidence,
        )


def _calibrate_agreement(reference: Reference, agreement: float) -> LinearCalibration:
    """Return the line from agreement to Dice, with the error that it has at `agreement`.

    Correct labels do not agree fully with the reference, and are scored as the source model was.
    """
    holdout = reference.holdout
    typical = max(holdout.network_dice, holdout.reference_dice) if holdout else 1.0
    slope = 1.0
    if holdout:
        ratio = np.clip(typical / max(holdout.label_agreement, 1e-6), *SETTINGS.estimate_slopes)
        slope = min(float(ratio), max(typical, agreement) / max(agreement, 1e-6))
    constant_error, error_slope = SETTINGS.estimate_error
    error = constant_error + error_slope * (1 - slope * agreement)
    corroboration = reference.corroboration
    is_confirmed = corroboration is None or reference.is_corroborated(corroboration)
    if not (reference.is_independent and is_confirmed):
        error *= SETTINGS.unconfirmed_error_factor
    return LinearCalibration(slope, 0, error, typical)


@cache
def _warn_without_encoder() -> None:
    log.warning(
        "The encoder of the model's reference is not available, so masks are assessed by the "
        "model itself, which is less reliable. See `siteadapt download-encoder`."
    )


def assess_case(case: Case, model: Model, predictor: Predictor) -> Assessment:
    """Load the image of `case`, predict its mask, and assess it. No label is opened."""
    image, name = load_case(case, with_label=False).image, str(case.images[0])
    return Assessor(model, predictor).assess_mask(image, predictor.predict_mask(image, name), name)


def _crop_scan(scan: Scan, box: tuple[slice, ...]) -> Scan:
    return scan.replace_array(scan.array[..., box[0], box[1]])
