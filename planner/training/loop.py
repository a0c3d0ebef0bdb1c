"""The training loop, which every command and method shares."""

import logging
import math
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from siteadapt.planner.networks.base import SegmentationNetwork
from siteadapt.planner.networks.build import Weights, copy_weights
from siteadapt.planner.planning.plan import TrainingConfig
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.process_settings import autotune_cudnn
from siteadapt.planner.runtime.progress import show_progress
from siteadapt.planner.runtime.signals import DeferredSignal
from siteadapt.planner.runtime.time_budget import MIN_TIME_FRACTION_AFTER_FIRST_STEP, TimeBudget
from siteadapt.planner.runtime.workspace import Workspace
from siteadapt.planner.training.checkpoint import (
    CHECKPOINT_REMEDY,
    CheckpointState,
    TrainingProgress,
    load_checkpoint,
    save_checkpoint,
)
from siteadapt.planner.training.curves import ScalarWriter
from siteadapt.planner.training.learner import Learner
from siteadapt.planner.training.method import Method, StepContext, seed_global_generators
from siteadapt.planner.training.optimisers import compute_lr_factor

log = logging.getLogger(__name__)

# A checkpoint is written after whichever interval ends first.
_CHECKPOINT_INTERVAL_FRACTION = 0.05
_CHECKPOINT_INTERVAL_SECONDS = 180
_IDLE_SECONDS = 0.05


@dataclass(frozen=True)
class TrainingResult:
    weights: Weights
    steps: int
    seconds: float
    batch_wait_seconds: float


@dataclass(frozen=True)
class Trainer:
    """Trains the networks of one command, each under a unique name.

    In a process group, all processes use the clock and the checkpoints of rank zero.
    """

    workspace: Workspace
    time_budget: TimeBudget
    device: Device
    seed: int
    process_group: ProcessGroup = SINGLE_PROCESS

    def derive_seed(self, *keys: str | int) -> int:
        """Return a seed that depends only on `seed` and `keys`."""
        return int(compute_digest([self.seed, *keys])[:15], 16)

    def train(
        self,
        name: str,
        network: SegmentationNetwork,
        method: Method[Any],
        training: TrainingConfig,
        network_count: int = 1,
        finished_count: int = 0,
        reserved_seconds: float = 0.0,
    ) -> TrainingResult:
        """Train `network`, or resume from the checkpoint of `name`.

        With a budget in minutes, the `network_count - finished_count` remaining networks get equal
        parts of the remaining time less `reserved_seconds`. SIGTERM and SIGINT take effect after
        the current step and a checkpoint.
        """
        group, budget = self.process_group, self.time_budget
        learner = Learner(network, method, training, self.device, group)
        path = self.workspace.scratch_directory / f"{name}.safetensors"
        if checkpoint := group.run_on_rank_zero(lambda: path.exists() and load_checkpoint(path)):
            progress, state = checkpoint
            budget.set_elapsed_seconds(progress.checkpoint_time)
            _restore_state(path, state, method, learner if progress.fraction < 1 else None)
            if progress.fraction >= 1:
                return _make_result(state["result"], progress)
            log.info("Resuming %s at step %d.", name, progress.step)
        else:
            deadline = budget.compute_deadline(network_count, finished_count, reserved_seconds)
            now = budget.get_elapsed_seconds()
            progress = group.run_on_rank_zero(lambda: TrainingProgress(now, deadline, now))

        log_directory = self.workspace.directory / "logs" / name
        writer = ScalarWriter(log_directory, progress.step, progress.fraction)
        saved_fraction = progress.fraction
        loss_sum: float | Tensor = 0.0
        with (
            DeferredSignal() as deferred_signal,
            show_progress(f"Training {name}", progress.fraction) as update_progress_bar,
        ):
            while progress.fraction < 1:
                is_first_step = progress.fraction == 0
                scalars = self._advance_step(name, method, learner, training, progress)
                loss_sum = loss_sum + scalars.get("loss", 0)
                now, signal_number = self._synchronise_ranks(deferred_signal.number)
                if is_first_step:
                    _extend_deadline(progress, now)
                progress.fraction = _compute_progress_fraction(progress, training, now)
                writer.add_scalars(progress.step, progress.fraction, scalars)
                update_progress_bar(progress.fraction)
                if (
                    signal_number
                    or now - progress.checkpoint_time >= _CHECKPOINT_INTERVAL_SECONDS
                    or progress.fraction >= min(1, saved_fraction + _CHECKPOINT_INTERVAL_FRACTION)
                ):
                    weights = copy_weights(learner.ema_network)
                    _check_finite(weights, loss_sum, progress.step)
                    progress.checkpoint_time, saved_fraction = now, progress.fraction
                    group.run_on_rank_zero(
                        partial(_save_state, path, progress, weights, method, learner, writer)
                    )
                if signal_number:
                    message = f"Saved a checkpoint of {name} at step {progress.step}."
                    deferred_signal.deliver(signal_number, message)
        return _make_result(weights, progress)

    def _synchronise_ranks(self, signal_number: int) -> tuple[float, int]:
        """Return rank zero's elapsed seconds, and the signal that any rank has received, or 0."""
        state = self.time_budget.get_elapsed_seconds(), signal_number
        states = self.process_group.map_items(lambda _: state, range(self.process_group.world_size))
        return states[0][0], max(number for _, number in states)

    def _advance_step(
        self,
        name: str,
        method: Method[Any],
        learner: Learner,
        training: TrainingConfig,
        progress: TrainingProgress,
    ) -> dict[str, float | Tensor]:
        """Run the next step, count it in `progress`, and return its scalars."""
        group, index = self.process_group, progress.step
        rng = np.random.default_rng([self.derive_seed(name), index])
        training_seconds = progress.deadline - progress.start_time
        step = learner.make_step_context(progress.fraction, rng, training_seconds)
        step_fraction = progress.fraction / index if index else 1 / training.steps
        # Dropout uses the global generators. Seeding each step makes resuming exact.
        torch_seed = self.derive_seed(name, index, group.rank)
        with seed_global_generators(torch_seed, self.device.torch_device):
            wait_seconds = run_training_step(step, method, learner, training, step_fraction)
        progress.batch_wait_seconds += wait_seconds
        if "loss" in step.scalars or math.isinf(progress.deadline):
            progress.step += 1
        else:  # without a batch, a timed run idles until the method has one
            time.sleep(_IDLE_SECONDS)
        return step.scalars


