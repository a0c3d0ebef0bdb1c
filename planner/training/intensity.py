"""Intensity augmentation of (channel, slice, row, column) patches."""

import math

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.runtime.device import upload_tensor
from siteadapt.planner.training.spatial import is_augmented_in_plane

_ZERO_THRESHOLD = 1e-4
_HIDDEN_WIDTHS = (2, 2, 2)


def augment_intensity(image: Tensor, plan: Plan, rng: Generator, strength: float = 1.0) -> Tensor:
    """Apply nnU-Net's intensity transforms, after those that simulate a change of scanner.

    The latter need `training.augmentation` to be "scanner". `strength` multiplies the probability
    of each transform.
    """
    schemes = plan.preprocessing.normalisation
    is_scanner = plan.training.augmentation == "scanner"
    in_plane = is_augmented_in_plane(plan)

    def sample_bernoulli(probability: float) -> bool:
        return rng.random() < probability * strength

    # CT is augmented too, although it is calibrated, so that the model can be adapted to MR.
    if plan.training.convolved_share and sample_bernoulli(plan.training.convolved_share):
        image = blend_random_convolution(image, in_plane, rng)
    augmented = image.clone()
    if is_scanner and sample_bernoulli(0.4):
        field = sample_bias_field(image.shape[1:], image.device, rng)
        for index in range(len(image)):
            augmented[index] = apply_bias_field(augmented[index], field)
    if is_scanner and sample_bernoulli(0.25):
        for index in range(len(image)):
            augmented[index] = remap_intensities(augmented[index], rng)
    if sample_bernoulli(0.2 if is_scanner else 0.1):
        augmented += _sample_noise(image, rng) * (
            rng.random() * (0.25 * _compute_std(image) if is_scanner else 0.1)
        )

    blur, brightness, contrast, low_resolution, inverse_gamma, gamma = map(
        sample_bernoulli, (0.2, 0.15, 0.15, 0.25, 0.1, 0.3)
    )
    for index, channel in enumerate(augmented):
        if blur and rng.random() < 0.5:
            channel = _apply_gaussian_blur(channel, rng)
        if brightness:
            channel = channel * _sample_factor(0.75, 1.25, rng)
        if contrast:
            stretched = torch.lerp(channel.mean(), channel, _sample_factor(0.75, 1.25, rng))
            channel = stretched.clamp(*channel.aminmax())
        if low_resolution and rng.random() < 0.5:
            channel = simulate_low_resolution(channel, rng.uniform(0.5, 1), in_plane)
        if inverse_gamma:
            channel = -apply_gamma(-channel, _sample_factor(0.7, 1.5, rng))
        if gamma:
            channel = apply_gamma(channel, _sample_factor(0.7, 1.5, rng))
        # Padding and masked background are zero at inference too.
        if is_scanner or schemes[index].masked:
            channel = channel * (image[index].abs() > _ZERO_THRESHOLD)
        augmented[index] = channel
    return augmented


def _sample_noise(like: Tensor, rng: Generator) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(int(rng.integers(2**63)))
    return torch.empty_like(like).normal_(generator=generator)


def _sample_factor(low: float, high: float, rng: Generator) -> float:
    return rng.uniform(low, 1) if rng.random() < 0.5 else rng.uniform(1, high)


def _compute_std(image: Tensor) -> Tensor:
    return (image - image.mean()).square().mean().sqrt()


def _match_moments(image: Tensor, original: Tensor) -> Tensor:
    return (image - image.mean()) * (
        _compute_std(original) / (_compute_std(image) + 1e-8)
    ) + original.mean()


def _rescale_to_unit_range(channel: Tensor) -> Tensor:
    low, high = channel.aminmax()
    return (channel - low) / (high - low + 1e-7)


def apply_gamma(channel: Tensor, exponent: float) -> Tensor:
    """Apply a gamma curve, preserving the mean and the standard deviation."""
    return _match_moments(_rescale_to_unit_range(channel) ** exponent, channel)


