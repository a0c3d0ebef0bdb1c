"""Validating a scan against a model's input, and converting it to the model's units."""

import logging
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from siteadapt.planner.data.fit import conform_image
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.planning.image_statistics import ImageStatistics
from siteadapt.planner.planning.intensity_units import ChannelUnit, summarise_channels
from siteadapt.planner.planning.length_units import SpacingMetadata, check_spacing, convert_spacing
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.runtime.errors import InputError

log = logging.getLogger(__name__)

_CT_FOR_OTHER_WARNING = (
    "The model was not trained on CT in Hounsfield units, so such scans get a soft tissue window."
)
_OTHER_FOR_CT_WARNING = (
    "The model was trained on CT, but some scans are not in Hounsfield units. They are taken as "
    "another modality and normalised by their own range. Adapt the model to them before you rely "
    "on its masks."
)


@dataclass(frozen=True)
class InputSpec:
    """The dimensionality, channels and units that a model expects.

    `units` has an entry per channel. `lengths` and `source_statistics` describe the training scans.
    `default_spacing` overrides `lengths` for scans that declare no spacing.
    """

    units: tuple[ChannelUnit, ...]
    is_volumetric: bool
    lengths: SpacingMetadata
    source_statistics: ImageStatistics | None = None
    default_spacing: tuple[float, ...] | None = None

    @classmethod
    def from_plan(cls, plan: Plan, source: SourceProfile | None) -> Self:
        preprocessing, is_volumetric = plan.preprocessing, plan.ndim == 3
        schemes = preprocessing.normalisation
        # nnU-Net's users also name other channels "CT", for its normalisation.
        hounsfield = source.hounsfield if source else [s.clip[0] < 0 for s in schemes]
        value_ranges = (source and source.get_value_ranges()) or [None] * len(schemes)
        units = tuple(
            ChannelUnit(s.scheme, is_ct, value_range, s.clip if s.scheme == "ct" else None)
            for s, is_ct, value_range in zip(schemes, hounsfield, value_ranges, strict=True)
        )
        if source:
            return cls(units, is_volumetric, source.lengths, source.look)
        if preprocessing.spacing_in_pixels:
            return cls(units, is_volumetric, SpacingMetadata(None, None))
        # nnU-Net's readers give a spacing of 1 to a file that states none.
        lengths = SpacingMetadata(preprocessing.spacing, preprocessing.spacing[-2:])
        return cls(units, is_volumetric, lengths, default_spacing=(1.0, 1.0, 1.0))

    def conform_scan(self, image: Scan, name: str) -> Scan:
        """Return the same grid of voxels, with the model's channels and units."""
        image = conform_image(
            image, name, channel_count=len(self.units), is_volumetric=self.is_volumetric
        )
        return self._convert_intensities(self._convert_lengths(image, name), name)

    def _convert_lengths(self, image: Scan, name: str) -> Scan:
        lengths = SpacingMetadata.from_scan(image)
        if self.default_spacing and not lengths.spacing:
            spacing = np.array(self.default_spacing)
        else:
            spacing, factor = convert_spacing(lengths, self.lengths)
            check_spacing(image, factor, self.lengths, self.source_statistics, name)
            if factor != 1:
                _warn_once(f"{name}: its spacing is in another unit; multiplied by {factor:g}.")
        return replace(image, affine=image.affine * [*(spacing / image.spacing), 1])

    def _convert_intensities(self, image: Scan, name: str) -> Scan:
        image = self._convert_to_8_bits(image, name)
        if not any(unit.is_absolute for unit in self.units) and image.array.min() >= 0:
            return image
        summaries = summarise_channels(image)
        # With several channels, another modality is more likely a wrong channel order.
        if len(summaries) == 1 and self.is_volumetric:
            converted = self.units[0].convert_modality(image.array, summaries[0])
            if converted is not None:
                is_ct = summaries[0].is_hounsfield
                _warn_once(_CT_FOR_OTHER_WARNING if is_ct else _OTHER_FOR_CT_WARNING)
                return image.replace_array(converted)
        for index, (unit, summary) in enumerate(zip(self.units, summaries, strict=True)):
            unit.check_channel(summary, name, index if len(self.units) > 1 else None)
        return image

    def _convert_to_8_bits(self, image: Scan, name: str) -> Scan:
        """Scale the channels that the model divides by 255, all by one factor."""
        indices = [index for index, unit in enumerate(self.units) if unit.is_8_bit]
        if not indices:
            return image
        maximum = max(float(image.array[index].max()) for index in indices)
        if 0 < maximum <= 1 and any((image.array[index] % 1).any() for index in indices):
            factor = 255.0
        elif 2**15 <= maximum < 2**16:
            factor = 1 / 257
        elif maximum > 300:  # interpolation may overshoot 255
            raise InputError(
                name,
                f"has values up to {maximum:.5g}, but the model takes 8-bit values up to 255, "
                "and the image's bit depth is unclear",
                "Convert it to 8 bits",
            )
        else:
            return image
        array = image.array.astype(np.float32)
        array[indices] *= factor
        return image.replace_array(array)


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    """Log `message` once, although a scan is conformed for every member of a model."""
    log.warning("%s", message)
