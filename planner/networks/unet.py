"""nnU-Net's plain and residual-encoder U-Nets (Isensee et al. 2021, 2024)."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from siteadapt.planner.networks.base import SegmentationNetwork
from siteadapt.planner.networks.convolution import convolve
from siteadapt.planner.networks.norm import InstanceNorm
from siteadapt.planner.planning.plan import Architecture

LEAKY_RELU_SLOPE = 0.01
_MAX_CONCATENATION_BYTES = 2**26
Size = Sequence[int]


def _make_convolution(
    in_channels: int, out_channels: int, kernel: Size, **options: Any
) -> nn.Module:
    layer: Any = nn.Conv2d if len(kernel) == 2 else nn.Conv3d
    return layer(
        in_channels, out_channels, kernel, padding=[size // 2 for size in kernel], **options
    )


class ConvNormActivation(nn.Module):
    """Convolution, instance norm and, unless `linear`, leaky ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Size,
        stride: Size | int = 1,
        *,
        linear: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.conv = _make_convolution(in_channels, out_channels, kernel, stride=stride, bias=bias)
        self.norm = InstanceNorm(out_channels, 1 if linear else LEAKY_RELU_SLOPE)

    def forward(self, x: Tensor) -> Tensor:
        # The norm cancels the bias, which exists only for compatibility with nnU-Net's weights.
        conv: Any = self.conv
        return self.norm(convolve(x, conv.weight, conv.stride))

    def forward_split_input(self, halves: list[Tensor]) -> Tensor:
        """Apply the block to the concatenation of `halves`, without allocating it.

        Empties `halves`, so that each is freed after use.
        """
        conv: Any = self.conv
        first, second = conv.weight.chunk(2, dim=1)
        x = convolve(halves.pop(), second, conv.stride)
        return self.norm(x.add_(convolve(halves.pop(), first, conv.stride)))


def _apply_transposed_convolution(x: Tensor, layer: Any) -> Tensor:
    """Apply a transposed convolution whose kernel equals its stride; return channels last.

    As a matrix product it takes a third of the time.
    """
    ndim, stride = x.ndim - 2, layer.stride
    weight = layer.weight.movedim((1, 0), (-2, -1)).flatten(0, -2)
    blocks = functional.linear(x.movedim(1, -1), weight, layer.bias.repeat(math.prod(stride)))
    blocks = blocks.unflatten(-1, (*stride, -1))
    interleaved = [axis + offset for axis in range(1, ndim + 1) for offset in (0, ndim)]
    sizes = [size * step for size, step in zip(x.shape[2:], stride, strict=True)]
    return blocks.permute(0, *interleaved, -1).reshape(len(x), *sizes, -1)


