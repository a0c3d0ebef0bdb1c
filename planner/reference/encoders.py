"""Frozen encoders, which map (view, 3, row, column) images in [0, 1] to a grid of tokens."""

from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from siteadapt.planner.reference.weights_file import PRETRAINED_ENCODER

TOKEN_SIDE = 14  # pixels

_TAPPED_BLOCKS = (3, 6, 9, 12)
_HEAD_COUNT, _POSITION_GRID_SIDE = 6, 37
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MIND_CELLS = 4  # along each side of a token


class Encoder(nn.Module):
    """`work_per_token` is in the unit of `planning.budget`: U-Net voxels of equal time."""

    name: ClassVar[str]
    channel_count: ClassVar[int]
    work_per_token: ClassVar[float]


class PretrainedEncoder(Encoder):
    """DINOv2 ViT-S/14 (Oquab et al. 2023), tapped at several depths.

    It runs the weights of `transformers.Dinov2Model` itself, since importing that takes seconds.
    """

    name = PRETRAINED_ENCODER
    channel_count = 384 * len(_TAPPED_BLOCKS)
    work_per_token = 115

    def __init__(self, path: Path) -> None:
        super().__init__()
        for name, tensor in load_file(path).items():
            self.register_buffer(name.replace(".", "/"), tensor)

    def forward(self, views: Tensor) -> Tensor:
        mean, std = (views.new_tensor(v).view(3, 1, 1) for v in (_IMAGENET_MEAN, _IMAGENET_STD))
        tokens, states = self._embed_patches((views - mean) / std), []
        for index in range(max(_TAPPED_BLOCKS)):
            tokens = self._apply_block(tokens, f"encoder/layer/{index}")
            if index + 1 in _TAPPED_BLOCKS:
                states.append(tokens[:, 1:])
        tokens = functional.layer_norm(torch.stack(states, dim=2), tokens.shape[-1:])
        rows, columns = (side // TOKEN_SIDE for side in views.shape[2:])
        return tokens.reshape(len(views), rows, columns, -1).permute(0, 3, 1, 2)

    def _embed_patches(self, images: Tensor) -> Tensor:
        """Return the class token, followed by the patches' tokens."""
        projection = self._get_layer("embeddings/patch_embeddings/projection")
        patches = functional.conv2d(images, *projection, stride=TOKEN_SIDE)
        positions = self.get_buffer("embeddings/position_embeddings")
        grid = positions[:, 1:].mT.unflatten(2, (_POSITION_GRID_SIDE, -1))
        patches = patches + functional.interpolate(grid, patches.shape[2:], mode="bicubic")
        class_token = self.get_buffer("embeddings/cls_token") + positions[:, :1]
        return torch.cat([class_token.expand(len(images), -1, -1), patches.flatten(2).mT], dim=1)

    def _apply_block(self, tokens: Tensor, block: str) -> Tensor:
        x = self._apply_norm(tokens, f"{block}/norm1")
        query, key, value = (
            self._apply_linear(x, f"{block}/attention/attention/{name}")
            .unflatten(2, (_HEAD_COUNT, -1))
            .transpose(1, 2)
            for name in ("query", "key", "value")
        )
        x = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = self._apply_linear(x, f"{block}/attention/output/dense")
        tokens = tokens.addcmul(x, self.get_buffer(f"{block}/layer_scale1/lambda1"))
        x = self._apply_linear(self._apply_norm(tokens, f"{block}/norm2"), f"{block}/mlp/fc1")
        x = self._apply_linear(functional.gelu(x), f"{block}/mlp/fc2")
        return tokens.addcmul(x, self.get_buffer(f"{block}/layer_scale2/lambda1"))

    def _apply_norm(self, tokens: Tensor, name: str) -> Tensor:
        return functional.layer_norm(tokens, tokens.shape[-1:], *self._get_layer(name), eps=1e-6)

    def _apply_linear(self, tokens: Tensor, name: str) -> Tensor:
        """Apply it as a convolution: oneDNN is 1.4 times as fast as MKL on AMD processors."""
        weight, bias = self._get_layer(name)
        image = tokens[:, :, None].permute(0, 3, 1, 2)
        return functional.conv2d(image, weight[..., None, None], bias)[..., 0].transpose(1, 2)

    def _get_layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"{name}/weight"), self.get_buffer(f"{name}/bias")


class MindEncoder(Encoder):
    """MIND descriptors (Heinrich et al. 2012), which ignore contrast and need no download."""

    name = "mind"
    channel_count = 2 * 9 * _MIND_CELLS**2
    work_per_token = 15

    def forward(self, views: Tensor) -> Tensor:
        rows, columns = (_MIND_CELLS * side // TOKEN_SIDE for side in views.shape[2:])
        image = functional.interpolate(views.float(), (2 * rows, 2 * columns), mode="area")
        descriptors = [_compute_mind(image, distance) for distance in (1, 3)]
        cells = functional.avg_pool2d(torch.cat(descriptors, dim=1), 2)
        return functional.pixel_unshuffle(cells, _MIND_CELLS)


def _compute_mind(image: Tensor, distance: int) -> Tensor:
    """Return the similarity to eight neighbours at `distance`, and the local contrast."""
    rows, columns = image.shape[2:]
    padded = functional.pad(image, (distance,) * 4, mode="replicate")
    offsets = [(y * distance, x * distance) for y in range(3) for x in range(3) if (y, x) != (1, 1)]
    errors = [(padded[..., y : y + rows, x : x + columns] - image).square() for y, x in offsets]
    distances = functional.avg_pool2d(torch.stack(errors, dim=1).mean(2), 3, 1, 1)
    variance = distances.mean(1, keepdim=True) + 1e-4
    contrast = variance.log() / 4 + 1.5
    return torch.cat([4 * torch.exp(-distances / variance) - 2, contrast], dim=1)


ENCODERS: dict[str, type[Encoder]] = {each.name: each for each in (PretrainedEncoder, MindEncoder)}


@lru_cache(maxsize=2)
def load_encoder(path: Path | None, device: torch.device) -> Encoder:
    """Return the pretrained encoder with the weights in `path`, or without them `MindEncoder`."""
    encoder = PretrainedEncoder(path) if path else MindEncoder()
    return encoder.to(device).eval().requires_grad_(False)
