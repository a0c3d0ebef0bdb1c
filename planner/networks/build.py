"""Building and loading the network of a plan."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.networks.base import SegmentationNetwork
from siteadapt.planner.networks.registry import get_registration
from siteadapt.planner.networks.spec import NetworkSpec
from siteadapt.planner.networks.unet import UNet
from siteadapt.planner.networks.wrapper import NetworkWrapper
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.tasks.task import make_task

Weights = dict[str, Tensor]


def build_network(plan: Plan, labels: Labels, seed: int = 0) -> SegmentationNetwork:
    """Return a randomly initialised network in training mode."""
    input_channels = len(plan.preprocessing.normalisation)
    if plan.configuration == "3d_cascade_fullres":
        input_channels += len(labels.values) - 1
    return instantiate_network(plan, input_channels, make_task(plan, labels).output_channels, seed)


def instantiate_network(
    plan: Plan, input_channels: int, output_channels: int, seed: int = 0
) -> SegmentationNetwork:
    """Return the U-Net or the wrapped registered network. The global generator is unchanged."""
    architecture = plan.network
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if architecture.builder is None:
            return UNet(architecture, input_channels, output_channels)
        registration = get_registration(architecture.builder)
        divisor = registration.divisor[-plan.ndim :]
        if any(map(math.remainder, plan.patch, divisor)):
            raise InputError(
                f"network {architecture.builder!r}",
                f"needs a patch that is a multiple of {divisor}, but the plan's is {plan.patch}",
                "Correct the plan's patch, or the divisor given to register_network",
            )
        spacing = plan.preprocessing.spacing
        spec = NetworkSpec(
            plan.ndim, input_channels, output_channels, plan.patch, spacing, architecture
        )
        return NetworkWrapper(registration, spec)


def build_network_template(plan: Plan, labels: Labels) -> SegmentationNetwork:
    """Return a network whose weights have the right shapes, but possibly no storage.

    Only the U-Net is built on the meta device, which leaves non-persistent buffers empty.
    """
    if plan.network.builder:
        return build_network(plan, labels)
    with torch.device("meta"), _SkipInitialisation():
        return build_network(plan, labels)


class _SkipInitialisation(TorchFunctionMode):
    """Skips `nn.init`, which on the meta device imports SymPy, for half a second."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return None
        return function(*args, **kwargs or {})


def load_network(plan: Plan, labels: Labels, weights: Weights) -> SegmentationNetwork:
    """Return a network in eval mode with a copy of `weights`."""
    network = build_network_template(plan, labels)
    if plan.network.builder:  # copying in place preserves tied weights and integer dtypes
        network.load_state_dict(weights)
    else:
        copies = {name: tensor.to(torch.float32, copy=True) for name, tensor in weights.items()}
        network.load_state_dict(copies, assign=True)
    return network.eval()


def copy_weights(network: torch.nn.Module) -> Weights:
    """Return a contiguous CPU copy of the state dict, in which no two tensors share memory."""
    return {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in network.state_dict().items()
    }


def append_prior_channels(image: Tensor, prior: Tensor, labels: Labels) -> Tensor:
    """Append the one-hot foreground classes that a cascade's first stage predicted."""
    classes = torch.arange(1, len(labels.values), device=prior.device).view(-1, 1, 1, 1)
    return torch.cat([image, prior == classes])


def interpolate_weights(start: Weights, end: Weights, fraction: float) -> Weights:
    """Return the weights at `fraction` of the way from `start` to `end`."""
    return {
        name: start[name].to(tensor).lerp(tensor, fraction)
        if tensor.is_floating_point()
        else tensor
        for name, tensor in end.items()
    }