def _concatenate_channels(halves: list[Tensor]) -> Tensor:
    """Concatenate two tensors in channels-last format. Empties `halves`."""
    return torch.cat([halves.pop(0).movedim(1, -1), halves.pop().movedim(1, -1)], -1).movedim(-1, 1)


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut (ResNet-D). Initially it computes the shortcut alone."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: Size, stride: Size | int = 1
    ) -> None:
        super().__init__()
        self.first = ConvNormActivation(in_channels, out_channels, kernel, stride)
        self.second = ConvNormActivation(out_channels, out_channels, kernel, linear=True)
        nn.init.zeros_(self.second.norm.weight)
        pool: Any = nn.AvgPool2d if len(kernel) == 2 else nn.AvgPool3d
        is_strided = not isinstance(stride, int) and max(stride) > 1
        self.pool = pool(stride) if is_strided else nn.Identity()
        self.project = (
            ConvNormActivation(
                in_channels, out_channels, [1] * len(kernel), linear=True, bias=False
            )
            if in_channels != out_channels
            else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu_(
            self.second(self.first(x)) + self.project(self.pool(x)), LEAKY_RELU_SLOPE
        )


class UNet(SegmentationNetwork):
    """The built-in U-Net. `upsample`, `decoder` and `heads` are indexed finest stage first."""

    def __init__(
        self, architecture: Architecture, input_channels: int, output_channels: int
    ) -> None:
        super().__init__()
        features, kernels, strides = (
            architecture.features,
            architecture.kernels,
            architecture.strides,
        )
        ndim = len(kernels[0])
        residual = architecture.residual
        self.stem = (
            ConvNormActivation(input_channels, features[0], kernels[0])
            if residual
            else nn.Identity()
        )
        block = ResidualBlock if residual else ConvNormActivation
        stage_inputs = (features[0] if residual else input_channels, *features)
        self.encoder = nn.ModuleList(
            nn.Sequential(
                block(stage_inputs[stage], features[stage], kernels[stage], strides[stage]),
                *(
                    block(features[stage], features[stage], kernels[stage])
                    for _ in range(depth - 1)
                ),
            )
            for stage, depth in enumerate(architecture.encoder_depths)
        )
        transposed_class: Any = nn.ConvTranspose2d if ndim == 2 else nn.ConvTranspose3d
        self.upsample = nn.ModuleList(
            transposed_class(features[stage], features[stage - 1], strides[stage], strides[stage])
            for stage in range(1, len(features))
        )
        self.decoder = nn.ModuleList(
            nn.Sequential(
                ConvNormActivation(2 * features[stage], features[stage], kernels[stage]),
                *(
                    ConvNormActivation(features[stage], features[stage], kernels[stage])
                    for _ in range(depth - 1)
                ),
            )
            for stage, depth in enumerate(architecture.decoder_depths)
        )
        self.heads = nn.ModuleList(
            _make_convolution(width, output_channels, [1] * ndim) for width in features[:-1]
        )
        self.background_heads = nn.ModuleList(
            _make_convolution(width, architecture.background_classes, [1] * ndim)
            for width in features[:-1]
            if architecture.background_classes
        )
        for module in self.modules():
            # Initialising on the meta device would import the compiler, which takes a second.
            if isinstance(module, nn.modules.conv._ConvNd) and not module.weight.is_meta:
                nn.init.kaiming_normal_(module.weight, a=LEAKY_RELU_SLOPE)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def get_hidden_weights(self) -> list[nn.Parameter]:
        """Return every kernel except the first, the upsampling's and the heads'."""
        blocks = [layer for layer in self.modules() if isinstance(layer, ConvNormActivation)]
        return [block.get_parameter("conv.weight") for block in blocks[1:]]

    def encode(self, x: Tensor) -> list[Tensor]:
        """Return each encoder stage's output, finest first."""
        x = self.stem(x)
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        return skips

    def forward(self, x: Tensor, output_count: int = 1) -> list[Tensor]:
        """Return the logits of the `output_count` finest resolutions, finest first."""
        return self.decode(self.encode(x), output_count)

    def decode(self, skips: list[Tensor], output_count: int = 1) -> list[Tensor]:
        """Return the logits for `encode`'s result. Empties `skips`, so that each is freed early."""
        x = skips.pop()
        logits = []
        for stage in reversed(range(len(self.decoder))):
            # No reference to a layer's input is retained: these are the largest tensors.
            halves = [
                _apply_transposed_convolution(x, self.upsample[stage]).movedim(-1, 1),
                skips.pop(),
            ]
            del x
            first, *remaining_blocks = cast(
                Iterable[ConvNormActivation], self.decoder[stage].children()
            )
            if torch.is_grad_enabled() or halves[0].nbytes <= _MAX_CONCATENATION_BYTES:
                x = first(_concatenate_channels(halves))
            else:
                x = first.forward_split_input(halves)
            for block in remaining_blocks:
                x = block(x)
            if stage < output_count:
                logits.append(self._apply_head(x, stage))
        return logits[::-1]

    def _apply_head(self, x: Tensor, stage: int) -> Tensor:
        logits = self.heads[stage](x)
        if not self.background_heads:
            return logits
        # Unlike amax, max keeps only an index for the backward pass.
        hidden = self.background_heads[stage](x).max(dim=1, keepdim=True).values
        return torch.cat([torch.maximum(logits[:, :1], hidden), logits[:, 1:]], dim=1)
