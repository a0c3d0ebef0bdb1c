"""The transform from a scan's grid to the network's grid, and its inverse."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.ops.components import find_nonzero_box
from siteadapt.planner.planning.fingerprint import SLICE_SPACING_2D
from siteadapt.planner.planning.length_units import format_sizes
from siteadapt.planner.planning.orientation import AxisMap, map_scan_axes
from siteadapt.planner.planning.plan import PreprocessingConfig
from siteadapt.planner.preprocessing.normalise import normalise_image
from siteadapt.planner.preprocessing.resample import Resizer, find_coarse_axis
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.limits import MAX_VOXELS

_MAX_UPSAMPLING_RATIO = 4096  # 16 times along each axis


@dataclass(frozen=True)
class SpatialTransform:
    """The reorientation, transposition, cropping and resampling of one scan."""

    preprocessing: PreprocessingConfig
    axis_map: AxisMap
    box: tuple[slice, ...]
    resizer: Resizer
    inverse_resizer: Resizer
    spacing: tuple[float, ...]  # on the network's grid

    @classmethod
    def from_scan(cls, scan: Scan, preprocessing: PreprocessingConfig, name: str) -> Self:
        axis_map = map_scan_axes(scan, preprocessing.orientation, preprocessing.frame)
        axis_map = axis_map.transpose(preprocessing.transpose)
        spacing = axis_map.permute_values(scan.spacing).tolist()
        if preprocessing.image_side and scan.shape[0] == 1:
            side = math.sqrt(np.multiply(scan.spacing, scan.shape)[1:].prod())
            spacing = [step * preprocessing.image_side / side for step in spacing]
        box = find_nonzero_box(axis_map.view_array(scan.array))
        shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in box)
        extent = np.multiply(spacing, shape)
        if len(preprocessing.spacing) == 2 and shape[0] == 1:
            spacing[0] = SLICE_SPACING_2D * max(spacing)
        target_spacing = (spacing[0], *preprocessing.spacing)[-3:]
        target_shape = tuple(
            max(1, round(old_step / new_step * size))
            for old_step, new_step, size in zip(spacing, target_spacing, shape, strict=True)
        )
        upsampling_ratio = math.prod(target_shape) / math.prod(shape)
        is_too_large = (
            len(scan.array) * math.prod(target_shape) > MAX_VOXELS
            or upsampling_ratio > _MAX_UPSAMPLING_RATIO
        )
        if is_too_large or (max(target_shape[1:]) < 4 and min(shape[1:]) >= 16):
            raise InputError(
                name,
                f"its spacing of {format_sizes(scan.spacing)} would make it "
                f"{format_sizes(target_shape)} voxels at the model's spacing of "
                f"{format_sizes(preprocessing.spacing)}",
                "Check the spacing and its unit in the file's header",
            )
        resizer = Resizer(shape, target_shape, find_coarse_axis(spacing, target_spacing))
        # If the grids have thick slices along different axes, each direction uses its input's.
        inverse_resizer = Resizer(target_shape, shape, find_coarse_axis(target_spacing, spacing))
        return cls(
            preprocessing,
            axis_map,
            box,
            resizer,
            inverse_resizer,
            tuple((extent / target_shape).tolist()),
        )

    def get_cropped_view(self, scan: Scan) -> Array:
        """Return a writable view of the reoriented and cropped `scan`."""
        return self.axis_map.view_array(scan.array)[:, *self.box]

    @property
    def is_streamed_by_rows(self) -> bool:
        """Whether logits are streamed by rows, since a 2D image has only one slice."""
        return len(self.preprocessing.spacing) == 2 and self.resizer.source_shape[0] == 1

    def get_streaming_view(self, scan: Scan) -> Array:
        """Return `get_cropped_view`, with the axis first along which logits come in slabs."""
        return self.get_cropped_view(scan).swapaxes(1, 1 + self.is_streamed_by_rows)

    @property
    def streaming_spacing(self) -> Array:
        spacing = np.multiply(self.spacing, self.resizer.target_shape) / self.resizer.source_shape
        return spacing[[1, 0, 2]] if self.is_streamed_by_rows else spacing

    def resize_slabs_to_scan(self, slabs: Iterable[Tensor]) -> Iterator[Tensor]:
        if not self.is_streamed_by_rows:
            return self.inverse_resizer.resize_slabs(slabs)
        source_shape, target_shape = (
            (shape[1], 1, shape[2])
            for shape in (self.inverse_resizer.source_shape, self.inverse_resizer.target_shape)
        )
        return Resizer(
            source_shape, target_shape, {1: 0, 2: 2}.get(self.inverse_resizer.coarse_axis or 0)
        ).resize_slabs(slabs)

    def transform_image(self, scan: Scan) -> Tensor:
        image = np.array(self.get_cropped_view(scan), np.float32, order="C")
        normalise_image(image, self.preprocessing.normalisation)
        if self.preprocessing.interpolation == "cubic":
            return torch.from_numpy(self.resizer.resize_cubic(image)).contiguous()
        return self.resizer.resize_linear(torch.from_numpy(image)).contiguous()

    def transform_classes(self, mask: Scan) -> Tensor:
        """Resample `mask`, which holds class indices on the scan's grid, to the network's grid."""
        return self.resizer.resize_classes(torch.from_numpy(self.get_cropped_view(mask)[0].copy()))
