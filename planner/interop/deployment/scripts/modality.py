"""Converting CT for a model of another modality, and another modality for a model of CT."""

import warnings

import numpy as np

from .geometry import Array, Settings

_SAMPLE_VOXELS = 2**18
_PERCENTILE_SAMPLE_COUNT = 2**13
_MAX_PADDING_HU = -1500
_MAX_CROP_EXTENT = 130  # mm; a wider field of view includes fat or air


def convert_modality(array: Array, spacing: Array, windows: Settings) -> Array:
    """Return a single-channel volume in the model's range. `windows` has one entry at most.

    CT is clipped to "for_ct", and another modality is stretched over "for_non_ct".
    """
    if not windows:
        return array
    step = max(1, round((array.size / _SAMPLE_VOXELS) ** (1 / 3)))
    values = array[0, ::step, ::step, ::step].ravel()
    if "for_ct" in windows:
        return array.clip(*windows["for_ct"]) if _has_air_and_tissue(values) else array
    samples = np.random.default_rng(0).choice(values, _PERCENTILE_SAMPLE_COUNT)
    if _may_be_hounsfield(values, samples, (spacing * array.shape[1:]).max()):
        return array
    below, tissue, above = (_get_fraction(samples, low, low + 300) for low in (600, 900, 1200))
    if samples.max() <= 255 or tissue > max(0.1, 1.5 * below, 4 * above):
        raise ValueError("The image looks like windowed or shifted CT; give it in Hounsfield units")
    warnings.warn("The image is not CT, so it is normalised by its own range", stacklevel=2)
    robust_range = np.percentile(samples, [0.5, 99.5])
    return np.interp(array, robust_range, windows["for_non_ct"]).astype(np.float32)


def _get_fraction(values: Array, low: float, high: float) -> float:
    return float(np.mean((values >= low) & (values <= high)))


def _has_air_and_tissue(values: Array) -> bool:
    air, tissue = _get_fraction(values, -1100, -800), _get_fraction(values, -200, 200)
    return air > 0.005 and tissue > 0.02 and _get_fraction(values, -1450, -1150) < 0.02 * air


def _may_be_hounsfield(values: Array, samples: Array, extent: float) -> bool:
    """Return whether there is fat or air, or else the narrow peak of a crop of soft tissue."""
    values, samples = values[values > _MAX_PADDING_HU], samples[samples > _MAX_PADDING_HU]
    if not samples.any() or np.percentile(samples, 90) > 4000:
        return False
    low, high = values.min(), values.max()
    if high - low >= 30 and (low <= -30 or high <= 200):
        return True
    if (low >= 0 and high == 255) or _get_fraction(samples, 900, 1200) > 0.1:
        return False
    tissue = np.sort(samples[samples != 0])
    counts = np.searchsorted(tissue, tissue + 60) - np.arange(len(tissue))  # within 60 HU
    start, count = counts.argmax(), counts.max()
    is_isolated = extent <= _MAX_CROP_EXTENT and np.append(counts, 0)[start + count] < 0.3 * count
    is_peak = count >= (0.25 if is_isolated else 0.65) * len(tissue)
    return bool(is_peak and 20 <= tissue[start + count // 2] <= 400)
