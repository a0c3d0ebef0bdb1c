"""Detecting Hounsfield units, and intensities whose unit differs from the training scans'."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Self

import numpy as np

from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.planning.plan import NormalisationScheme
from siteadapt.planner.runtime.errors import InputError

ValueRange = tuple[float, float]

SOFT_TISSUE_WINDOW = (-160, 240)  # HU

_SAMPLE_VOXELS = 2**18
_PERCENTILE_SAMPLE_COUNT = 2**13
_MAX_PADDING_HU = -1500  # scanners fill the corners outside their field of view with -2000 or less
_MIN_SOFT_TISSUE_HU = -30
_TISSUE_PEAK_WIDTH = 60  # HU
_MAX_CROP_EXTENT = 130  # mm; a wider field of view includes fat or air
_MAX_RANGE_RATIO = 20  # of a scan's 99th percentile to the training scans' maximum
_MIN_RANGE_RATIO = 0.01  # of a scan's maximum to the training scans'

_NNUNET_SCHEMES: dict[str, NormalisationScheme] = {
    "ct": "ct",
    "zscore": "zscore",
    "nonorm": "none",
    "rescale_to_0_1": "rescale",
    "rgb_to_0_1": "rgb",
}
_CT_WORD = re.compile(r"(ce|nc|ne|nce|ld|hr|md|de|c|p)?ct(a|v|u|pa|ac|ca)?|hu|hounsfield")
_NON_CT_WORDS = {"pet", "pt", "suv", "spect", "mr", "mri", "mask", "seg", "label", "dose"}


@dataclass(frozen=True)
class ChannelSummary:
    """Statistics of one channel of one scan.

    `interdecile_range` is the 10th and 90th percentile of the non-zero voxels. `is_hounsfield`
    requires air and tissue, whereas `may_be_hounsfield` also holds for cropped and clipped scans.
    `has_fat_or_air` means that at least 1% of the voxels are below soft tissue in Hounsfield units.
    `robust_range` is the 0.5th and 99.5th percentile.
    """

    minimum: float
    maximum: float
    percentile_99: float
    interdecile_range: ValueRange
    is_integer: bool
    is_hounsfield: bool
    may_be_hounsfield: bool
    has_fat_or_air: bool
    robust_range: ValueRange
    may_be_rescaled_ct: bool

    @classmethod
    def from_channel(cls, channel: Array, extent: float) -> Self:
        """Summarise `channel`. `extent` is the scan's longest side in millimetres."""
        step = max(1, round((channel.size / _SAMPLE_VOXELS) ** (1 / channel.ndim)))
        values = channel[(slice(None, None, step),) * channel.ndim].ravel()
        samples = np.random.default_rng(0).choice(values, _PERCENTILE_SAMPLE_COUNT)
        low, high = np.percentile(samples[samples != 0] if samples.any() else 0, [10, 90]).tolist()
        return cls(
            minimum=float(channel.min()),
            maximum=float(channel.max()),
            percentile_99=float(np.percentile(samples, 99)),
            interdecile_range=(low, high),
            is_integer=bool((samples == np.rint(samples)).all()),
            is_hounsfield=_has_air_and_tissue(values),
            may_be_hounsfield=_may_be_hounsfield(values, samples, extent),
            has_fat_or_air=bool(np.mean(samples < _MIN_SOFT_TISSUE_HU) >= 0.01),
            robust_range=tuple(np.percentile(samples, [0.5, 99.5]).tolist()),
            may_be_rescaled_ct=_may_be_rescaled_ct(samples),
        )


