"""The interface between the training loop and a training method."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from numpy.random import Generator
from torch import Tensor, nn

from siteadapt.planner.networks.base import SegmentationNetwork
from siteadapt.planner.planning.plan import TrainingConfig
from siteadapt.planner.runtime.device import CPU, Device
from siteadapt.planner.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from siteadapt.planner.training.sampler import Batch, Sampler


@dataclass(frozen=True)
class StepContext:
    """The networks, random generator and progress (from 0 to 1) of one training step.

    `ema_network` is the EMA of `network`, or `network` itself if the method keeps no EMA. `rng`
    depends only on the seed and the step index. `scalars` are written to TensorBoard.
    `training_seconds` is the duration of the whole run, which is infinite for a budget in steps.
    """

    network: SegmentationNetwork
    ema_network: SegmentationNetwork
    device: Device
    progress: float
    rng: Generator
    process_group: ProcessGroup = SINGLE_PROCESS
    scalars: dict[str, float | Tensor] = field(default_factory=dict)
    training_seconds: float = math.inf

    def sample_batch(self, sampler: Sampler) -> Batch:
        """Return this process's shard of a batch from `sampler`, on `device`."""
        return sampler.sample_batch(
            sampler.plan.training.batch, self.rng, self.device.torch_device, self.process_group
        )

    def compute_logits(self, images: Tensor, output_count: int = 1) -> list[Tensor]:
        """Return the logits of `network` at up to `output_count` resolutions, finest first."""
        with self.device.autocast():
            return self.network(self.device.move_tensor(images), output_count)

    def compute_ema_logits(self, images: Tensor) -> list[Tensor]:
        """Like `compute_logits`, but with `ema_network` and without gradients."""
        with torch.no_grad(), self.device.autocast():
            return self.ema_network(self.device.move_tensor(images))


class Method[BatchT]:
    """Samples batches and computes their loss.

    With `ema_fraction`, the loop keeps an EMA of the weights over about that fraction of the run,
    and returns the EMA. `auxiliary_modules` are trained with the network, but are not part of
    the result.
    """

    ema_fraction: float | None = None

    def __init__(self) -> None:
        self.auxiliary_modules = nn.ModuleDict()

    def configure_training(self, training: TrainingConfig) -> TrainingConfig:
        """Return `training`, with this method's optimiser and learning rate if it has its own."""
        return training

    def compute_ema_decay(self, progress: float, step_fraction: float) -> float:
        """Return the EMA decay. `step_fraction` is one step's fraction of the run."""
        return min(max(1 - step_fraction / (self.ema_fraction or step_fraction), 0.5), 0.999)

    def prepare_step(self, step: StepContext) -> None:
        """Update the method's state before `sample_batch`."""

    def sample_batch(self, step: StepContext) -> BatchT | None:
        """Return the argument of `compute_loss`, or None to skip the weight update."""
        raise NotImplementedError

    def compute_loss(self, batch: BatchT, step: StepContext) -> Tensor:
        """Return the scalar loss of `batch`."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state that changes between steps, for a checkpoint.

        The loop itself stores the network, its EMA, the optimisers and `auxiliary_modules`.
        """
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the result of `state_dict`, whose tensors are now on the CPU."""


def make_frozen_copy(
    network: SegmentationNetwork, weights: Mapping[str, Tensor]
) -> SegmentationNetwork:
    """Return a copy of `network` with `weights`, in eval mode and without gradients."""
    frozen = copy.deepcopy(network)
    frozen.load_state_dict(weights)
    return frozen.requires_grad_(False).eval()


@contextmanager
def seed_global_generators(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed torch's generators of the CPU and of `device`, and restore their state on exit."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        # torch.manual_seed would also seed the other GPUs, whose state is not restored.
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield
