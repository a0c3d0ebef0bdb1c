"""`adapt` with a budget in minutes, on a clock that only training steps advance."""

from types import SimpleNamespace

import pytest

import siteadapt
from siteadapt.adaptation.training import adapter
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.planning.budget import Throughput
from siteadapt.planner.runtime import time_budget
from siteadapt.planner.training import loop
from tests.commands.test_faults import interrupt_after
from tests.tiny import read_weight_files

STEP_SECONDS = 10


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    run_training_step = loop.run_training_step

    def advance_clock(seconds):
        clock.seconds += seconds

    def run_timed_step(*arguments):
        advance_clock(STEP_SECONDS)
        return run_training_step(*arguments)

    fake_time = SimpleNamespace(monotonic=lambda: clock.seconds, sleep=advance_clock)
    monkeypatch.setattr(time_budget, "time", fake_time)
    monkeypatch.setattr(loop, "time", fake_time)
    monkeypatch.setattr(loop, "run_training_step", run_timed_step)
    monkeypatch.setattr(adapter, "measure_throughput", lambda *_: Throughput(1e9, STEP_SECONDS))
    return clock


@pytest.mark.parametrize(("minutes", "expected_minutes"), [(8, 8), (None, 5)])
def test_adapt_fills_the_budget(
    clock, model, site, other_site, tmp_path, minutes, expected_minutes
):
    adapted = siteadapt.adapt(
        model, other_site, tmp_path / "a", source=site, minutes=minutes, settings={"guard": False}
    )
    details = load_model(adapted).history[-1].details
    assert details["minutes"] == expected_minutes
    assert details["steps"] * STEP_SECONDS == details["training_seconds"] == clock.seconds
    assert 0.5 < clock.seconds / (60 * expected_minutes) <= 1
    assert read_weight_files(adapted) != read_weight_files(model)
    assert (tmp_path / "a-report.html").exists()


@pytest.mark.parametrize("minutes", [3, None])
def test_resume_does_not_count_the_interruption(clock, model, other_site, tmp_path, minutes):
    def run_adapt(name):
        options = {"source_free": True, "minutes": minutes, "report": False}
        return read_weight_files(
            siteadapt.adapt(
                model, other_site, tmp_path / name, settings={"guard": False}, **options
            )
        )

    with interrupt_after(7):
        run_adapt("resumed")
    clock.seconds += 3600
    assert run_adapt("resumed") == run_adapt("uninterrupted") != read_weight_files(model)
