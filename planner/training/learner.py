"""A network with its optimisers and its exponential moving average (EMA)."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from siteadapt.planner.networks.base import SegmentationNetwork
from siteadapt.planner.networks.build import copy_weights
from siteadapt.planner.planning.plan import TrainingConfig
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from siteadapt.planner.training.method import Method, StepContext
from siteadapt.planner.training.optimisers import make_optimisers

_MAX_GRADIENT_NORM = 12


@torch.no_grad()
def update_ema(ema_network: nn.Module, network: nn.Module, decay: float) -> None:
    """Average the parameters and floating-point buffers, and copy the other buffers.

    Non-persistent buffers are constants or caches, and are left unchanged.
    """
    torch._foreach_lerp_(list(ema_network.parameters()), list(network.parameters()), 1 - decay)
    buffers = dict(network.named_buffers())
    persistent_names = buffers.keys() & network.state_dict().keys() if buffers else ()
    for name in persistent_names:
        if buffers[name].is_floating_point():
            ema_network.get_buffer(name).lerp_(buffers[name], 1 - decay)
        else:
            ema_network.get_buffer(name).copy_(buffers[name])


class _Objective(nn.Module):
    """Presents a method's whole loss to DistributedDataParallel as one forward pass."""

    def __init__(self, network: SegmentationNetwork, auxiliary_modules: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.helpers = auxiliary_modules  # checkpoints store this attribute's name

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


class Learner:
    """Updates `network` in training mode. `ema_network` stays in eval mode.

    Without an EMA, `ema_network` is `network`.
    """

    def __init__(
        self,
        network: SegmentationNetwork,
        method: Method[Any],
        training: TrainingConfig,
        device: Device,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._device, self._process_group = device, process_group
        self._has_ema = bool(method.ema_fraction)
        self._trainable = device.move_module(_Objective(network, method.auxiliary_modules))
        self._objective: nn.Module = self._trainable
        if process_group.world_size > 1:
            # The coarsest head and the biases before a norm get no gradient.
            self._objective = DistributedDataParallel(self._trainable, find_unused_parameters=True)
        self.network = self.ema_network = network.train()
        if self._has_ema:
            self.ema_network = copy.deepcopy(network).requires_grad_(False).eval()
        self._parameters = list(self._trainable.parameters())
        self._optimisers = make_optimisers(training.optimiser, self._trainable)
        is_float16 = device.precision == torch.float16
        self._scaler = torch.amp.GradScaler(device.torch_device.type, enabled=is_float16)

    def make_step_context(
        self, progress: float, rng: Generator, training_seconds: float = math.inf
    ) -> StepContext:
        return StepContext(
            self.network,
            self.ema_network,
            self._device,
            progress,
            rng,
            self._process_group,
            training_seconds=training_seconds,
        )

    def update_weights(
        self, compute_loss: Callable[[], Tensor], learning_rate: float, ema_decay: float
    ) -> Tensor:
        """Take one optimiser step, update the EMA, and return the loss."""
        loss = self._objective(compute_loss)
        self._trainable.zero_grad()
        self._scaler.scale(loss).backward()
        for optimiser in self._optimisers:
            self._scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        if self._scaler.is_enabled():  # clipping spreads one optimiser's overflow to the other
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.nan_to_num_(0, 0, 0)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate
            self._scaler.step(optimiser)
        self._scaler.update()
        if self._has_ema:
            update_ema(self.ema_network, self.network, ema_decay)
        return loss.detach()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return a checkpoint. Weights are copied, since safetensors rejects tied tensors."""
        return {
            "trained": copy_weights(self._trainable),
            "average": copy_weights(self.ema_network) if self._has_ema else {},
            "scaler": {
                key: torch.tensor(value) for key, value in self._scaler.state_dict().items()
            },
        } | {
            f"optimiser{index}": _get_optimiser_state(optimiser)
            for index, optimiser in enumerate(self._optimisers)
        }

    def load_state_dict(self, state: dict[str, dict[str, Tensor]]) -> None:
        self._trainable.load_state_dict(state["trained"])
        if self._has_ema:
            self.ema_network.load_state_dict(state["average"])
        if state["scaler"]:
            self._scaler.load_state_dict({k: v.item() for k, v in state["scaler"].items()})
        for index, optimiser in enumerate(self._optimisers):
            _load_optimiser_state(optimiser, state[f"optimiser{index}"])


def _get_optimiser_state(optimiser: Optimizer) -> dict[str, Tensor]:
    entries = optimiser.state_dict()["state"].items()
    return {f"{index}.{name}": value for index, entry in entries for name, value in entry.items()}


def _load_optimiser_state(optimiser: Optimizer, state: dict[str, Tensor]) -> None:
    parameters = optimiser.param_groups[0]["params"]
    moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in state.items():
        index, name = key.split(".")
        # The fused kernel ignores strides, so moments need their parameter's memory format.
        buffer = torch.empty_like(parameters[int(index)] if value.ndim else value)
        moments[int(index)][name] = buffer.copy_(value)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
