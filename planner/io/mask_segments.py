"""The named, coloured segments of a predicted mask, for the formats that store names."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from siteadapt.planner.io.colours import COLOUR_BASE, decode_colours
from siteadapt.planner.io.scan import Array

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # as a hue step, it keeps any number of hues far apart


@dataclass(frozen=True)
class MaskSegment:
    """A structure that covers `values` of a mask. `index` is its position among a model's."""

    name: str
    values: tuple[int, ...]
    index: int

    @property
    def colour(self) -> tuple[int, ...]:
        """8-bit RGB: that of colour-coded training labels, or else one derived from `index`."""
        if len(self.values) == 1 and self.values[0] >= COLOUR_BASE:
            return tuple(decode_colours(np.array(self.values[0])).tolist())
        hue, saturation = self.index * _GOLDEN_RATIO % 1, 0.8 - 0.15 * (self.index % 3)
        return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, saturation, 0.95))

    def select_voxels(self, mask: Array) -> Array:
        return mask == self.values[0] if len(self.values) == 1 else np.isin(mask, self.values)


def has_overlaps(segments: Sequence[MaskSegment]) -> bool:
    values = [value for segment in segments for value in segment.values]
    return len(set(values)) < len(values)


def number_segments(mask: Array, segments: Sequence[MaskSegment], numbers: Sequence[int]) -> Array:
    """Return a label map with each segment's number. The segments must not overlap."""
    max_value = max(value for segment in segments for value in segment.values)
    table = np.zeros(max(max_value, int(mask.max())) + 1, np.min_scalar_type(max(numbers)))
    for segment, number in zip(segments, numbers, strict=True):
        table[list(segment.values)] = number
    return table[mask]
