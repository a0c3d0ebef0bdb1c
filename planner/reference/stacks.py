"""The reference model's input: a scan as a stack of three-channel slices with values in [0, 1].

A stack covers the same box as the U-Net's grid, so a resize maps one onto the other.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import IGNORE_INDEX, Labels
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.data.records import CaseRecord
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.planning.intensity_units import SOFT_TISSUE_WINDOW
from siteadapt.planner.planning.plan import Plan, PreprocessingConfig
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.planning.small_components import measure_thickness
from siteadapt.planner.preprocessing.cache import Cache, Tensors
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.preprocessing.resample import Resizer
from siteadapt.planner.preprocessing.spatial_transform import SpatialTransform
from siteadapt.planner.preprocessing.volumes import (
    CachedTensors,
    Volume,
    make_label_tensors,
    select_evenly_spaced,
)
from siteadapt.planner.reference.encoders import TOKEN_SIDE
from siteadapt.planner.reference.reference import StackGeometry

_MEASURED_SCAN_COUNT = 8
_PIXELS_PER_THICKNESS = 16  # so that the thinnest structure spans about one token
_SLICES_PER_THICKNESS = 4
_MIN_SIDE = 168
_MAX_ENLARGEMENT = 4  # of the U-Net's grid; a small image has no more detail to show
_MAX_SIDE_2D, _MAX_SIDE_3D = 560, 224
_MAX_STACK_DEPTH, _MAX_STACK_SIDE = 64, 2048
_MAX_ENCODED_SLICES = 24
_INTENSITY_QUANTILES = (0.005, 0.995)
_QUANTILE_SAMPLE_COUNT = 2**16


def plan_geometry(
    volumes: Sequence[Volume], labels: Labels, profile: SourceProfile | None
) -> StackGeometry:
    """Choose the coarsest scale that resolves the thinnest structure of the labelled `volumes`."""
    extents = np.median([volume.spacing * volume.shape for volume in volumes], axis=0)
    is_2d = all(volume.shape[0] == 1 for volume in volumes)
    thickness = _measure_min_thickness(select_evenly_spaced(volumes, _MEASURED_SCAN_COUNT), labels)
    field_of_view = math.sqrt(extents[1:].prod())
    required_side = field_of_view * _PIXELS_PER_THICKNESS / thickness[1:].mean()
    max_side = _MAX_SIDE_2D if is_2d else _MAX_SIDE_3D
    grid_side = float(np.median([math.sqrt(math.prod(each.shape[1:])) for each in volumes]))
    clipped_side = min(max(required_side, _MIN_SIDE), max_side, _MAX_ENLARGEMENT * grid_side)
    side = TOKEN_SIDE * max(2, round(clipped_side / TOKEN_SIDE))
    # Nuclei and vessels have a size of their own, whereas an organ or a lesion frames its image.
    is_texture = profile and profile.has_scattered_structures and required_side > _MIN_SIDE
    has_own_scale = not is_2d or labels.instances or is_texture
    slice_spacing = min(thickness[0], extents[0]) / _SLICES_PER_THICKNESS
    return StackGeometry(
        side,
        field_of_view / side if has_own_scale else None,
        float(max(slice_spacing, extents[0] / _MAX_ENCODED_SLICES)),
        upsampling=7 if required_side > 2 * _MIN_SIDE else 4,
    )


def _measure_min_thickness(volumes: Sequence[Volume], labels: Labels) -> Array:
    medians = [np.full(3, np.inf)]
    classes = [volume.read_classes().numpy() for volume in volumes]
    for structure in labels.structures:
        masks = (np.isin(each, labels.get_class_indices(structure)) for each in classes)
        rows = [
            measure_thickness(mask, volume.spacing)
            for mask, volume in zip(masks, volumes, strict=True)
            if mask.any()
        ]
        medians += [np.median(rows, axis=0)] if rows else []
    return np.min(medians, axis=0)


def make_stack(
    image: Scan, transform: SpatialTransform, geometry: StackGeometry
) -> tuple[Tensor, Tensor]:
    """Return the (3, slice, row, column) stack of a conformed `image`, and its spacing."""
    view = transform.get_cropped_view(image)
    extents = np.multiply(transform.spacing, transform.resizer.target_shape)
    pixel_size = geometry.pixel_size or math.sqrt(extents[1:].prod()) / geometry.side
    pixel_size = max(pixel_size, math.sqrt(extents[1:].prod()) / _MAX_STACK_SIDE)
    plane = [TOKEN_SIDE * max(2, round(each / pixel_size / TOKEN_SIDE)) for each in extents[1:]]
    shape = (min(view.shape[1], _MAX_STACK_DEPTH), plane[0], plane[1])
    channels = []
    for channel, scheme in zip(view, transform.preprocessing.normalisation, strict=True):
        values = torch.from_numpy(np.array(channel, np.float32, order="C"))
        if scheme.scheme == "ct":
            low, high = scheme.clip  # the structures' range, which hides their surroundings
            values.clamp_(min(low, SOFT_TISSUE_WINDOW[0]), max(high, SOFT_TISSUE_WINDOW[1]))
        values = functional.interpolate(values[None], plane, mode="bilinear", antialias=True)
        channels.append(functional.adaptive_avg_pool3d(values, shape)[0])
    stack = torch.stack(channels)
    is_colour = len(stack) == 3 and shape[0] == 1
    stack = torch.cat([_stretch_contrast(part) for part in stack.split(3 if is_colour else 1)])
    if len(stack) > 3:
        stack = torch.stack([group.mean(0) for group in stack.tensor_split(3)])
    elif len(stack) == 2:
        stack = torch.cat([stack, stack.mean(0, keepdim=True)])
    return stack, torch.from_numpy(extents / shape)


def _stretch_contrast(image: Tensor) -> Tensor:
    sample = image.flatten()[:: max(1, image.numel() // _QUANTILE_SAMPLE_COUNT) | 1]
    low, high = sample.quantile(torch.tensor(_INTENSITY_QUANTILES))
    return ((image - low) / (high - low).clamp(min=1e-8)).clamp_(0, 1)


def resize_classes(classes: Tensor, shape: Sequence[int], labels: Labels) -> Tensor:
    """Resample class indices to a stack's `shape`. Instances become one foreground class."""
    if labels.instances:
        classes = torch.where(classes == IGNORE_INDEX, classes, classes.clamp(max=1))
    return Resizer(tuple(classes.shape), tuple(shape), 0).resize_classes(classes)


