"""Plans, generated volumes and training steps for timing, which need no dataset."""

import time
from collections.abc import Callable
from itertools import count
from statistics import median

import numpy as np
import torch
from torch.nn import functional

from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.networks.build import build_network
from siteadapt.planner.planning import rules
from siteadapt.planner.planning.plan import (
    InferenceConfig,
    Normalisation,
    Plan,
    PreprocessingConfig,
    TrainingConfig,
)
from siteadapt.planner.preprocessing.cache import Cache, Tensors
from siteadapt.planner.preprocessing.volumes import CachedTensors, Volume, make_label_tensors
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.training.learner import Learner
from siteadapt.planner.training.loop import run_training_step
from siteadapt.planner.training.sampler import Sampler
from siteadapt.planner.training.supervised import Supervised

LABELS = Labels(tuple(Structure(str(value), (value,), value) for value in (1, 2, 3)))


def make_plan(
    patch: tuple[int, ...], batch_size: int, width: int = 32, residual: bool = False
) -> Plan:
    """Return nnU-Net's topology for an isotropic `patch`, with siteadapt's training recipe."""
    ndim = len(patch)
    topology = rules.compute_topology(np.ones(ndim), np.array(patch))
    max_width = 128 if width < 32 else 320 if ndim == 3 else 512
    return Plan(
        configuration="2d" if ndim == 2 else "3d_fullres",
        preprocessing=PreprocessingConfig(
            "SAR", (0, 1, 2), (1.0,) * ndim, (Normalisation("zscore"),), "linear"
        ),
        patch=topology.patch,
        network=rules.make_architecture(topology, width, max_width, residual),
        training=TrainingConfig(
            batch=batch_size,
            steps=1000,
            optimiser="muon",
            learning_rate=0.004,
            batch_dice=True,
            augmentation="scanner",
            mirror_axes=tuple(range(ndim)),
            convolved_share=0.3,
        ),
        inference=InferenceConfig(mirror=True),
    )


def make_volume(shape: tuple[int, ...], seed: int) -> Volume:
    """Return a cached noisy volume, whose classes are level sets of a smooth random field."""

    def create_tensors() -> Tensors:
        generator = torch.Generator().manual_seed(seed)
        coarse = torch.randn(1, 1, *(1 + size // 24 for size in shape), generator=generator)
        field = functional.interpolate(coarse, shape, mode="trilinear")[0]
        classes = torch.bucketize(field[0], torch.tensor([0.3, 0.6, 0.9])).byte()
        image = field + 0.3 * torch.randn(field.shape, generator=generator)
        return {"image": image, "spacing": torch.ones(3)} | make_label_tensors(classes, LABELS)

    return Volume(CachedTensors(Cache(), ["level sets", shape, seed], create_tensors))


def make_step_function(sampler: Sampler, device: Device) -> Callable[[], float]:
    """Return a whole training step, which includes reading and augmenting its batch."""
    plan, method, seeds = sampler.plan, Supervised(sampler), count()
    learner = Learner(build_network(plan, sampler.labels), method, plan.training, device)

    def run_step() -> float:
        step = learner.make_step_context(0.1, np.random.default_rng(next(seeds)))
        return run_training_step(step, method, learner, plan.training, 1e-3)

    return run_step


def measure_gpu_seconds(function: Callable[[], object], call_count: int) -> float:
    """Return the seconds per call: the median of three runs, after one run of warm-up."""
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        torch.cuda.synchronize()
        durations.append((time.perf_counter() - start_time) / call_count)
    return median(durations[1:])
