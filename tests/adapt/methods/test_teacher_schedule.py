"""The teacher beside a simulated fast GPU, on a clock that only steps and labelling advance."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from siteadapt.adaptation.methods.adaptation_data import (
    AdaptationData,
    ReferenceScan,
    ReferenceSite,
)
from siteadapt.adaptation.methods.mean_teacher import correction, teacher
from siteadapt.adaptation.methods.mean_teacher.method import MeanTeacher, MeanTeacherOptions
from siteadapt.planner.networks.build import build_network
from siteadapt.planner.runtime import time_budget
from siteadapt.planner.runtime.device import CPU, Device
from siteadapt.planner.runtime.workspace import lock_output_directory
from siteadapt.planner.training import loop
from tests.tiny import make_cached_volume, make_plain_labels, make_tiny_plan

# So many steps that, by tile counts, every round could label every scan.
PLAN, LABELS = make_tiny_plan(steps=10_000), make_plain_labels()
SCAN_COUNT, STEP_SECONDS = 500, 1


@pytest.fixture
def simulation(monkeypatch):
    state = SimpleNamespace(seconds=0.0, labelling_seconds=0.0, probe_seconds=0.0, rounds={})

    def label_scan(self, scan_index, site_teacher):
        state.seconds += state.labelling_seconds
        state.rounds.setdefault(self.state.round_index, []).append(scan_index)
        return {}, 1.0

    def measure_scan(*arguments):
        state.seconds += state.probe_seconds
        return 0.5

    def run_training_step(step, method, *arguments):
        method.prepare_step(step)
        state.seconds += STEP_SECONDS
        step.scalars["loss"] = 0.0
        return 0.0

    clock = SimpleNamespace(monotonic=lambda: state.seconds, perf_counter=lambda: state.seconds)
    for module in (time_budget, teacher, correction):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(teacher.Teacher, "_label_scan", label_scan)
    monkeypatch.setattr(correction.AgreementProbe, "_measure_scan", measure_scan)
    monkeypatch.setattr(loop, "run_training_step", run_training_step)
    return state


def train_network(directory, minutes=5, training=PLAN.training):
    volume = make_cached_volume(np.ones((1, 8, 16, 16)))
    site = ReferenceSite([ReferenceScan(volume, torch.zeros(2, 1, 1, 1))] * SCAN_COUNT, 1)
    data = AdaptationData(PLAN, LABELS, None, [], [[volume]], reference_sites=[site])
    method, budget = MeanTeacher(data, MeanTeacherOptions()), time_budget.TimeBudget(minutes, None)
    with lock_output_directory(directory, "adapt", {}) as workspace:
        trainer = loop.Trainer(workspace, budget, Device(CPU, torch.float32), seed=0)
        return trainer.train("network", build_network(PLAN, LABELS), method, training)


@pytest.mark.parametrize(
    ("labelling_seconds", "probe_seconds", "round_counts"),
    [(0.001, 0.001, [12]), (0.1, 0.1, [11, 12]), (3, 1, [3, 4]), (30, 3, [1])],
)
def test_slow_teacher_leaves_most_time_for_training(
    simulation, tmp_path, labelling_seconds, probe_seconds, round_counts
):
    simulation.labelling_seconds, simulation.probe_seconds = labelling_seconds, probe_seconds
    result = train_network(tmp_path)
    assert result.steps * STEP_SECONDS > 0.55 * 300 and simulation.seconds <= 300
    assert len(simulation.rounds) in round_counts
    labelled = [index for indices in simulation.rounds.values() for index in indices]
    assert len(set(labelled)) == min(SCAN_COUNT, len(labelled))


def test_first_step_that_exceeds_the_budget_is_followed_by_training(simulation, tmp_path, caplog):
    simulation.labelling_seconds, simulation.probe_seconds = 400, 0.1
    assert train_network(tmp_path).steps * STEP_SECONDS >= 0.25 * 299
    assert "this will run over" in caplog.text


def test_budget_in_steps_ignores_the_clock(simulation, tmp_path):
    simulation.labelling_seconds = simulation.probe_seconds = 400
    train_network(tmp_path, minutes=None, training=make_tiny_plan(steps=12).training)
    assert list(map(len, simulation.rounds.values())) == [SCAN_COUNT] * 12
