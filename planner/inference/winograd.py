"""Faster float32 convolutions for inference on a CPU.

Winograd's F(4, 3) (Lavin and Gray 2016) computes four outputs of a kernel of size 3 with 6
multiplications instead of 12, and differs from a direct convolution only by rounding. It is applied
along one axis: along a second, the transforms cost as much time as they save.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_BLOCK_SIZE = 4
_KERNEL_TRANSFORM = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_CHUNK_VALUES = 2**22  # of the input, so that the transforms stay in the processor's cache
# Below these, the transforms cost more than they save.
_MIN_WEIGHTS_PER_CHANNEL, _MIN_VOXELS, _MIN_MULTIPLICATIONS = 192, 1024, 2**27


class FastConvolutions(TorchFunctionMode):
    """Within this context, the thread's convolutions use the fastest of oneDNN's methods.

    They must be in float32 on the CPU, without autocast and gradients, and state their stride and
    padding for each axis.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function in (torch.conv2d, torch.conv3d):
            return _convolve(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (),
    groups: int = 1,
) -> Tensor:
    output_channels, input_channels, *kernel = weight.shape
    dilation = dilation or [1] * len(kernel)
    is_plain = {*stride, *dilation, groups} == {1} and list(padding) == [k // 2 for k in kernel]
    if is_plain and max(kernel) == 1:
        return functional.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
    voxel_count = x.numel() // x.shape[1]
    if (
        is_plain
        and bias is None
        and set(kernel) <= {1, 3}
        and weight.numel() >= _MIN_WEIGHTS_PER_CHANNEL * (input_channels + output_channels)
        and voxel_count >= _MIN_VOXELS
        and voxel_count * weight.numel() >= _MIN_MULTIPLICATIONS
    ):
        return convolve_winograd(x, weight)
    # For one small sample, `conv3d` would select PyTorch's own kernel, which is half as fast.
    return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)


def convolve_winograd(x: Tensor, weight: Tensor) -> Tensor:
    """Return the zero-padded convolution of `x`, in channels-last format.

    The kernel's sizes must be 1 or 3, and at least one must be 3.
    """
    x, weight = x.movedim(1, -1), weight.movedim(1, -1)
    axis = weight.shape.index(3, 1)
    size, ones = x.shape[axis], [1] * (x.ndim - 2)
    kernels = torch.tensordot(weight.new_tensor(_KERNEL_TRANSFORM), weight, ([1], [axis]))
    kernels = kernels.unsqueeze(axis + 1).movedim(-1, 2)
    padding = [kernel_size // 2 for kernel_size in kernels.shape[3:]]
    output = x.new_empty(*x.shape[:-1], len(weight))
    chunk_size = _BLOCK_SIZE * max(1, _CHUNK_VALUES * size // (_BLOCK_SIZE * x.numel()))
    for index, chunk in enumerate(output.split(chunk_size, axis)):
        start = index * chunk_size
        stop = start + chunk.shape[axis] + -chunk.shape[axis] % _BLOCK_SIZE
        parts = _transform_input(_slice_with_zeros(x, axis, start - 1, stop + 1), axis)
        products = [
            torch.mkldnn_convolution(part.movedim(-1, 1), kernel, None, padding, ones, ones, 1)
            for part, kernel in zip(parts, kernels, strict=True)
        ]
        _transform_output([product.movedim(1, -1) for product in products], chunk, axis)
    return output.movedim(-1, 1)


def _slice_with_zeros(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    before, after = max(0, -start), max(0, stop - x.shape[axis])
    inside = x.narrow(axis, start + before, stop - start - before - after)
    padding = [0, 0] * (x.ndim - 1 - axis) + [before, after]
    return functional.pad(inside, padding) if before or after else inside


def _transform_input(x: Tensor, axis: int) -> Iterator[Tensor]:
    """Yield the six transformed inputs. Each may be overwritten by the next."""
    d0, d1, d2, d3, d4, d5 = x.unfold(axis, 6, _BLOCK_SIZE).unbind(-1)
    even = d4 - d2
    first = d0 - d2
    yield torch.add(even, first, alpha=4, out=first)
    first, second = torch.sub(d4, d2, alpha=4, out=first), d3.sub(d1, alpha=4)
    yield first + second
    yield first.sub_(second)
    odd = torch.sub(d3, d1, out=second)
    yield torch.add(even, odd, alpha=2, out=first)
    yield even.sub_(odd, alpha=2)
    yield torch.sub(d5, d3, out=first).sub_(odd, alpha=4)


def _transform_output(products: Sequence[Tensor], output: Tensor, axis: int) -> None:
    """Fill `output`, whose last block may be incomplete. Overwrites `products`."""
    m0, m1, m2, m3, m4, m5 = products
    first_sum, first_difference = m1 + m2, m1.sub_(m2)
    second_sum, second_difference = torch.add(m3, m4, out=m2), m3.sub_(m4)
    terms = (
        (m0.add_(first_sum), second_sum),
        (first_difference, second_difference),
        (first_sum, second_sum),
        (m5.add_(first_difference), second_difference),
    )
    for offset, (first, second) in enumerate(terms):
        target = output[(slice(None),) * axis + (slice(offset, None, _BLOCK_SIZE),)]
        first, second = (term.narrow(axis, 0, target.shape[axis]) for term in (first, second))
        torch.add(first, second, alpha=2**offset, out=target)
