"""From an image to its mask, with the settings in pipeline.json and any runtime's networks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
from scipy import ndimage, special

from . import geometry
from .geometry import Array, Image, Settings
from .intensities import conform_channels, normalise_channels
from .modality import convert_modality

# Maps a float32 (1, channel, *patch) array to logits of the shape (1, output, *patch).
Network = Callable[[Array], Array]

_MAX_RESOLUTION_RATIO = 50
_SLICE_SPACING_2D = 999  # relative to the pixel size


@dataclass(frozen=True, eq=False)
class _Logits:
    """Logits on the network's grid, which are resampled one channel at a time to save memory."""

    array: Array
    shape: tuple[int, ...]
    coarse_axis: int | None
    axis_map: Array

    def __iter__(self) -> Iterator[Array]:
        for channel in self.array:
            resized = geometry.resize_linear(channel, self.shape, self.coarse_axis)
            yield geometry.apply_axis_map(resized[None], self.axis_map.T)[0]


def segment_image(image: Image, settings: Settings, networks: Sequence[Network]) -> Array:
    """Return the (slice, row, column) mask of `image`, with the values of the training labels.

    `networks` has an entry for each of `settings["networks"]`.
    """
    array = conform_channels(image.array, settings)
    spacing = _compute_spacing(image, settings)
    array = convert_modality(array, spacing, settings["modality_windows"])
    (box,) = ndimage.find_objects(array.any(axis=0).view(np.uint8)) or [(slice(None),) * 3]
    cropped = array[(slice(None), *box)]

    def predict_stage(stage: Settings) -> _Logits:
        prior = None
        if stage["previous"]:
            prior = _decode_classes([predict_stage(stage["previous"])], settings)
        axis_map = geometry.find_axis_map(image, stage["orientation"])
        return _predict_logits(cropped, prior, spacing, axis_map, stage, settings, networks)

    classes = np.zeros(array.shape[1:], np.uint8)
    classes[box] = _decode_classes(list(map(predict_stage, settings["members"])), settings)
    for group in settings["keep_largest"]:
        components, _ = ndimage.label(np.isin(classes, group), np.ones((3, 3, 3)))
        sizes = np.bincount(components[components > 0], minlength=1)
        classes[(components > 0) & (sizes < sizes.max())[components]] = 0
    values = settings["class_values"]
    return np.array(values, np.min_scalar_type(max(values)))[classes]


def _compute_spacing(image: Image, settings: Settings) -> Array:
    """Return the image's spacing in the model's unit: millimetres, or a 2D model's own pixel."""
    model_spacing, model_pixel_size = settings["source_spacing"], settings["source_pixel_size"]
    if image.affine is not None:
        spacing = np.linalg.norm(image.affine[:3, :3], axis=0)
    elif image.voxel_size is not None:
        spacing = np.array([image.voxel_size[0], *image.voxel_size][-3:])
    else:
        return np.array(settings["default_spacing"])
    if not model_pixel_size:
        return np.ones(3)
    slice_axis, _ = geometry.find_slice_axis(spacing, image.array.shape[1:])
    pixel_size = np.delete(spacing, slice_axis or 0)
    if abs(math.log(pixel_size.min() / min(model_pixel_size))) > math.log(_MAX_RESOLUTION_RATIO):
        raise ValueError(
            f"The image's pixel size is {pixel_size.tolist()} mm, but the training scans have "
            f"{model_pixel_size} mm. Correct its spacing or unit"
        )
    return spacing if model_spacing else spacing / model_pixel_size[0]


def _predict_logits(
    array: Array,
    prior: Array | None,
    spacing: Array,
    axis_map: Array,
    stage: Settings,
    settings: Settings,
    networks: Sequence[Network],
) -> _Logits:
    """Preprocess the cropped image, and run the networks of `stage` over it."""
    array = normalise_channels(geometry.apply_axis_map(array, axis_map), stage["normalisation"])
    shape, spacing = array.shape[1:], spacing @ np.abs(axis_map)
    if len(stage["spacing"]) == 2 and shape[0] == 1:
        spacing[0] = _SLICE_SPACING_2D * spacing.max()
    new_spacing = np.array([spacing[0], *stage["spacing"]][-3:])
    new_shape = np.rint(spacing / new_spacing * shape).clip(1).astype(int).tolist()
    coarse_axis = geometry.find_coarse_axis(spacing, new_spacing)
    resize = geometry.resize_cubic if stage["interpolation"] == "cubic" else geometry.resize_linear
    channels = [resize(channel, new_shape, coarse_axis) for channel in array]
    if prior is not None:
        prior = geometry.apply_axis_map(prior[None], axis_map)[0]
        prior = geometry.resize_classes(prior, new_shape, coarse_axis)
        channels += [prior == index for index in range(1, len(settings["class_values"]))]
    logits = _predict_tiles(
        np.stack(channels, dtype=np.float32),
        stage,
        [networks[index] for index in stage["networks"]],
        len(settings["outputs"]),
    )
    return _Logits(logits, shape, geometry.find_coarse_axis(new_spacing, spacing), axis_map)


