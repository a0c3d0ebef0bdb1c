"""SIGTERM and SIGINT save a checkpoint, from which a run resumes exactly."""

import signal
from contextlib import contextmanager

import pytest

import siteadapt
from siteadapt.planner.runtime.signals import DeferredSignal, Terminated, raise_on_sigterm
from siteadapt.planner.training import loop
from tests.tiny import UNGUARDED, read_weight_files, write_site


@pytest.fixture(autouse=True)
def handle_sigint():
    """Install Python's handler, which a shell's background job lacks since it ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@contextmanager
def signal_during_step(step_number, signal_number=signal.SIGTERM):
    """Yield a list that receives each step. Only a signal or the last step writes a checkpoint."""
    run_step, steps = loop.run_training_step, []

    def record_step(step, *arguments):
        steps.append(step)
        if len(steps) == step_number:
            signal.raise_signal(signal_number)
        return run_step(step, *arguments)

    with pytest.MonkeyPatch.context() as patch, raise_on_sigterm():
        patch.setattr(loop, "run_training_step", record_step)
        patch.setattr(loop, "_CHECKPOINT_INTERVAL_FRACTION", 1)
        yield steps


@pytest.mark.parametrize(
    ("command", "signal_number"),
    [("train_source", signal.SIGTERM), ("train_source", signal.SIGINT), ("adapt", signal.SIGTERM)],
)
def test_signal_loses_no_step(
    command, signal_number, site, other_site, model, plan_file, tmp_path, caplog
):
    def run_command(out):
        if command == "adapt":
            options = {"source": site, "settings": UNGUARDED, "report": False}
            return siteadapt.adapt(model, other_site, out, steps=8, **options)
        return siteadapt.train_source(site, out, steps=8, plan=plan_file)

    with signal_during_step(3, signal_number), pytest.raises(KeyboardInterrupt) as interrupt:
        run_command(tmp_path / "resumed")
    assert (interrupt.type is Terminated) == (signal_number == signal.SIGTERM)
    assert "Saved a checkpoint" in caplog.text and "at step 3" in caplog.text
    with signal_during_step(None) as steps:
        actual = read_weight_files(run_command(tmp_path / "resumed"))
    assert len(steps) == 5 and actual == read_weight_files(run_command(tmp_path / "expected"))


def test_training_continues_if_the_previous_handler_returns(site, plan_file, tmp_path):
    received = []
    with signal_during_step(2) as steps:
        signal.signal(signal.SIGTERM, lambda number, frame: received.append(len(steps)))
        siteadapt.train_source(site, tmp_path, steps=4, plan=plan_file)
    assert received == [2] and len(steps) == 4


def test_second_sigint_is_not_deferred():
    counts = []
    with pytest.raises(KeyboardInterrupt), DeferredSignal():
        for count in (1, 2):
            signal.raise_signal(signal.SIGINT)
            counts.append(count)
    assert counts == [1]


def test_second_sigterm_does_not_interrupt_the_cleanup():
    is_cleaned_up = False
    with pytest.raises(Terminated), raise_on_sigterm():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            is_cleaned_up = True
    assert is_cleaned_up


def test_terminated_prediction_keeps_finished_masks(model, tmp_path, monkeypatch):
    data, out = write_site(tmp_path / "data", case_count=3), tmp_path / "masks"
    replace = type(out).replace

    def terminate_before_second_mask(path, target):
        if target.name == "patient01.nii.gz":
            raise Terminated
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(Terminated):
        patch.setattr(type(out), "replace", terminate_before_second_mask)
        siteadapt.predict(model, data, out)
    assert not list(out.rglob(".partial-*")) and not (out / "patient01.nii.gz").exists()
    modification_time = (out / "patient00.nii.gz").stat().st_mtime_ns
    assert all(path.exists() for path in siteadapt.predict(model, data, out))
    assert (out / "patient00.nii.gz").stat().st_mtime_ns == modification_time
