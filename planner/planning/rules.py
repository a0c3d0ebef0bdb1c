"""The planning rules that nnU-Net's plans and the budgeted plans share (Isensee et al. 2021)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from siteadapt.planner.io.scan import Array
from siteadapt.planner.planning.fingerprint import Fingerprint
from siteadapt.planner.planning.intensity_units import get_nnunet_scheme
from siteadapt.planner.planning.plan import Architecture, Normalisation

ANISOTROPY_THRESHOLD = 3  # an axis this many times coarser than another is resampled separately
MIN_PATCH_COVERAGE = 0.25  # of the median scan by one patch, or a coarser spacing is planned

_RESIDUAL_BLOCKS = (1, 3, 4, 6)


@dataclass(frozen=True)
class Grid:
    """A spacing, and the median scan's shape at that spacing."""

    spacing: Array
    shape: Array

    def drop_slice_axis(self) -> "Grid":
        return Grid(self.spacing[1:], self.shape[1:])

    @property
    def voxel_count(self) -> float:
        return float(self.shape.prod())


@dataclass(frozen=True)
class Topology:
    """A patch size, with the kernel size and stride of each network stage."""

    patch: tuple[int, ...]
    kernels: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]

    @property
    def divisor(self) -> Array:
        return np.prod(self.strides, axis=0)

    @property
    def voxel_count(self) -> int:
        return math.prod(self.patch)


def compute_target_spacing(fingerprint: Fingerprint) -> Array:
    """Return the median spacing, but a finer one along an axis of few and thick slices."""
    spacings = np.array(fingerprint.spacings, float)
    target = np.median(spacings, axis=0)
    shape = np.median(fingerprint.shapes, axis=0)
    coarse_axis = int(target.argmax())
    in_plane = np.delete(target, coarse_axis).max()
    has_few_slices = ANISOTROPY_THRESHOLD * shape[coarse_axis] < np.delete(shape, coarse_axis).min()
    if has_few_slices and target[coarse_axis] > ANISOTROPY_THRESHOLD * in_plane:
        finer_spacing = np.percentile(spacings[:, coarse_axis], 10)
        target[coarse_axis] = finer_spacing if finer_spacing >= in_plane else in_plane + 1e-5
    return target


def order_axes_coarsest_first(spacing: Array) -> tuple[int, int, int]:
    coarse_axis = int(spacing.argmax())
    second, third = (axis for axis in range(3) if axis != coarse_axis)
    return coarse_axis, second, third


def compute_median_shape(
    fingerprint: Fingerprint, spacing: Array, transpose: Sequence[int]
) -> Array:
    """Return the median shape at `spacing`; both are in the transposed order."""
    spacings = np.array(fingerprint.spacings, float)[:, list(transpose)]
    shapes = np.array(fingerprint.shapes)[:, list(transpose)]
    return np.median(np.round(spacings / spacing * shapes), axis=0)


def compute_full_resolution_grid(fingerprint: Fingerprint) -> tuple[Grid, tuple[int, int, int]]:
    """Return the transposed grid at the target spacing, and the transposition."""
    target = compute_target_spacing(fingerprint)
    transpose = order_axes_coarsest_first(target)
    spacing = target[list(transpose)]
    return Grid(spacing, compute_median_shape(fingerprint, spacing, transpose)), transpose


def compute_topology(initial_spacing: Array, size: Array) -> Topology:
    """Halve the finest axes while they are long enough, and round the patch up to fit."""
    # Plain floats: a plan calls this thousands of times, on three numbers.
    axes = range(len(size))
    spacing, remaining = initial_spacing.tolist(), size.tolist()
    kernel, divisor = [1 for _ in axes], [1 for _ in axes]
    kernels, strides = [], [tuple(kernel)]
    while poolable_axes := [axis for axis in axes if remaining[axis] >= 8]:
        finest = min(spacing[axis] for axis in poolable_axes)
        pooled_axes = [axis for axis in poolable_axes if spacing[axis] / finest < 2]
        if len(pooled_axes) == 1 and remaining[pooled_axes[0]] < 12:
            break
        kernel = [3 if spacing[axis] / min(spacing) < 2 else kernel[axis] for axis in axes]
        kernels.append(tuple(kernel))
        strides.append(tuple(2 if axis in pooled_axes else 1 for axis in axes))
        for axis in pooled_axes:
            spacing[axis] *= 2
            divisor[axis] *= 2
            remaining[axis] = math.ceil(remaining[axis] / 2)
    kernels.append(tuple(3 for _ in axes))
    patch = tuple(math.ceil(size[axis] / divisor[axis]) * divisor[axis] for axis in axes)
    return Topology(patch, tuple(kernels), tuple(strides))


