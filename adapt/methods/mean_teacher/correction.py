"""Input corrections that may undo a domain shift, and their selection.

A site's correction is the one under which the U-Net agrees best with the reference model, or with
the site's labels if it has any.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from siteadapt.adaptation.methods.adaptation_data import ReferenceScan
from siteadapt.planner.data.labels import IGNORE_INDEX
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer, count_tiles
from siteadapt.planner.inference.zoom import predict_zoomed_logits, zoom_image
from siteadapt.planner.planning.plan import InferenceConfig, Plan
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.reference.agreement import (
    compute_agreement,
    compute_mean_score,
    sample_nearest,
)
from siteadapt.planner.reference.cleaning import find_spurious_components
from siteadapt.planner.reference.settings import SETTINGS
from siteadapt.planner.tasks.decode import compute_foreground_logits, decode_classes

_BIAS_FIELD_GRID_SIZE = 8  # along the longer side of a slice
_BACKGROUND_QUANTILE = 0.02  # the intensity that counts as zero signal
_SAMPLE_VOXEL_COUNT = 2**16
_PROBE_SCAN_RANGE = (3, 8)
_MAX_PROBE_PATCHES = 3  # along each side of a 2D image; a larger one is cropped
_ZOOM_STEP = math.sqrt(2)
_ZOOM_EXPONENTS = range(-4, 4)
_CONSISTENCY_TILE_COUNT = 4


def _correct_bias_field(image: Tensor) -> Tensor:
    """Divide by the low-frequency intensity, such as a receive coil's or a lamp's bias field."""
    sample = image.flatten(1)[:, :: max(1, image[0].numel() // _SAMPLE_VOXEL_COUNT) | 1]
    signal = (image - sample.quantile(_BACKGROUND_QUANTILE, dim=1).view(-1, 1, 1, 1)).clamp_(min=0)
    plane = image.shape[2:]
    rows, columns = (max(1, round(_BIAS_FIELD_GRID_SIZE * side / max(plane))) for side in plane)
    bias_field = functional.adaptive_avg_pool2d(signal, (rows, columns))
    bias_field += 0.2 * bias_field.mean((1, 2, 3), keepdim=True) + 1e-6  # keeps air dark
    return signal.div_(functional.interpolate(bias_field, plane, mode="bilinear"))


def _convert_to_greyscale(image: Tensor) -> Tensor:
    return image.mean(0, keepdim=True).repeat(len(image), 1, 1, 1)


def _compute_moments(channel: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of `channel` within `mask`."""
    voxel_count = mask.count_nonzero().clamp(min=1)
    mean = (channel * mask).sum() / voxel_count
    return mean, ((channel - mean) * mask).norm() / voxel_count.sqrt()


GREYSCALE_TRANSFORM = "greyscale"
INTENSITY_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    GREYSCALE_TRANSFORM: _convert_to_greyscale,
    "inverted": torch.neg,
    "bias-field correction": _correct_bias_field,
}


@dataclass(frozen=True)
class Correction:
    """`intensity_transforms` are keys of `INTENSITY_TRANSFORMS`. `zoom` scales in-plane."""

    intensity_transforms: frozenset[str] = frozenset()
    zoom: float = 1.0

    def __bool__(self) -> bool:
        return bool(self.intensity_transforms) or self.zoom != 1

    def __str__(self) -> str:
        parts = [name for name in INTENSITY_TRANSFORMS if name in self.intensity_transforms]
        if self.zoom != 1:
            parts.append(f"zoom {self.zoom:.2g}")
        return ", ".join(parts) or "none"

    def apply_intensity_transforms(self, image: Tensor) -> Tensor:
        """Return the transformed `image`, with its original moments. Masked voxels stay zero."""
        if not self.intensity_transforms:
            return image
        nonzero_mask = image != 0
        moments = [_compute_moments(*pair) for pair in zip(image, nonzero_mask, strict=True)]
        for name, transform in INTENSITY_TRANSFORMS.items():
            image = transform(image) if name in self.intensity_transforms else image
        for channel, mask, (mean, std) in zip(image, nonzero_mask, moments, strict=True):
            new_mean, new_std = _compute_moments(channel, mask)
            channel.sub_(new_mean).mul_(std / (new_std + 1e-8)).add_(mean).mul_(mask)
        return image

    def predict_logits(
        self, inferer: SlidingWindowInferer, image: Tensor, prior: Tensor | None
    ) -> Iterator[Tensor]:
        return predict_zoomed_logits(
            inferer, self.apply_intensity_transforms(image), prior, self.zoom
        )


NO_CORRECTION = Correction()


