"""The program that each process runs in test_torchrun."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import siteadapt
from siteadapt.adaptation.methods import dann, perone
from siteadapt.adaptation.methods.adaptation_data import (
    AdaptationData,
    ReferenceScan,
    ReferenceSite,
)
from siteadapt.adaptation.methods.mean_teacher.method import MeanTeacher, MeanTeacherOptions
from siteadapt.planner.networks.build import build_network
from siteadapt.planner.runtime.device import CPU, Device
from siteadapt.planner.runtime.distributed import join_process_group
from siteadapt.planner.runtime.signals import Terminated
from siteadapt.planner.training.learner import Learner
from siteadapt.planner.training.loop import run_training_step
from siteadapt.planner.training.method import StepContext
from siteadapt.planner.training.sampler import Sampler
from siteadapt.planner.training.supervised import Supervised
from tests.commands.test_faults import interrupt_after
from tests.commands.test_signals import signal_during_step
from tests.tiny import make_ball_mask, make_cached_volume, make_plain_labels, make_tiny_plan


def compute_gradients(process_group):
    """Return the gradients of a second step, by method."""
    rng, labels, plan = np.random.default_rng(0), make_plain_labels(), make_tiny_plan(batch=4)
    masks = [make_ball_mask((10, 20, 20), (5, 8, 8), radius) for radius in (2, 4, 7)]
    volumes = [
        make_cached_volume(mask + rng.normal(1, 0.3, (1, *mask.shape)), mask) for mask in masks
    ]
    per_sample = replace(plan, training=replace(plan.training, batch_dice=False))
    scans = [ReferenceScan(volume, torch.zeros(2, 5, 5, 5)) for volume in volumes]
    sites = [ReferenceSite(scans, confidence=1)]
    methods = {
        "batch Dice": Supervised(Sampler(volumes, plan, labels)),
        "sample Dice": Supervised(Sampler(volumes, per_sample, labels)),
        "teacher": MeanTeacher(
            AdaptationData(plan, labels, None, volumes, [volumes], reference_sites=sites),
            MeanTeacherOptions(),
        ),
        "perone": perone.Perone(
            AdaptationData(plan, labels, None, volumes, [volumes]), perone.PeroneOptions()
        ),
        "dann": dann.Dann(
            AdaptationData(plan, labels, None, volumes, [volumes]), dann.DannOptions()
        ),
    }
    device, gradients = Device(CPU, torch.float32), {}
    for name, method in methods.items():
        learner = Learner(build_network(plan, labels), method, plan.training, device, process_group)
        for seed in range(2):
            rng = np.random.default_rng(seed)
            step = StepContext(
                learner.network, learner.ema_network, device, 0.4, rng, process_group
            )
            run_training_step(
                step, method, learner, replace(plan.training, learning_rate=1e-6), 0.1
            )
        parameters = learner.network.parameters()
        gradients[name] = [p.grad.clone() for p in parameters if p.grad is not None]
    return gradients


def main(output_directory, site, other_site, plan):
    process_group = join_process_group(CPU)
    torch.save(
        compute_gradients(process_group), output_directory / f"gradients-{process_group.rank}.pt"
    )
    rank_directory = (
        output_directory / f"rank{process_group.rank}"
    )  # as on machines that share no disk

    def run_train_source(name, **budget):
        return siteadapt.train_source(
            site, rank_directory / name, plan=plan, device="cpu", **budget
        )

    def run_adapt(name):
        model = output_directory / "rank0" / "source"
        return siteadapt.adapt(
            model,
            other_site,
            rank_directory / name,
            source=site,
            steps=20,
            device="cpu",
            settings={"guard": False},
        )

    with interrupt_after(25):
        run_train_source("resumed-source", steps=60)
    with interrupt_after(None) as remaining_steps:
        run_train_source("resumed-source", steps=60)
    assert 35 <= len(remaining_steps) <= 40
    run_train_source("source", steps=60)
    # Only the last rank receives the signal.
    with signal_during_step(9 * process_group.rank), pytest.raises(Terminated):
        run_adapt("resumed-adapted")
    run_adapt("resumed-adapted")
    run_adapt("adapted")
    run_train_source("timed", minutes=0.03)
    with suppress(siteadapt.InputError):
        run_train_source("source", steps=61)
        raise AssertionError("each process must raise the InputError of rank zero")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