def label_stack(stack: Volume, classes: Tensor, labels: Labels) -> Volume:
    """Return `stack` with the pseudo-label `classes`, which may be on another grid."""
    tensors = make_label_tensors(resize_classes(classes, stack.shape, labels), labels)
    return replace(stack, pseudo_labels=tensors)


def prepare_stacks(
    cases: Sequence[tuple[CaseRecord, str | None]],
    plan: Plan,
    profile: SourceProfile | None,
    labels: Labels,
    geometry: StackGeometry,
    cache: Cache,
) -> list[Volume]:
    """Return a stack for each (record, label hash). With a hash of None, no label is opened."""
    input_spec, stacks = InputSpec.from_plan(plan, profile), []
    for record, label_hash in cases:
        arguments = input_spec, plan.preprocessing, geometry, labels if label_hash else None
        key = ["stack", record.cache_key, label_hash, *arguments]
        create_tensors = partial(_prepare_stack, record.case, *arguments)
        stacks.append(Volume(CachedTensors(cache, key, create_tensors)))
    return stacks


def _prepare_stack(
    case: Case,
    input_spec: InputSpec,
    preprocessing: PreprocessingConfig,
    geometry: StackGeometry,
    labels: Labels | None,
) -> Tensors:
    loaded = load_case(case, with_label=labels is not None)
    image = input_spec.conform_scan(loaded.image, case.name)
    transform = SpatialTransform.from_scan(image, preprocessing, case.name)
    stack, spacing = make_stack(image, transform, geometry)
    tensors = {"image": stack, "spacing": spacing}
    if labels and loaded.label:
        mask = image.replace_array(labels.encode_mask(loaded.label.array))
        classes = torch.from_numpy(transform.get_cropped_view(mask)[0].copy())
        tensors |= make_label_tensors(resize_classes(classes, stack.shape[1:], labels), labels)
    return tensors
