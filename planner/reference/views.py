"""Randomly augmented views of labelled stacks, on which the head is fitted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from siteadapt.planner.io.scan import Array
from siteadapt.planner.preprocessing.volumes import Volume
from siteadapt.planner.reference.encoders import TOKEN_SIDE
from siteadapt.planner.reference.reference import StackGeometry
from siteadapt.planner.training import intensity

MAX_VIEW_SIDE = 224

_FOREGROUND_PROBABILITY = 0.7
_MAX_SHIFT = 0.12  # of the view's side
_MAX_DEGREES = 15
# A volume's header gives its scale, so only the anatomy's size varies.
_MAX_LOG_ZOOM_2D, _MAX_LOG_ZOOM_3D = 0.6, 0.2


@dataclass(frozen=True)
class ViewSampler:
    """`mirror_axes` are the in-plane axes, 0 or 1, along which the labels are symmetric."""

    geometry: StackGeometry
    mirror_axes: Sequence[int]

    @property
    def side(self) -> int:
        return min(self.geometry.side, MAX_VIEW_SIDE)

    def sample_view(self, stack: Volume, rng: Generator) -> tuple[Tensor, Tensor]:
        """Return a (3, side, side) image, and its classes on the head's output grid."""
        index, centre = self._sample_position(stack, rng)
        box = (slice(index, index + 1),)
        matrix = self._sample_matrix(stack, centre, rng)
        cell_count = self.side // TOKEN_SIDE * self.geometry.upsampling
        image = _warp_slice(stack.read_image(box)[:, 0], matrix, self.side, "bilinear")
        classes = _warp_slice(stack.read_classes(box).float(), matrix, cell_count, "nearest")
        return _augment_appearance(image, rng), classes[0].byte()

    def _sample_position(self, stack: Volume, rng: Generator) -> tuple[int, Array]:
        """Return a slice index and a centre, which keeps the view almost inside the slice."""
        position = rng.integers(stack.shape)
        rows = stack.read_positions().numpy()[:-1]
        rows = rows[rows[:, 0] >= 0]
        if len(rows) and rng.random() < _FOREGROUND_PROBABILITY:
            position = np.array(np.unravel_index(rng.choice(rng.choice(rows)), stack.shape))
        middle = np.divide(stack.shape[1:], 2)
        reach = np.maximum(middle - self.side / 2, 0)
        centre = np.clip(position[1:], middle - reach, middle + reach)
        return int(position[0]), centre + self.side * rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, 2)

    def _sample_matrix(self, stack: Volume, centre: Array, rng: Generator) -> Tensor:
        """Return the map from the view's to the slice's coordinates, both from -1 to 1."""
        max_log_zoom = _MAX_LOG_ZOOM_2D if stack.shape[0] == 1 else _MAX_LOG_ZOOM_3D
        scale = self.side * math.exp(rng.triangular(-max_log_zoom, 0, max_log_zoom))
        angle = math.radians(rng.uniform(-_MAX_DEGREES, _MAX_DEGREES))
        if len(self.mirror_axes) == 2:
            angle += rng.integers(4) * math.pi / 2
        linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        for axis in self.mirror_axes:
            linear[:, axis] *= rng.choice([-1, 1])
        sides = np.array(stack.shape[1:])
        # `affine_grid` orders coordinates as (column, row).
        linear, offset = (linear / sides[:, None])[::-1, ::-1], (2 * centre / sides - 1)[::-1]
        return torch.from_numpy(np.column_stack([linear, offset])).float()


def _warp_slice(image: Tensor, matrix: Tensor, side: int, mode: str) -> Tensor:
    grid = functional.affine_grid(matrix[None], [1, 1, side, side], align_corners=False)
    return functional.grid_sample(image[None], grid, mode, "reflection", align_corners=False)[0]


def _augment_appearance(image: Tensor, rng: Generator) -> Tensor:
    """Simulate another scanner, stain or modality on a (channel, row, column) image."""
    image = image[:, None]
    if rng.random() < 0.3:
        image = intensity.blend_random_convolution(image + 1, True, rng) - 1
    if rng.random() < 0.3:
        field = intensity.sample_bias_field(image.shape[1:], image.device, rng)
        image = intensity.apply_bias_field(image, field)
    if rng.random() < 0.5:
        image = intensity.remap_intensities(image, rng)
    if rng.random() < 0.2:
        image = torch.stack(
            [intensity.simulate_low_resolution(each, rng.uniform(0.3, 1), True) for each in image]
        )
    gains = rng.normal(1, 0.15) + rng.normal(0, 0.1, (len(image), 1, 1, 1))
    image = image * torch.from_numpy(gains).float() + rng.normal(0, 0.05)
    if rng.random() < 0.15:
        image = image.mean(0, keepdim=True)
    if rng.random() < 0.1:
        image = 1 - image
    if rng.random() < 0.2:
        image = image + torch.from_numpy(rng.normal(0, rng.uniform(0, 0.06), image.shape)).float()
    return image[:, 0].clamp(0, 1).expand(3, -1, -1)