def run_training_step(
    step: StepContext,
    method: Method[Any],
    learner: Learner,
    training: TrainingConfig,
    step_fraction: float,
) -> float:
    """Update the weights once, and return the seconds spent sampling the batch.

    `step_fraction` is one step's fraction of the run. Only the overflow check of float16
    synchronises with a GPU, so the next batch is otherwise sampled while the GPU computes.
    """
    method.prepare_step(step)
    start_time = time.monotonic()
    batch = method.sample_batch(step)
    wait_seconds = time.monotonic() - start_time
    if batch is not None:
        learning_rate = training.learning_rate * compute_lr_factor(training, step.progress)
        # Only here are shapes constant: tuning would slow down a method's own inference.
        with autotune_cudnn() if math.isfinite(step.training_seconds) else nullcontext():
            loss = learner.update_weights(
                partial(method.compute_loss, batch, step),
                learning_rate,
                method.compute_ema_decay(step.progress, step_fraction),
            )
        step.scalars.update(loss=loss, learning_rate=learning_rate)
    return wait_seconds


def _extend_deadline(progress: TrainingProgress, now: float) -> None:
    """Leave time for training, however long the first step took."""
    min_seconds = MIN_TIME_FRACTION_AFTER_FIRST_STEP * (progress.deadline - progress.start_time)
    if now + min_seconds > progress.deadline:
        log.warning("The first step leaves too little of --minutes; this will run over.")
        progress.deadline = now + min_seconds


def _compute_progress_fraction(
    progress: TrainingProgress, training: TrainingConfig, now: float
) -> float:
    if math.isinf(progress.deadline):
        return progress.step / training.steps
    return min(1, (now - progress.start_time) / (progress.deadline - progress.start_time))


def _save_state(
    path: Path,
    progress: TrainingProgress,
    weights: Weights,
    method: Method[Any],
    learner: Learner,
    writer: ScalarWriter,
) -> None:
    """Write a checkpoint. That of a finished network holds `weights` instead of `learner`."""
    writer.flush(progress.step)
    state = {"result": weights} if progress.fraction >= 1 else learner.state_dict()
    save_checkpoint(path, progress, state | {"method": method.state_dict()})


def _restore_state(
    path: Path, state: CheckpointState, method: Method[Any], learner: Learner | None
) -> None:
    try:
        method.load_state_dict(state["method"])
        if learner:
            learner.load_state_dict(state)
    except (LookupError, RuntimeError, ValueError) as error:
        cause = f"this checkpoint does not match the network or the method ({error!r})"
        raise InputError(path, cause, CHECKPOINT_REMEDY) from error


def _check_finite(weights: Weights, loss_sum: float | Tensor, step: int) -> None:
    if not (math.isfinite(loss_sum) and all(each.isfinite().all() for each in weights.values())):
        raise InputError(
            "training",
            f"the loss or the weights are no longer finite at step {step}, so no model was saved",
            "Lower training.learning_rate or change the normalisation in a plan, and pass it with "
            "--plan and another --out. With your own method, check its compute_loss",
        )


def _make_result(weights: Weights, progress: TrainingProgress) -> TrainingResult:
    seconds = progress.checkpoint_time - progress.start_time
    return TrainingResult(weights, progress.step, seconds, progress.batch_wait_seconds)