@dataclass(frozen=True)
class ChannelUnit:
    """The unit of one channel of a model.

    `typical_range` is the training scans' median minimum and maximum, and `clip` is the scheme's
    intensity window.
    """

    scheme: NormalisationScheme
    hounsfield: bool
    typical_range: ValueRange | None = None
    clip: ValueRange | None = None

    @property
    def is_8_bit(self) -> bool:
        return self.scheme == "rgb" and (
            self.typical_range is None or 1 < self.typical_range[1] <= 255
        )

    @property
    def is_absolute(self) -> bool:
        """Whether the network's input changes with the unit of the values."""
        return self.scheme in ("ct", "none", "rgb") and not self.is_8_bit

    def convert_modality(self, channel: Array, summary: ChannelSummary) -> Array | None:
        """Return `channel` normalised as its own modality, or None if that is the model's.

        CT for a model of another modality gets a soft tissue window. Another modality for a CT
        model is stretched over the model's window. CT in a wrong unit is left to `check_channel`.
        """
        if self.scheme == "zscore" and summary.is_hounsfield and self.is_known_as_non_ct:
            return channel.clip(*SOFT_TISSUE_WINDOW)
        is_other_modality = not (summary.may_be_hounsfield or summary.may_be_rescaled_ct)
        if self.clip and self.hounsfield and is_other_modality:
            return np.interp(channel, summary.robust_range, self.clip).astype(np.float32)
        return None

    @property
    def is_known_as_non_ct(self) -> bool:
        """Whether the training scans had neither Hounsfield units nor the values of air."""
        return not self.hounsfield and bool(self.typical_range and self.typical_range[0] > -500)

    def check_channel(self, summary: ChannelSummary, name: str, index: int | None) -> None:
        """Raise InputError for values in another unit. `index` is None for a single channel."""
        location = "" if index is None else f" in channel {index}"
        observation = f"has values from {summary.minimum:.4g} to {summary.maximum:.4g}{location}"
        typical_range = self.typical_range or self.clip
        # Without the training scans' range, a window of bone or contrast does not reveal CT.
        if self.scheme == "ct" and (
            self.hounsfield or (summary.is_hounsfield and not self.typical_range)
        ):
            if not summary.may_be_hounsfield:
                raise InputError(
                    name,
                    f"{observation}, but the model takes CT in Hounsfield units, where air is "
                    "-1000 and water 0",
                    "Export the CT with its rescale slope and intercept applied, and without a "
                    "window",
                )
        elif self.is_absolute and typical_range and self._is_out_of_range(summary, typical_range):
            raise InputError(
                name,
                f"{observation}, but the model takes values in a fixed unit, in which the training "
                f"scans range from {typical_range[0]:.4g} to {typical_range[1]:.4g}",
                "Convert it to their unit or bit depth, for example PET from Bq/ml to SUV",
            )

    def _is_out_of_range(self, summary: ChannelSummary, typical_range: ValueRange) -> bool:
        """Return whether the values are implausible for the training scans' unit.

        `clip` alone is insufficient: a scan without lesions may lie entirely below it.
        """
        clip = self.clip or typical_range
        low, high = min(typical_range[0], clip[0]), max(typical_range[1], clip[1])
        width, magnitude = high - low, max(map(abs, clip))
        if not width or summary.minimum == summary.maximum:  # a constant replaces a missing channel
            return False
        margin = (2 if self.clip and self.typical_range else 4) * width
        is_shifted = (
            summary.interdecile_range[0] > high + margin
            or summary.interdecile_range[1] < low - margin
        )
        is_too_large = summary.percentile_99 > high + _MAX_RANGE_RATIO * max(width, magnitude)
        is_too_small = max(summary.maximum, -summary.minimum) < _MIN_RANGE_RATIO * magnitude
        is_dark_8_bit = summary.is_integer and magnitude <= 255
        return is_shifted or is_too_large or (is_too_small and not is_dark_8_bit)


def summarise_channels(scan: Scan) -> tuple[ChannelSummary, ...]:
    extent = float(np.multiply(scan.spacing, scan.shape).max())
    return tuple(ChannelSummary.from_channel(channel, extent) for channel in scan.array)