def fit_patch(
    grid: Grid, can_fit: Callable[[Topology], bool], priority: Array | float = 1.0
) -> Topology:
    """Shrink a patch along the axis with the highest coverage until `can_fit` accepts it.

    An axis with a higher `priority` stays that many times longer.
    """
    density = 1 / grid.spacing
    ndim = len(density)
    voxel_count = 256**3 if ndim == 3 else 2048**2
    start = np.round(density * (voxel_count / density.prod()) ** (1 / ndim))
    shape = np.maximum(grid.shape, 1)
    size = np.clip(start, 1, shape)
    current = compute_topology(grid.spacing, size)
    if len(current.strides) < 2:  # too small for a U-Net, so it is padded
        current = compute_topology(grid.spacing, np.maximum(size, 12))
    visited = {current}
    while not can_fit(current):
        coverage = current.patch / shape / priority
        axes = (int(a) for a in coverage.argsort(kind="stable")[::-1] if current.patch[a] > 1)
        # Rounding can undo a step, on which nnU-Net loops forever; the next axis shrinks instead.
        candidates = (_shrink_patch_axis(current, axis, grid.spacing) for axis in axes)
        smaller = next(
            (
                candidate
                for candidate in candidates
                if len(candidate.strides) > 1 and candidate not in visited
            ),
            None,
        )
        if smaller is None:
            break
        visited.add(current := smaller)
    return current


def _shrink_patch_axis(current: Topology, axis: int, spacing: Array) -> Topology:
    trial_size, reduced_size = np.array(current.patch), np.array(current.patch)
    trial_size[axis] -= current.divisor[axis]
    reduced_size[axis] -= compute_topology(spacing, trial_size).divisor[axis]
    return compute_topology(spacing, reduced_size)


def coarsen_grid(
    grid: Grid,
    fit_topology: Callable[[Grid], Topology],
    max_spacing: Array | float = np.inf,
    min_coverage: float = MIN_PATCH_COVERAGE,
) -> Grid:
    """Increase the spacing, finest axes first, until a patch covers `min_coverage` of a scan.

    No axis exceeds `max_spacing`.
    """
    coarse_grid = grid
    while fit_topology(coarse_grid).voxel_count / coarse_grid.voxel_count < min_coverage:
        can_grow = coarse_grid.spacing * 1.03 <= max_spacing
        if not can_grow.any():
            break
        is_fine = can_grow & (coarse_grid.spacing.max() / coarse_grid.spacing > 2)
        spacing = coarse_grid.spacing * np.where(is_fine if is_fine.any() else can_grow, 1.03, 1)
        coarse_grid = Grid(spacing, grid.spacing / spacing * grid.shape)
    return coarse_grid


def make_architecture(
    topology: Topology, base_features: int, max_features: int, residual: bool
) -> Architecture:
    stages = range(len(topology.strides))
    return Architecture(
        features=tuple(min(base_features * 2**stage, max_features) for stage in stages),
        kernels=topology.kernels,
        strides=topology.strides,
        encoder_depths=tuple(_RESIDUAL_BLOCKS[min(s, 3)] if residual else 2 for s in stages),
        decoder_depths=(1 if residual else 2,) * (len(stages) - 1),
        residual=residual,
    )


def count_activations(network: Architecture, patch: Sequence[int], label_count: int) -> int:
    """Return the number of values in one sample's feature maps, as a proxy for its memory."""
    voxel_count = math.prod(patch)
    total = label_count * voxel_count
    for stage, (features, stride) in enumerate(zip(network.features, network.strides, strict=True)):
        voxel_count //= math.prod(stride)
        depth = network.encoder_depths[stage]
        feature_map_count = 2 * depth + 1 if network.residual else depth
        if stage < len(network.decoder_depths):
            feature_map_count += 1 + network.decoder_depths[stage]
        total += feature_map_count * features * voxel_count
    return total


def choose_normalisation(
    fingerprint: Fingerprint, channel_names: Sequence[str], detect_ct: bool = False
) -> tuple[Normalisation, ...]:
    """Choose each channel's scheme by its name. nnU-Net does not `detect_ct` under other names."""
    normalisations = []
    for channel, name in enumerate(channel_names):
        is_ct = detect_ct and channel in fingerprint.ct_channels
        scheme = get_nnunet_scheme(name) or ("ct" if is_ct else "zscore")
        if scheme == "ct":
            values = fingerprint.intensities[channel]
            low = values.percentile_00_5
            clip = (low, max(values.percentile_99_5, math.nextafter(low, math.inf)))
            normalisations.append(
                Normalisation(scheme, clip=clip, mean=values.mean, std=values.std)
            )
        else:
            masked = scheme == "zscore" and fingerprint.relative_size < 0.75
            normalisations.append(Normalisation(scheme, masked=masked))
    return tuple(normalisations)
