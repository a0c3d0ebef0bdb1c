"""Extracting a rotated, scaled and mirrored patch from a volume.

Image and classes share one transform, so they stay aligned.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from siteadapt.planner.io.scan import Array
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.planning.rules import ANISOTROPY_THRESHOLD
from siteadapt.planner.preprocessing.volumes import Volume
from siteadapt.planner.runtime.device import CPU, upload_tensor

_MAX_INTERPOLATED_CLASSES = 8  # with more in one patch, each voxel takes its nearest neighbour's


@dataclass(frozen=True)
class Patch:
    """A crop: `image` is (channel, slice, row, column), and the masks have no channel axis."""

    image: Tensor
    classes: Tensor
    prior: Tensor | None


def get_patch_shape(plan: Plan) -> tuple[int, ...]:
    """Return the patch size on three axes; a 2D patch has one slice."""
    return (1, *plan.patch)[-3:]


def is_augmented_in_plane(plan: Plan) -> bool:
    """Return whether the slices are too few or too thick for out-of-plane transforms."""
    spacing = plan.preprocessing.spacing
    is_anisotropic = plan.training.augmentation == "scanner" and spacing[
        0
    ] > ANISOTROPY_THRESHOLD * min(spacing)
    return (
        plan.ndim == 2 or is_anisotropic or max(plan.patch) / plan.patch[0] > ANISOTROPY_THRESHOLD
    )


def sample_affine_matrix(plan: Plan, rng: Generator) -> Array:
    """Return a random matrix that maps offsets in the patch to offsets in the volume."""
    is_scanner = plan.training.augmentation == "scanner"
    is_in_plane = is_augmented_in_plane(plan)
    matrix = np.eye(3)
    if rng.random() < (0.3 if is_scanner else 0.2):
        # A rotation by 180 degrees equals mirroring both in-plane axes.
        is_mirrored_in_plane = {plan.ndim - 2, plan.ndim - 1} <= set(plan.training.mirror_axes)
        max_degrees = 180 if is_in_plane and is_mirrored_in_plane else 20 if is_scanner else 30
        if plan.ndim == 2 and not is_scanner and max(plan.patch) / min(plan.patch) > 1.5:
            max_degrees = 15
        angles = rng.uniform(-max_degrees, max_degrees, 3) * ([1, 0, 0] if is_in_plane else 1)
        matrix = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        if is_scanner:
            spacing = np.array((1, *plan.preprocessing.spacing)[-3:])
            matrix = matrix * spacing / spacing[:, None]
    if rng.random() < (0.4 if is_scanner else 0.2):
        factor = math.exp(rng.uniform(-0.33, 0.33)) if is_scanner else rng.uniform(0.7, 1.4)
        matrix = matrix * [1 if is_in_plane else factor, factor, factor]
    for axis in plan.training.mirror_axes:
        matrix[:, axis - plan.ndim] *= rng.choice([-1, 1])
    return matrix


def extract_patch(
    volume: Volume,
    start: Array,
    shape: tuple[int, ...],
    matrix: Array,
    padding_class: int,
    device: torch.device = CPU,
    augment_prior: Callable[[Tensor], Tensor] = lambda prior: prior,
) -> Patch:
    """Extract the patch at `start`, transformed about its centre. Outside, the image is zero.

    `augment_prior` runs on the CPU before the transform, so that nothing waits for a GPU.
    """
    if np.array_equal(np.abs(matrix), np.eye(3)):
        flip_axes = [axis - 3 for axis in range(3) if matrix[axis, axis] < 0]
        crop = _crop_volume(volume, start, start + shape, padding_class, device)
        prior = crop.prior
        if prior is not None:
            prior = upload_tensor(augment_prior(prior), device).flip(flip_axes)
        classes = upload_tensor(crop.classes, device)
        return Patch(crop.image.flip(flip_axes), classes.flip(flip_axes), prior)

    half_size = (np.array(shape) - 1) / 2
    centre, radius = start + half_size, np.abs(matrix) @ half_size
    # One voxel of padding is enough: grid_sample replicates the border.
    low = np.clip(np.floor(centre - radius + 1e-6), -1, volume.shape).astype(int)
    high = np.clip(np.ceil(centre + radius - 1e-6), low, volume.shape).astype(int) + 1
    crop = _crop_volume(volume, low, high, padding_class, device)
    offsets = [
        torch.arange(size, device=device) - middle
        for size, middle in zip(shape, half_size.tolist(), strict=True)
    ]
    # grid_sample expects (column, row, slice), from -1 to 1 across the crop.
    scale = 2 / (high - low)
    rows = np.vstack([(matrix * scale[:, None]).T, (centre - low + 0.5) * scale - 1])
    *columns, origin = upload_tensor(torch.from_numpy(rows[:, ::-1].astype(np.float32)), device)
    plane = origin + offsets[1][:, None, None] * columns[1] + offsets[2][:, None] * columns[2]
    grid = plane + offsets[0][:, None, None, None] * columns[0]
    prior = None if crop.prior is None else _warp_classes(augment_prior(crop.prior), grid)
    return Patch(_warp_image(crop.image, grid), _warp_classes(crop.classes, grid), prior)


def _crop_volume(
    volume: Volume, low: Array, high: Array, padding_class: int, device: torch.device
) -> Patch:
    """Return a padded crop, with the image on `device` and the masks on the CPU."""
    first, last = np.clip(low, 0, volume.shape), np.clip(high, 0, volume.shape)
    box = tuple(map(slice, first.tolist(), last.tolist()))
    shape = (high - low).tolist()
    inside: tuple[slice, ...] = tuple(map(slice, (first - low).tolist(), (last - low).tolist()))

    def pad_crop(crop: Tensor, value: int) -> Tensor:
        padded = crop.new_full((*crop.shape[:-3], *shape), value)
        if crop.numel():
            padded[..., inside[0], inside[1], inside[2]] = crop
        return padded

    if (first == last).any():  # safetensors cannot read an empty slice
        box, inside = (slice(0, 1),) * 3, (slice(0, 0),) * 3
    prior = volume.read_prior_classes(box)
    return Patch(
        pad_crop(upload_tensor(volume.read_image(box), device), 0),
        pad_crop(volume.read_classes(box), padding_class),
        None if prior is None else pad_crop(prior, 0),
    )


def _warp_image(image: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    if image.shape[1] == len(grid) == 1:  # the 2D kernel is vectorised, the 3D one is not
        planar = functional.grid_sample(image[None, :, 0], grid[..., :2], mode, "border", False)
        return planar[0, :, None]
    # The CPU kernel is parallel only over the batch axis, so the grid becomes a batch of two.
    halves = grid.reshape(2, 1, 1, -1, 3) if grid.numel() % 2 == 0 else grid[None]
    batch = image.expand(len(halves), *image.shape)
    warped = functional.grid_sample(batch, halves, mode, "border", False)
    return warped.transpose(0, 1).reshape(len(image), *grid.shape[:3])


def list_present_classes(classes: Tensor) -> list[int]:
    """Return the sorted distinct values of a mask on the CPU, counting each run of them once."""
    values = classes.numpy().ravel()
    run_values = np.append(values[1:][values[1:] != values[:-1]], values[0])
    return np.flatnonzero(np.bincount(run_values)).tolist()


def _warp_classes(classes: Tensor, grid: Tensor) -> Tensor:
    class_indices = list_present_classes(classes)
    classes = upload_tensor(classes, grid.device)
    if len(class_indices) > _MAX_INTERPOLATED_CLASSES:
        return _warp_image(classes[None].float(), grid, "nearest")[0].to(classes.dtype)
    warped = classes.new_full(grid.shape[:3], class_indices[0])
    if len(class_indices) > 1:
        fractions = _warp_image(
            torch.stack([classes == value for value in class_indices[1:]]).float(), grid
        )
        max_fraction = 1 - fractions.sum(dim=0)
        for value, fraction in zip(class_indices[1:], fractions, strict=True):
            warped.masked_fill_(fraction > max_fraction, value)
            max_fraction = torch.maximum(max_fraction, fraction)
    return warped