def infer_channel_unit(name: str, summaries: Sequence[ChannelSummary]) -> ChannelUnit:
    """Return a channel's unit, from its name and its summary in each training scan."""

    def is_majority(flags: Iterable[bool]) -> bool:
        return bool(np.mean(list(flags)) > 0.5)

    is_named_ct = is_ct_name(name)
    hounsfield = is_majority(summary.is_hounsfield for summary in summaries) or (
        is_named_ct
        and (
            any(summary.is_hounsfield for summary in summaries)
            or is_majority(s.may_be_hounsfield and s.has_fat_or_air for s in summaries)
        )
    )
    is_ct = hounsfield or (is_named_ct and all(s.may_be_hounsfield for s in summaries))
    typical_range = (
        median_low(s.minimum for s in summaries),
        median_low(s.maximum for s in summaries),
    )
    return ChannelUnit(
        get_nnunet_scheme(name) or ("ct" if is_ct else "zscore"), hounsfield, typical_range
    )


def get_nnunet_scheme(channel_name: str) -> NormalisationScheme | None:
    """Return the scheme that nnU-Net reserves `channel_name` for, if it is such a name."""
    return _NNUNET_SCHEMES.get(channel_name.casefold())


def is_ct_name(channel_name: str) -> bool:
    """Return whether the name says CT, as `CTA`, `NCCT`, `ct_venous` and `arterialCT` do."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=CT)(?=[A-Z]?[a-z]{2})", " ", channel_name)
    words = re.findall(r"[a-z]+", separated.casefold())
    return any(map(_CT_WORD.fullmatch, words)) and _NON_CT_WORDS.isdisjoint(words)


def _has_air_and_tissue(values: Array) -> bool:
    """Return whether there is air near -1000, tissue near 0, and only padding below the air."""
    air, tissue = _get_fraction(values, -1100, -800), _get_fraction(values, -200, 200)
    return air > 0.005 and tissue > 0.02 and _get_fraction(values, -1450, -1150) < 0.02 * air


def _get_fraction(values: Array, low: float, high: float) -> float:
    return float(np.mean((values >= low) & (values <= high)))


def _may_be_rescaled_ct(samples: Array) -> bool:
    """Return whether `samples` may be CT that was windowed, normalised or lacks its intercept."""
    if samples.max() <= 255:
        return True
    # Without the intercept of -1024, soft tissue is a peak with little bone above it.
    below, tissue, above = (_get_fraction(samples, low, low + 300) for low in (600, 900, 1200))
    return tissue > max(0.1, 1.5 * below, 4 * above)


def _may_be_hounsfield(values: Array, samples: Array, extent: float) -> bool:
    """Return whether `values` are plausible for CT. `samples` is a random subset of them."""
    values, samples = values[values > _MAX_PADDING_HU], samples[samples > _MAX_PADDING_HU]
    if not samples.any() or np.percentile(samples, 90) > 4000:
        return False
    if np.ptp(values) >= 30 and (values.min() <= _MIN_SOFT_TISSUE_HU or values.max() <= 200):
        return True
    if values.min() >= 0 and values.max() == 255:  # windowed to 8 bits
        return False
    if _get_fraction(samples, 900, 1200) > 0.1:  # soft tissue without the intercept of -1024
        return False
    # No air and no fat. In a true crop, soft tissue or bone forms a narrow peak. The dark peak of
    # an MRI has a long tail.
    tissue = np.sort(samples[samples != 0])
    counts = np.searchsorted(tissue, tissue + _TISSUE_PEAK_WIDTH) - np.arange(len(tissue))
    start, count = counts.argmax(), counts.max()
    tail_count = counts[start + count] if start + count < len(tissue) else 0
    is_isolated = extent <= _MAX_CROP_EXTENT and tail_count < 0.3 * count
    min_fraction = 0.25 if is_isolated else 0.65
    return bool(20 <= tissue[start + count // 2] <= 400 and count >= min_fraction * len(tissue))
