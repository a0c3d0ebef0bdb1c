"""nnU-Net's training step and sliding window on a GPU, in plain PyTorch (Isensee et al. 2021).

It is for timing where nnU-Net is not installed. Batches are ready in pinned memory, as if
nnU-Net's augmentation workers always kept up.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from siteadapt.planner.inference.sliding_window import compute_tile_starts, list_flip_axes
from siteadapt.planner.planning.plan import Plan


class PlainUNet(nn.Module):
    """The plan's network, from PyTorch's standard layers in the default memory format."""

    def __init__(self, plan: Plan, class_count: int) -> None:
        super().__init__()
        features, kernels, strides = (
            plan.network.features,
            plan.network.kernels,
            plan.network.strides,
        )
        conv, norm, transposed = (
            getattr(nn, f"{name}{plan.ndim}d") for name in ("Conv", "InstanceNorm", "ConvTranspose")
        )

        def make_stage(channel_count: int, stage: int, stride: Any, depth: int) -> nn.Module:
            layers, padding = [], [size // 2 for size in kernels[stage]]
            for _ in range(depth):
                layers += [
                    conv(channel_count, features[stage], kernels[stage], stride, padding),
                    norm(features[stage], affine=True),
                    nn.LeakyReLU(inplace=True),
                ]
                channel_count, stride = features[stage], 1
            return nn.Sequential(*layers)

        self.encoder = nn.ModuleList(
            make_stage((1, *features)[stage], stage, strides[stage], depth)
            for stage, depth in enumerate(plan.network.encoder_depths)
        )
        self.decoder = nn.ModuleList(
            make_stage(2 * features[stage], stage, 1, depth)
            for stage, depth in enumerate(plan.network.decoder_depths)
        )
        self.upsample = nn.ModuleList(
            transposed(features[stage], features[stage - 1], strides[stage], strides[stage])
            for stage in range(1, len(features))
        )
        self.heads = nn.ModuleList(conv(width, class_count, 1) for width in features[:-1])

    def forward(self, x: Tensor) -> list[Tensor]:
        skips, logits = [], []
        for stage in self.encoder:
            skips.append(x := stage(x))
        for index in reversed(range(len(self.decoder))):
            x = self.decoder[index](torch.cat([self.upsample[index](x), skips[index]], 1))
            if self.training or index == 0:
                logits.insert(0, self.heads[index](x))
        return logits


def _compute_dice_loss(logits: Tensor, classes: Tensor) -> Tensor:
    probabilities, axes = logits.softmax(1)[:, 1:], tuple(range(2, logits.ndim))
    targets = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, classes, True)[:, 1:]
    intersection = (probabilities * targets).sum(axes).sum(0)
    total = (probabilities.sum(axes) + targets.sum(axes)).sum(0)
    return -((2 * intersection + 1e-5) / (total + 1e-5)).mean()


def make_step_function(plan: Plan, class_count: int) -> Callable[[], float]:
    """Return a training step: float16, deep supervision, Nesterov SGD and `torch.compile`."""
    network = PlainUNet(plan, class_count).cuda()
    compiled, compute_dice_loss = torch.compile(network), torch.compile(_compute_dice_loss)
    optimiser = torch.optim.SGD(network.parameters(), 0.01, 0.99, weight_decay=3e-5, nesterov=True)
    scaler = torch.amp.GradScaler()
    images = torch.randn(plan.training.batch, 1, *plan.patch).pin_memory()
    levels = [torch.randint(class_count, images.shape, dtype=torch.int16).pin_memory()]
    for stride in plan.network.strides[1:-2]:  # the coarsest output has no weight
        indices = (slice(None, None, step) for step in stride)
        levels.append(levels[-1][:, :, *indices].contiguous().pin_memory())

    def run_step() -> float:
        optimiser.zero_grad()
        targets = [level.cuda(non_blocking=True).long() for level in levels]
        with torch.autocast("cuda"):
            outputs = zip(compiled(images.cuda(non_blocking=True)), targets, strict=False)
            loss: Any = sum(
                (nn.functional.cross_entropy(logits, y[:, 0]) + compute_dice_loss(logits, y))
                / 2**level
                for level, (logits, y) in enumerate(outputs)
            )
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(network.parameters(), 12)
        scaler.step(optimiser)
        scaler.update()
        return loss.item()

    return run_step


def make_prediction_function(plan: Plan, class_count: int) -> Callable[[Tensor], Tensor]:
    """Return a function from a (1, slice, row, column) image to its logits on the CPU."""
    network = torch.compile(PlainUNet(plan, class_count).cuda().eval())
    patch = (1, *plan.patch)[-3:]
    flips = [[2 + axis for axis in axes] for axes in list_flip_axes(plan)]
    z, y, x = (torch.signal.windows.gaussian(size, std=size / 8, device="cuda") for size in patch)
    gaussian = (10 * z[:, None, None] * y[:, None] * x).clamp(min=1e-4).half()

    def predict_tile(tile: Tensor) -> Tensor:
        total = network(tile)[0].clone()
        for axes in flips[1:]:
            total += network(tile.flip(axes))[0].flip(axes)
        return total.view(class_count, *patch) / len(flips)

    @torch.inference_mode()
    def predict_logits(image: Tensor) -> Tensor:
        image = image.cuda()
        sums = image.new_zeros((class_count, *image.shape[1:]), dtype=torch.float16)
        weights = torch.zeros_like(sums[0])
        starts: Sequence[list[int]] = [
            compute_tile_starts(*sizes, 0.5) for sizes in zip(image.shape[1:], patch, strict=True)
        ]
        with torch.autocast("cuda"):
            for corner in product(*starts):
                box = [slice(at, at + size) for at, size in zip(corner, patch, strict=True)]
                tile = image[:, *box].reshape(1, 1, *plan.patch).contiguous()
                sums[:, *box] += predict_tile(tile) * gaussian
                weights[*box] += gaussian
        return (sums / weights).cpu()

    return predict_logits
