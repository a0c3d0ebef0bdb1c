"""Instance norm and leaky ReLU for channels-last tensors on a GPU, as fused Triton kernels.

PyTorch's instance norm converts to channels-first and back. These kernels read the input twice,
write the output once, and save only the input. They use no atomics, so they are deterministic.
Tensors are contiguous, with the axes (sample, voxel, channel).
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

_BLOCK_VALUES = 4096
_PROGRAM_COUNT = 1024  # enough to fill the largest GPU
_UNSPECIALISED = ["voxel_count", "chunk_size"]  # otherwise each shape may compile again


@triton.jit
def _load_moments(x, sums, channels, voxel_count, channel_count, epsilon):
    """Return one sample's mean and reciprocal standard deviation."""
    mask = channels < channel_count
    shift = tl.load(x + channels, mask, 0).to(tl.float32)
    mean = tl.load(sums + channels, mask, 0) / voxel_count
    variance = tl.load(sums + channel_count + channels, mask, 0) / voxel_count - mean * mean
    return shift + mean, tl.rsqrt(tl.maximum(variance, 0) + epsilon)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _run_pass(
    x,
    gradient,
    output,
    partial_sums,
    sums,
    gradient_sums,
    weight,
    bias,
    voxel_count,
    chunk_size,
    channel_count,
    slope,
    epsilon,
    IS_BACKWARD: tl.constexpr,
    IS_REDUCTION: tl.constexpr,
    BLOCK_VOXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """Process one block of channels in one chunk of one sample's voxels.

    Each direction has a reduction, which writes two `partial_sums` per channel, and then a pass
    that writes `output`. The forward sums are of the values less the first voxel's, and of their
    squares. The backward sums are the gradients of `bias` and of `weight`.
    """
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    chunk, sample = tl.program_id(1), tl.program_id(2).to(tl.int64)
    is_channel = channels < channel_count
    sample_offset, sums_offset = sample * voxel_count * channel_count, sample * 2 * channel_count
    if IS_REDUCTION and not IS_BACKWARD:
        # Subtracting a typical value avoids cancellation in the variance.
        mean = tl.load(x + sample_offset + channels, is_channel, 0).to(tl.float32)
    else:
        mean, inverse_std = _load_moments(
            x + sample_offset, sums + sums_offset, channels, voxel_count, channel_count, epsilon
        )
        scale = tl.load(weight + channels, is_channel, 0).to(tl.float32)
        shift = tl.load(bias + channels, is_channel, 0).to(tl.float32)
    if IS_BACKWARD and not IS_REDUCTION:
        pointers = gradient_sums + sums_offset + channels
        first_mean = tl.load(pointers, is_channel, 0) / voxel_count
        second_mean = tl.load(pointers + channel_count, is_channel, 0) / voxel_count
    first_sum = tl.zeros((BLOCK_VOXELS, BLOCK_CHANNELS), tl.float32)
    second_sum = tl.zeros((BLOCK_VOXELS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, chunk_size, BLOCK_VOXELS):
        voxels = chunk.to(tl.int64) * chunk_size + start + tl.arange(0, BLOCK_VOXELS)
        mask = (voxels < voxel_count)[:, None] & is_channel[None, :]
        offsets = sample_offset + voxels[:, None] * channel_count + channels[None, :]
        centred = tl.where(mask, tl.load(x + offsets, mask, 0).to(tl.float32) - mean[None, :], 0)
        if IS_REDUCTION and not IS_BACKWARD:
            first_sum += centred
            second_sum += centred * centred
        else:
            normalised = centred * inverse_std[None, :]
            affine = normalised * scale[None, :] + shift[None, :]
            if IS_BACKWARD:
                upstream = tl.load(gradient + offsets, mask, 0).to(tl.float32)
                upstream = tl.where(affine > 0, upstream, slope * upstream)
                if IS_REDUCTION:
                    first_sum += upstream
                    second_sum += upstream * normalised
                else:
                    residual = upstream - first_mean[None, :] - normalised * second_mean[None, :]
                    tl.store(output + offsets, residual * (scale * inverse_std)[None, :], mask)
            else:
                tl.store(output + offsets, tl.where(affine > 0, affine, slope * affine), mask)
    if IS_REDUCTION:
        row = partial_sums + (sample * tl.num_programs(1) + chunk) * 2 * channel_count + channels
        tl.store(row, tl.sum(first_sum, 0), is_channel)
        tl.store(row + channel_count, tl.sum(second_sum, 0), is_channel)


def _run_direction(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    constants: tuple[float, float],
    gradient: Tensor | None = None,
    sums: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the sums of the forward pass or, with `gradient`, the backward pass."""
    sample_count, voxel_count, channel_count = x.shape
    block_channels = 32 if channel_count > 16 else 16
    block_voxels = _BLOCK_VALUES // block_channels
    block_count = -(-channel_count // block_channels)
    max_chunk_count = max(1, _PROGRAM_COUNT // (sample_count * block_count))
    chunk_size = -(-voxel_count // (max_chunk_count * block_voxels)) * block_voxels
    chunk_count = -(-voxel_count // chunk_size)
    output = torch.empty_like(x)
    partial_sums = x.new_empty((sample_count, chunk_count, 2, channel_count), dtype=torch.float32)

    def launch_kernel(new_sums: Tensor, is_reduction: bool) -> None:
        _run_pass[block_count, chunk_count, sample_count](
            *(x, x if gradient is None else gradient, output, partial_sums),
            *(new_sums if sums is None else sums, new_sums, weight, bias),
            *(voxel_count, chunk_size, channel_count, *constants),
            *(gradient is not None, is_reduction, block_voxels, block_channels),
            enable_fp_fusion=True,
        )

    with torch.cuda.device_of(x):  # Triton launches on the current device
        launch_kernel(partial_sums, is_reduction=True)
        new_sums = partial_sums.sum(1)
        launch_kernel(new_sums, is_reduction=False)
    return output, new_sums


class FusedInstanceNorm(torch.autograd.Function):
    """`apply(x, weight, bias, slope, epsilon)` normalises `x` and applies a leaky ReLU."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor, slope: float, epsilon: float
    ) -> Tensor:
        context.constants = float(slope), epsilon
        output, sums = _run_direction(x, weight, bias, context.constants)
        context.save_for_backward(x, weight, bias, sums)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, sums = context.saved_tensors
        input_gradient, gradient_sums = _run_direction(
            x, weight, bias, context.constants, gradient.contiguous(), sums
        )
        bias_gradient, weight_gradient = gradient_sums.sum(0)
        return input_gradient, weight_gradient, bias_gradient, None, None


def verify_kernels(device: torch.device) -> None:
    """Raise an error unless the output and the gradients on `device` equal PyTorch's."""
    generator, slope, epsilon = torch.Generator().manual_seed(0), 0.5, 1e-5
    with torch.inference_mode(False), torch.enable_grad():
        *inputs, gradient = (
            torch.randn(shape, generator=generator).to(device).requires_grad_()
            for shape in ((2, 150, 48), (48,), (48,), (2, 150, 48))
        )
        x, weight, bias = inputs
        normalised = functional.instance_norm(x.mT, weight=weight, bias=bias, eps=epsilon).mT
        outputs = (
            FusedInstanceNorm.apply(*inputs, slope, epsilon),
            functional.leaky_relu(normalised, slope),
        )
        actual, expected = ((y, *torch.autograd.grad(y, inputs, gradient)) for y in outputs)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