def sample_bias_field(
    shape: torch.Size, device: torch.device, rng: Generator, std: float = 0.6
) -> Tensor:
    """Return a multiplicative bias field, with a Gaussian log-gain for each of three coils."""
    coil_count = 3
    widths = rng.uniform(0.1, 0.5, (coil_count, 1)) * max(shape)
    offsets = [(np.arange(size) - rng.uniform(0, size, (coil_count, 1))) / widths for size in shape]
    profiles = [np.exp(-(offset**2) / 2) for offset in offsets]
    profiles[0] *= rng.normal(0, std, (coil_count, 1))
    z, y, x = upload_tensor(torch.from_numpy(np.hstack(profiles)).float(), device).split(
        list(shape), 1
    )
    return ((z[:, :, None] * y[:, None]).movedim(0, -1) @ x).exp_()


def blend_random_convolution(image: Tensor, in_plane: bool, rng: Generator) -> Tensor:
    """Interpolate between `image` and its random convolution. Zero padding stays zero."""
    convolved = _match_moments(apply_random_convolution(image, in_plane, rng), image)
    blend = torch.lerp(image, convolved, rng.random())
    return _match_moments(blend, image) * (image.abs() > _ZERO_THRESHOLD)


def apply_bias_field(channel: Tensor, field: Tensor) -> Tensor:
    """Multiply by `field`, preserving the mean and the standard deviation."""
    return _match_moments((channel - channel.min()) * field, channel)


def remap_intensities(channel: Tensor, rng: Generator, std: float = 0.6) -> Tensor:
    """Apply a random increasing piecewise linear curve, which simulates another MR contrast."""
    knot_count = 6
    slopes = np.exp(rng.normal(0, std, knot_count))
    position = _rescale_to_unit_range(channel) * knot_count
    remapped = torch.zeros_like(channel)
    for knot, slope in enumerate(slopes.tolist()):
        remapped.add_((position - knot).clamp_(0, 1), alpha=slope)
    return _match_moments(remapped, channel)


def _apply_gaussian_blur(channel: Tensor, rng: Generator) -> Tensor:
    for axis, size in enumerate(channel.shape):
        if size == 1:
            continue
        positions = torch.arange(size, device=channel.device)
        sigma = rng.uniform(0.5, 1)
        distance = (positions - positions[:, None]).abs()
        kernel = torch.exp(-distance.clamp(max=8).square() / (2 * sigma**2))
        kernel *= distance <= math.ceil(3 * sigma)
        channel = (channel.movedim(axis, -1) @ (kernel / kernel.sum(dim=0))).movedim(-1, axis)
    return channel


def simulate_low_resolution(channel: Tensor, scale: float, in_plane: bool) -> Tensor:
    """Downsample by `scale` with nearest neighbours, and upsample linearly."""
    low_shape = [max(1, round(size * scale)) for size in channel.shape]
    if in_plane:
        planes = functional.interpolate(channel[None], low_shape[1:], mode="nearest-exact")
        return functional.interpolate(planes, channel.shape[1:], mode="bilinear")[0]
    volume = functional.interpolate(channel[None, None], low_shape, mode="nearest-exact")
    return functional.interpolate(volume, channel.shape, mode="trilinear")[0, 0]


def apply_random_convolution(image: Tensor, in_plane: bool, rng: Generator) -> Tensor:
    """Apply a shallow network with random weights (Ouyang et al. 2022).

    Shapes are preserved, while texture, colour and the sign of the contrast change.
    With `in_plane`, each slice is convolved separately.
    """

    def sample_weights(*shape: int) -> Tensor:
        return upload_tensor(torch.from_numpy(rng.normal(size=shape)).float(), image.device)

    def apply_layer(inputs: Tensor, width: int) -> Tensor:
        kernel_size = int(rng.choice([1, 3]))
        kernel = (1 if in_plane else kernel_size, kernel_size, kernel_size)
        padding = [size // 2 for size in reversed(kernel) for _ in range(2)]
        padded = functional.pad(inputs, padding, mode="replicate")
        return functional.conv3d(
            padded, sample_weights(width, inputs.shape[1], *kernel), sample_weights(width)
        )

    features = image[None]
    for width in _HIDDEN_WIDTHS:
        features = functional.leaky_relu(apply_layer(features, width))
    return apply_layer(features, len(image))[0]