def _predict_tiles(
    array: Array, stage: Settings, networks: Sequence[Network], output_count: int
) -> Array:
    """Average the logits over `networks`, flips and overlapping tiles with Gaussian weights."""
    patch, shape = [1, *stage["patch"]][-3:], array.shape[1:]
    missing = np.subtract(patch, shape).clip(0)
    array = np.pad(array, [(0, 0), *zip(missing // 2, missing - missing // 2, strict=True)])
    # Tiles that all overlap by half get one flip each, and are blended more widely.
    excess = np.subtract(array.shape[1:], patch)
    is_alternating = (
        stage["alternate_flips"]
        and len(stage["flips"]) == 2
        and np.count_nonzero(excess) >= 2
        and all(2 * excess <= patch)
    )
    tiles_by_axis = [
        enumerate(_list_tiles(size, tile_size, stage["overlap"], 4 if is_alternating else 8))
        for size, tile_size in zip(array.shape[1:], patch, strict=True)
    ]
    logits = np.zeros((output_count, *array.shape[1:]), np.float32)
    for tile in product(*tiles_by_axis):
        indices, parts = zip(*tile, strict=True)
        box, axis_weights = zip(*parts, strict=True)
        flips = [stage["flips"][sum(indices) % 2]] if is_alternating else stage["flips"]
        weights = reduce(np.multiply.outer, axis_weights) / (len(networks) * len(flips))
        inputs = array[(slice(None), *box)].reshape(1, -1, *stage["patch"])
        for network, flip in product(networks, flips):
            axes = tuple(2 + axis for axis in flip)
            outputs = np.flip(network(np.flip(inputs, axes).copy()), axes)
            logits[(slice(None), *box)] += outputs.reshape(-1, *patch) * weights
    return logits[(slice(None), *map(slice, missing // 2, missing // 2 + shape))]


def _list_tiles(
    size: int, tile_size: int, overlap: float, sigmas_per_tile: int
) -> list[tuple[slice, Array]]:
    """Return evenly spaced tiles along one axis, with weights that sum to 1 at each voxel."""
    gap_count = math.ceil((size - tile_size) / max(1, (1 - overlap) * tile_size))
    step = (size - tile_size) / max(gap_count, 1)
    starts = [round(step * index) for index in range(gap_count + 1)]
    tiles = [slice(start, start + tile_size) for start in starts]
    sigma = tile_size / sigmas_per_tile
    gaussian = np.exp(-(((np.arange(tile_size) - tile_size // 2) / sigma) ** 2) / 2)
    total = np.zeros(size)
    for tile in tiles:
        total[tile] += gaussian
    return [(tile, (gaussian / total[tile]).astype(np.float32)) for tile in tiles]


def _decode_classes(members: Sequence[_Logits], settings: Settings) -> Array:
    """Return class indices, from one member's logits or the mean of several's probabilities."""
    region_classes = settings["region_classes"]
    scores, threshold = iter(members[0]), 0.0
    if len(members) > 1:
        probabilities = (_iterate_probabilities(m, bool(region_classes)) for m in members)
        scores = (np.mean(channels, axis=0) for channels in zip(*probabilities, strict=True))
        threshold = 0.5
    highest = next(scores)
    classes = np.zeros(highest.shape, np.uint8)
    if region_classes:
        classes[highest > threshold] = region_classes[0]
    for index, score in enumerate(scores, 1):
        if region_classes:
            classes[score > threshold] = region_classes[index]
        else:
            classes[score > highest] = index
            highest = np.maximum(highest, score)
    return classes


def _iterate_probabilities(logits: _Logits, has_regions: bool) -> Iterator[Array]:
    if has_regions:
        return map(special.expit, logits)
    log_sum = reduce(np.logaddexp, logits)
    return (np.exp(channel - log_sum) for channel in logits)
