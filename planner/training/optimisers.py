"""Optimisers and their learning rate schedules."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from siteadapt.planner.networks.base import SegmentationNetwork
from siteadapt.planner.planning.plan import TrainingConfig

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 4
_ADAMW_UPDATE_RMS = 0.2  # Muon's update is scaled to it, so both use one learning rate
_WARMUP_FRACTION = 0.03  # of the run
_ADAM_RAMP_FRACTION = 1 / 7  # "adam" is the recipe of Perone et al. 2019
_NNUNET_EPOCH_COUNT = 1000  # nnU-Net lowers the learning rate once per epoch
_WEIGHT_DECAY = 0.05


def orthogonalise_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Bring the singular values near 1, by Newton-Schulz steps on the small Gram matrices.

    `matrices` have one row count, so their Gram matrices are iterated as one batch.
    """
    gram = torch.stack([matrix @ matrix.T for matrix in matrices])
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    gram /= squared_norms
    identity = torch.eye(gram.shape[1], device=gram.device)
    transform = identity * squared_norms.rsqrt()
    constant, linear, square = _NEWTON_SCHULZ_COEFFICIENTS
    for iteration in range(1, _NEWTON_SCHULZ_ITERATIONS + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=linear, alpha=square)
        factor.add_(identity, alpha=constant)
        transform = factor.bmm(transform)
        if iteration < _NEWTON_SCHULZ_ITERATIONS:
            gram = factor.bmm(gram).bmm(factor)
    return [each @ matrix for each, matrix in zip(transform, matrices, strict=True)]


class Muon(Optimizer):
    """Momentum whose update is orthogonalised per layer (Jordan et al. 2024).

    PyTorch's accepts no convolution kernels, and computes in bfloat16, which many CPUs emulate.
    """

    def __init__(self, kernels: Iterable[nn.Parameter], weight_decay: float) -> None:
        super().__init__(kernels, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        (group,) = self.param_groups
        batches: dict[int, list[Tensor]] = defaultdict(list)
        for kernel in group["params"]:
            if kernel.grad is not None:
                batches[len(kernel)].append(kernel)
                if not self.state[kernel]:
                    self.state[kernel]["momentum"] = torch.zeros_like(kernel)
        for kernels in batches.values():
            gradients: list[Any] = [kernel.grad for kernel in kernels]
            momenta = [self.state[kernel]["momentum"] for kernel in kernels]
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            nesterov_gradients = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
            # Channels last is the memory order, so flattening copies nothing.
            updates = orthogonalise_matrices(
                [gradient.movedim(1, -1).flatten(1) for gradient in nesterov_gradients]
            )
            torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
            for kernel, update in zip(kernels, updates, strict=True):
                scale = _ADAMW_UPDATE_RMS * max(update.shape) ** 0.5
                channels_last = kernel.movedim(1, -1)
                channels_last.sub_(update.view(channels_last.shape), alpha=group["lr"] * scale)


def compute_gaussian_ramp(fraction: float) -> float:
    """Return a factor that rises from about 0 to 1 as `fraction` goes from 0 to 1."""
    return math.exp(-5 * (1 - min(1, fraction)) ** 2)


def compute_lr_factor(training: TrainingConfig, progress: float) -> float:
    """Return the multiplier of the learning rate at `progress`, which runs from 0 to 1."""
    if training.optimiser == "adam":
        decay_fraction = max(0, progress - _ADAM_RAMP_FRACTION) / (1 - _ADAM_RAMP_FRACTION)
        return (
            compute_gaussian_ramp(progress / _ADAM_RAMP_FRACTION)
            * (1 + math.cos(math.pi * decay_fraction))
            / 2
        )
    if training.optimiser == "sgd":
        return (1 - int(progress * _NNUNET_EPOCH_COUNT) / _NNUNET_EPOCH_COUNT) ** 0.9
    return min(1, 0.1 + progress / _WARMUP_FRACTION) * (1 - progress)


def make_optimisers(name: str, module: nn.Module) -> list[Optimizer]:
    """Return the optimisers of `module`. With "muon", AdamW has all but the hidden weights."""
    parameters = list(module.parameters())
    if name == "sgd":
        return [torch.optim.SGD(parameters, momentum=0.99, nesterov=True, weight_decay=3e-5)]
    if name == "adam":
        return [torch.optim.Adam(parameters, weight_decay=6e-4, fused=True)]
    kernels = [
        weight
        for network in module.modules()
        if name == "muon" and isinstance(network, SegmentationNetwork)
        for weight in network.get_hidden_weights()
    ]
    adamw_parameters = [
        parameter for parameter in parameters if all(parameter is not k for k in kernels)
    ]
    adamw = torch.optim.AdamW(
        adamw_parameters, betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True
    )
    return [adamw, Muon(kernels, _WEIGHT_DECAY)] if kernels else [adamw]
