"""Resampling as in nnU-Net: half-integer voxel centres, edge padding and no anti-aliasing.

Volumes are processed in slabs, so that no class needs a full volume of floats.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from siteadapt.planner.data.labels import IGNORE_INDEX
from siteadapt.planner.io.scan import Array
from siteadapt.planner.ops.components import label_connected_components
from siteadapt.planner.planning.rules import ANISOTROPY_THRESHOLD

_SLAB_VALUES = 2**24


def find_coarse_axis(*spacings: Sequence[float]) -> int | None:
    """Return the axis of thick slices, judged by the first spacing that is anisotropic."""
    for spacing in spacings:
        if max(spacing) / min(spacing) > ANISOTROPY_THRESHOLD:
            coarsest = [axis for axis, step in enumerate(spacing) if step == max(spacing)]
            return coarsest[0] if len(coarsest) == 1 else None
    return None


@dataclass(frozen=True)
class Resizer:
    """Resamples from `source_shape` to `target_shape`, by nearest neighbour on `coarse_axis`."""

    source_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    coarse_axis: int | None

    def resize_linear(self, image: Tensor) -> Tensor:
        return (
            image
            if self.source_shape == self.target_shape
            else torch.cat(list(self.resize_slabs([image])), 1)
        )

    def resize_slabs(self, slabs: Iterable[Tensor]) -> Iterator[Tensor]:
        """Resample linearly a (channel, ...) volume, consuming and yielding consecutive slabs."""
        low, high, _ = self._slice_interpolation
        buffer, buffer_start, yielded_count = torch.empty(0), 0, 0
        for slab in slabs:
            buffer = torch.cat([buffer, slab], dim=1) if buffer.numel() else slab
            buffer_end = buffer_start + buffer.shape[1]
            ready_count = int((high < buffer_end).sum())
            for target_slices in self._split_slices(yielded_count, ready_count, len(buffer)):
                yield self._resize_slab(
                    buffer[:, int(low[target_slices][0]) - buffer_start :], target_slices
                )
            yielded_count = ready_count
            next_start = (
                min(int(low[yielded_count]), buffer_end) if yielded_count < len(low) else buffer_end
            )
            buffer, buffer_start = buffer[:, next_start - buffer_start :], next_start

    def resize_cubic(self, image: Array) -> Array:
        if self.source_shape == self.target_shape:
            return image
        if self.coarse_axis is None:
            return np.stack([_resize_with_spline(channel, self.target_shape) for channel in image])
        plane_shape = np.delete(self.target_shape, self.coarse_axis)
        source_indices, order = np.unique(
            self._find_nearest_indices(self.coarse_axis).numpy(), return_inverse=True
        )
        slices = np.moveaxis(image, self.coarse_axis + 1, 1)
        resized = np.array(
            [
                [_resize_with_spline(channel[i], plane_shape) for i in source_indices]
                for channel in slices
            ]
        )
        return np.moveaxis(resized[:, order], 1, self.coarse_axis + 1)

    def resize_classes(self, classes: Tensor) -> Tensor:
        """Resample each class's one-hot mask linearly and take the argmax.

        Ties go to the nearest neighbour's class.
        """
        if self.source_shape == self.target_shape:
            return classes
        low, high, _ = self._slice_interpolation
        resized = torch.empty(self.target_shape, dtype=classes.dtype)
        for target_slices in self._split_slices(0, self.target_shape[0], channel_count=4):
            slab = classes[int(low[target_slices][0]) : int(high[target_slices][-1]) + 1]
            nearest = classes[self._find_nearest_indices(0)[target_slices]][
                :, self._find_nearest_indices(1)
            ][:, :, self._find_nearest_indices(2)]
            best_score = torch.zeros(nearest.shape)
            for value in torch.bincount(slab.flatten()).nonzero().flatten().tolist():
                score = self._resize_slab((slab == value).float()[None], target_slices)[0]
                score += 1e-5 * (nearest == value)
                resized[target_slices].masked_fill_(score > best_score, value)
                best_score = torch.maximum(best_score, score)
        return resized

    def count_lost_components(self, classes: Array, resized: Array) -> tuple[int, int]:
        """Return the number of connected components that `resized` lacks, and their total."""
        from scipy import ndimage

        nearest = [self._find_nearest_indices(axis).numpy() for axis in range(3)]
        lost_count = total_count = 0
        for value, box in enumerate(ndimage.find_objects(classes, IGNORE_INDEX - 1), 1):
            if box is None:
                continue
            components = label_connected_components(classes[box] == value)
            target_box = tuple(
                slice(*np.searchsorted(indices, [axis_slice.start, axis_slice.stop]))
                for indices, axis_slice in zip(nearest, box, strict=True)
            )
            sampled = components[
                np.ix_(*(n[t] - s.start for n, t, s in zip(nearest, target_box, box, strict=True)))
            ]
            kept_count = np.count_nonzero(np.unique(sampled[resized[target_box] == value]))
            total_count += int(components.max())
            lost_count += int(components.max() - kept_count)
        return lost_count, total_count

    def _find_nearest_indices(self, axis: int) -> Tensor:
        centres = 2 * torch.arange(self.target_shape[axis]) + 1
        return centres * self.source_shape[axis] // (2 * self.target_shape[axis])

    @cached_property
    def _slice_interpolation(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each target slice: the two source slices around it, and the second one's weight."""
        if self.coarse_axis == 0 or self.source_shape[0] == self.target_shape[0]:
            return (
                self._find_nearest_indices(0),
                self._find_nearest_indices(0),
                torch.zeros(self.target_shape[0]),
            )
        centres = torch.arange(self.target_shape[0], dtype=torch.float64) + 0.5
        position = (centres * self.source_shape[0] / self.target_shape[0] - 0.5).clamp(
            0, self.source_shape[0] - 1
        )
        return position.floor().long(), position.ceil().long(), position.frac().float()

    def _split_slices(self, start: int, stop: int, channel_count: int) -> Iterator[slice]:
        values_per_slice = (
            channel_count
            * max(math.prod(self.source_shape), math.prod(self.target_shape))
            / self.target_shape[0]
        )
        slab_size = max(1, int(_SLAB_VALUES / values_per_slice))
        return (
            slice(index, min(index + slab_size, stop)) for index in range(start, stop, slab_size)
        )

    def _resize_slab(self, slab: Tensor, target_slices: slice) -> Tensor:
        """Return `target_slices`, from a `slab` that starts at the first source slice they need."""
        low, high, weight = (entry[target_slices] for entry in self._slice_interpolation)
        slab = slab[:, : int(high[-1] - low[0]) + 1]
        if self.coarse_axis:
            indices = self._find_nearest_indices(self.coarse_axis).to(slab.device)
            slab = slab.index_select(self.coarse_axis + 1, indices)
        if slab.shape[2:] != self.target_shape[1:]:
            slab = functional.interpolate(slab, self.target_shape[1:], mode="bilinear")
        lower_slices = slab.index_select(1, (low - low[0]).to(slab.device))
        if not weight.any():
            return lower_slices
        upper_slices = slab.index_select(1, (high - low[0]).to(slab.device))
        return lower_slices.lerp_(upper_slices, weight[:, None, None].to(slab.device))


def _resize_with_spline(image: Array, shape: Sequence[int] | Array) -> Array:
    from scipy import ndimage

    factors = np.divide(shape, image.shape)
    zoomed = ndimage.zoom(image, factors, order=3, mode="nearest", grid_mode=True)
    return zoomed.clip(image.min(), image.max())


def zip_slabs(streams: Sequence[Iterator[Tensor]]) -> Iterator[list[Tensor]]:
    """Yield an equally thick slab of each stream."""
    buffers = [next(stream) for stream in streams]
    while thickness := min(slab.shape[1] for slab in buffers):
        yield [slab[:, :thickness] for slab in buffers]
        remainders = (slab[:, thickness:] for slab in buffers)
        buffers = [
            remainder if remainder.shape[1] else next(stream, remainder)
            for remainder, stream in zip(remainders, streams, strict=True)
        ]
