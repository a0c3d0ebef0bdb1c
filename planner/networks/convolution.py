"""Channels-last convolutions, which stay fast on a CPU without oneDNN, such as Apple's.

PyTorch's fallback copies a volume once per kernel element, value by value, in channels-first
format. Here it is copied once per kernel column, and the rest is matrix products.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from siteadapt.planner.runtime.device import has_onednn


def convolve(x: Tensor, weight: Tensor, stride: Sequence[int]) -> Tensor:
    """Convolve in 2D or 3D, without a bias. Each side is zero-padded by half the odd kernel."""
    padding = [size // 2 for size in weight.shape[2:]]
    # An export or an operation count must see the same convolution on every machine.
    if x.is_cpu and not (has_onednn() or is_in_torch_dispatch_mode() or torch.jit.is_tracing()):
        if max(stride) == 1 and not torch.is_autocast_enabled("cpu"):
            output = _MatrixConvolution.apply(x.movedim(1, -1), weight.movedim(1, -1))
            return output.movedim(-1, 1)
        if x.ndim == 5:
            return _convolve_by_slices(x, weight, stride, padding)
    function = functional.conv2d if x.ndim == 4 else functional.conv3d
    return function(x, weight, None, stride, padding)


def _convolve_by_slices(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Compute a 3D convolution as a 2D one, with neighbouring slices as further channels."""
    padded = functional.pad(x.movedim(1, -1), (0, 0, 0, 0, 0, 0, padding[0], padding[0]))
    stacks = [padded[:, z : z + x.shape[2] : stride[0]] for z in range(weight.shape[2])]
    slices = torch.cat(stacks, -1).flatten(0, 1).movedim(-1, 1)
    kernel = weight.permute(0, 3, 4, 2, 1).flatten(3).movedim(-1, 1)
    output = functional.conv2d(slices, kernel, None, stride[1:], padding[1:])
    return output.unflatten(0, (len(x), -1)).transpose(1, 2)


class _MatrixConvolution(torch.autograd.Function):
    """A convolution of stride 1. The input, the weight and the output have their channels last."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _multiply_windows(_list_windows(x, weight.shape[1:-1]), weight, x.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = context.saved_tensors
        kernel, axes = weight.shape[1:-1], list(range(1, weight.ndim - 1))
        # Both gradients are products with the windows of `gradient`, under the flipped kernel.
        windows, input_gradient = _list_windows(gradient, kernel), None
        if context.needs_input_grad[0]:
            input_gradient = _multiply_windows(windows, weight.flip(axes).transpose(0, -1), x.shape)
        voxels = _pad_voxels(x, kernel, column_padding=0).flatten(0, -2)
        products = torch.stack([window.T @ voxels for window in windows])
        weight_gradient = products.view(*kernel, len(weight), -1).movedim(-2, 0).flip(axes)
        return input_gradient, weight_gradient


def _pad_voxels(x: Tensor, kernel: Sequence[int], column_padding: int) -> Tensor:
    """Pad both ends of the columns, and the end of the other axes, which also precedes the next."""
    ends = [edge for size in reversed(kernel[:-1]) for edge in (0, size // 2)]
    return functional.pad(x, (0, 0, column_padding, column_padding, *ends))


def _list_windows(x: Tensor, kernel: Sequence[int]) -> list[Tensor]:
    """Return a (padded voxel, kernel column × channel) matrix for each row of the kernel.

    They are views of one buffer, at the offset of that row's neighbour.
    """
    channel_count = x.shape[-1]
    padded = _pad_voxels(x, kernel, kernel[-1] // 2)
    windows = padded.flatten(-2).unfold(-1, kernel[-1] * channel_count, channel_count)
    *grid, window_size = windows.shape
    voxel_count = math.prod(grid)
    strides = [math.prod(grid[axis + 2 :]) for axis in range(len(kernel) - 1)]
    shifts = (range(0, size * step, step) for size, step in zip(kernel[:-1], strides, strict=True))
    offsets = list(map(sum, product(*shifts)))
    margin = offsets[-1] // 2
    buffer = x.new_empty(voxel_count + 2 * margin, window_size)
    buffer[:margin] = buffer[margin + voxel_count :] = 0
    buffer[margin : margin + voxel_count].view(windows.shape).copy_(windows)
    return [buffer[offset : offset + voxel_count] for offset in offsets]


def _multiply_windows(windows: list[Tensor], weight: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the convolution of the input of `shape` from which `windows` were made."""
    matrices = weight.reshape(len(weight), len(windows), -1).unbind(1)
    output = windows[0] @ matrices[0].T
    for window, matrix in zip(windows[1:], matrices[1:], strict=True):
        output.addmm_(window, matrix.T)
    sizes = zip(shape[1:-2], weight.shape[1:-2], strict=True)
    padded = output.view(shape[0], *(size + side // 2 for size, side in sizes), shape[-2], -1)
    return padded[tuple(map(slice, shape[:-1]))].clone(memory_format=torch.contiguous_format)
