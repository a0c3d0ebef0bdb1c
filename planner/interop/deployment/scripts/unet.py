"""The U-Net in plain PyTorch layers, which every exporter and runtime supports.

It takes the state dict of the network that was trained.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Size = Sequence[int]


def _get_layer_class(name: str, kernel: Size) -> Any:
    return getattr(nn, f"{name}{len(kernel)}d")


class _Convolution(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: Size, stride: Size | int = 1, bias: bool = True
    ) -> None:
        super().__init__()
        padding = [size // 2 for size in kernel]
        convolution = _get_layer_class("Conv", kernel)
        self.conv = convolution(inputs, outputs, kernel, stride, padding, bias=bias)
        self.norm = _get_layer_class("InstanceNorm", kernel)(outputs, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class _PlainBlock(_Convolution):
    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self.norm(self.conv(x)))


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: Size, stride: Size | int = 1) -> None:
        super().__init__()
        self.first = _PlainBlock(inputs, outputs, kernel, stride)
        self.second = _Convolution(outputs, outputs, kernel)
        self.pool = _get_layer_class("AvgPool", kernel)(stride) if stride != 1 else nn.Identity()
        self.project: nn.Module = nn.Identity()
        if inputs != outputs:
            self.project = _Convolution(inputs, outputs, [1] * len(kernel), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self.second(self.first(x)) + self.project(self.pool(x)))


class UNet(nn.Module):
    """Maps (sample, channel, *patch) images to logits. The lists have an entry per stage."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        features: Size,
        kernels: Sequence[Size],
        strides: Sequence[Size],
        encoder_depths: Size,
        decoder_depths: Size,
        residual: bool,
        background_classes: int,
    ) -> None:
        super().__init__()
        self.stem = _PlainBlock(in_channels, features[0], kernels[0]) if residual else nn.Identity()
        self.encoder, self.upsample, self.decoder, self.heads = (nn.ModuleList() for _ in range(4))
        self.background_heads = nn.ModuleList()
        block = _ResidualBlock if residual else _PlainBlock
        inputs = features[0] if residual else in_channels
        for stage, (width, kernel) in enumerate(zip(features, kernels, strict=True)):
            blocks = [block(width, width, kernel) for _ in range(encoder_depths[stage] - 1)]
            self.encoder.append(
                nn.Sequential(block(inputs, width, kernel, strides[stage]), *blocks)
            )
            inputs = width
        for stage, depth in enumerate(decoder_depths):
            width, kernel, stride = features[stage], kernels[stage], strides[stage + 1]
            transposed = _get_layer_class("ConvTranspose", kernel)
            self.upsample.append(transposed(features[stage + 1], width, stride, stride))
            blocks = [_PlainBlock(width, width, kernel) for _ in range(depth - 1)]
            self.decoder.append(nn.Sequential(_PlainBlock(2 * width, width, kernel), *blocks))
            self.heads.append(_get_layer_class("Conv", kernel)(width, out_channels, 1))
            if background_classes:
                head = _get_layer_class("Conv", kernel)(width, background_classes, 1)
                self.background_heads.append(head)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        for index in reversed(range(len(self.decoder))):
            x = self.decoder[index](torch.cat([self.upsample[index](x), skips[index]], dim=1))
        logits = self.heads[0](x)
        if len(self.background_heads) == 0:
            return logits
        background = torch.cat([logits[:, :1], self.background_heads[0](x)], dim=1)
        return torch.cat([background.amax(dim=1, keepdim=True), logits[:, 1:]], dim=1)