@dataclass(frozen=True)
class AgreementProbe:
    """Measures a U-Net's agreement with the reference on `scans`, in tiles without overlap."""

    scans: Sequence[ReferenceScan]
    profile: SourceProfile | None

    def limit_tiles(self, tile_budget: float, plan: Plan) -> "AgreementProbe":
        """Return a probe with as many scans as about `tile_budget` tiles cover."""
        plan = replace(plan, inference=InferenceConfig(overlap=0))
        tile_count = count_tiles(self.scans[0].volume.shape, plan)
        if self.scans[0].volume.shape[0] == 1:
            tile_count = min(tile_count, _MAX_PROBE_PATCHES**2)
        count = int(np.clip(tile_budget / tile_count, *_PROBE_SCAN_RANGE))
        return replace(self, scans=self.scans[:count])

    def limit_seconds(self, seconds: float, inferer: SlidingWindowInferer) -> "AgreementProbe":
        """Return a probe that takes about `seconds` at most, estimated by timing one scan."""
        min_count = _PROBE_SCAN_RANGE[0]
        if math.isinf(seconds) or len(self.scans) <= min_count:
            return self
        start_time = time.perf_counter()
        replace(self, scans=self.scans[:1]).compute_agreement(inferer)
        count = int(seconds / (time.perf_counter() - start_time))
        return replace(self, scans=self.scans[: max(min_count, count)])

    def compute_agreement(
        self, inferer: SlidingWindowInferer, correction: Correction = NO_CORRECTION
    ) -> float:
        """Return the mean agreement, without the components that a pseudo-label would lose."""
        inferer = replace(inferer, plan=replace(inferer.plan, inference=InferenceConfig(overlap=0)))
        return compute_mean_score(self._measure_scan(inferer, correction, s) for s in self.scans)

    def _measure_scan(
        self, inferer: SlidingWindowInferer, correction: Correction, scan: ReferenceScan
    ) -> float | None:
        volume, logits, labels = scan.volume, scan.logits, inferer.labels
        image = correction.apply_intensity_transforms(volume.read_image())
        prior = volume.read_prior_classes()
        label = volume.read_classes()[None] if volume.is_labelled else None
        if volume.shape[0] == 1 and not (self.profile and any(self.profile.single_piece)):
            fractions = _MAX_PROBE_PATCHES * np.divide(inferer.plan.patch[-2:], volume.shape[1:])
            fractions = np.minimum(1, fractions / min(1, correction.zoom))
            image, logits = _crop_centre(image, fractions), _crop_centre(logits, fractions)
            label = None if label is None else _crop_centre(label, fractions)
        slabs = predict_zoomed_logits(inferer, image, prior, correction.zoom)
        classes = torch.cat([decode_classes(slab, labels, threshold=0) for slab in slabs])
        classes = sample_nearest(classes, logits.shape[1:])
        if self.profile:
            spacing = volume.spacing * volume.shape / classes.shape
            spacing[1:] *= correction.zoom
            support = compute_foreground_logits(logits, labels).sigmoid().numpy()
            classes[
                find_spurious_components(classes.numpy(), support, spacing, labels, self.profile)
            ] = 0
        if label is not None:
            classes[sample_nearest(label[0], classes.shape) == IGNORE_INDEX] = IGNORE_INDEX
        agreement = compute_agreement(classes, logits, labels)
        if agreement and inferer.task.can_detect_scale:
            zoomed = zoom_image(image, correction.zoom)
            tiles = list(inferer.sample_tile_logits(zoomed, prior, _CONSISTENCY_TILE_COUNT))
            agreement *= inferer.task.compute_output_consistency(tiles)
        return agreement


def _crop_centre(image: Tensor, fractions: Sequence[float]) -> Tensor:
    margins = (int(side * (1 - f) / 2) for side, f in zip(image.shape[2:], fractions, strict=True))
    return image[..., *(slice(margin, -margin or None) for margin in margins)]


def choose_correction(
    inferer: SlidingWindowInferer,
    probe: AgreementProbe,
    tile_budget: float,
    max_seconds: float = math.inf,
) -> tuple[Correction, float]:
    """Search greedily for the correction with the highest agreement, and return both."""
    plan = inferer.plan
    schemes = [scheme.scheme for scheme in plan.preprocessing.normalisation]
    # The other schemes keep values in a fixed range.
    names = list(INTENSITY_TRANSFORMS) if set(schemes) <= {"zscore", "ct"} else []
    if names and (len(schemes), plan.ndim) != (3, 2):
        names.remove(GREYSCALE_TRANSFORM)
    can_zoom = _is_scale_unknown(plan, probe)
    candidate_count = 1 + len(names) + can_zoom * (len(names) + len(_ZOOM_EXPONENTS))
    probe = probe.limit_tiles(tile_budget / candidate_count, plan)
    probe = probe.limit_seconds(max_seconds / candidate_count, inferer)

    @cache
    def compute_agreement(correction: Correction) -> float:
        return probe.compute_agreement(inferer, correction)

    def compute_merit(correction: Correction) -> float:
        transform_count = len(correction.intensity_transforms) + (correction.zoom != 1)
        return compute_agreement(correction) - SETTINGS.min_correction_gain * transform_count

    def toggle_best_transform(start: Correction) -> Correction:
        toggled = (start.intensity_transforms ^ {name} for name in names)
        return max([start, *(Correction(each, start.zoom) for each in toggled)], key=compute_merit)

    best = toggle_best_transform(NO_CORRECTION)
    if can_zoom:
        best = _choose_zoom(best, compute_merit)
    if best:
        best = toggle_best_transform(best)
    return best, compute_agreement(best)


def choose_scan_zoom(
    inferer: SlidingWindowInferer, probe: AgreementProbe, correction: Correction
) -> Correction:
    """Return the site's `correction` with the best zoom for the one scan of `probe`."""
    if not _is_scale_unknown(inferer.plan, probe):
        return correction
    return _choose_zoom(correction, cache(lambda each: probe.compute_agreement(inferer, each)))


def _choose_zoom(start: Correction, compute_merit: Callable[[Correction], float]) -> Correction:
    """Try every reduction. Enlargements cost more, so they are tried only while they improve."""
    best = start
    for exponent in _ZOOM_EXPONENTS:
        if best.zoom < _ZOOM_STEP ** (exponent - 1) and exponent > 0:
            break
        best = max(best, replace(start, zoom=_ZOOM_STEP**exponent), key=compute_merit)
    return best


def _is_scale_unknown(plan: Plan, probe: AgreementProbe) -> bool:
    """Return whether a zoom may be needed. Only a 3D header's spacing is reliable."""
    is_2d = all(scan.volume.shape[0] == 1 for scan in probe.scans)
    is_unscaled = is_2d or (probe.profile is not None and probe.profile.spacing is None)
    return is_unscaled and plan.configuration != "3d_cascade_fullres"
