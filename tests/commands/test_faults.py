import errno
import json
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import siteadapt
from siteadapt import InputError
from siteadapt.planner.planning.plan_file import make_plan_document
from siteadapt.planner.training import loop
from tests.tiny import make_tiny_plan, read_array, read_weight_files, write_case


@contextmanager
def interrupt_after(steps):
    """Yield a list that receives the progress of each step."""
    run_step, progress_values = loop.run_training_step, []

    def record_step(step, *arguments):
        if len(progress_values) == steps:
            raise KeyboardInterrupt
        progress_values.append(step.progress)
        return run_step(step, *arguments)

    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(loop, "run_training_step", record_step)
        yield progress_values


@pytest.mark.parametrize("command", ["adamw", "muon", "sgd", "adapt"])
def test_resumed_run_gives_identical_weights(command, site, other_site, model, tmp_path):
    plan = tmp_path / "plan.json"
    optimiser = "adamw" if command == "adapt" else command
    plan.write_text(json.dumps(make_plan_document((make_tiny_plan(optimiser=optimiser),))))

    def run_command(out):
        if command == "adapt":
            return siteadapt.adapt(
                model, other_site, out, source=site, steps=60, settings={"guard": False}
            )
        return siteadapt.train_source(site, out, steps=60, plan=plan)

    last_progress = 0
    for steps in (2, 11, 17, 23):
        with interrupt_after(steps) as progress_values:
            run_command(tmp_path / "resumed")
        assert last_progress - progress_values[0] <= 0.1
        last_progress = progress_values[-1]
    assert last_progress > 0.6 and not (tmp_path / "resumed" / "model.json").exists()
    assert read_weight_files(run_command(tmp_path / "resumed")) == read_weight_files(
        run_command(tmp_path / "uninterrupted")
    )


def test_resumed_select_skips_finished_folds(site, tmp_path):
    with interrupt_after(5):
        siteadapt.select(site, tmp_path / "m", steps=1)
    with interrupt_after(None) as progress_values:
        siteadapt.select(site, tmp_path / "m", steps=1)
    assert len(progress_values) == 2 * 4 - 5


def test_changed_label_invalidates_checkpoint_and_cache(site, plan_file, tmp_path):
    data = shutil.copytree(site, tmp_path / "data")
    before = siteadapt.train_source(data, tmp_path / "before", steps=9, plan=plan_file)
    with interrupt_after(5):
        siteadapt.train_source(data, tmp_path / "m", steps=9, plan=plan_file)
    write_case(data, "patient00", None, np.roll(read_array(data / "labels/patient00.nii.gz"), 2))
    with pytest.raises(InputError, match="other data"):
        siteadapt.train_source(data, tmp_path / "m", steps=9, plan=plan_file)
    after = siteadapt.train_source(data, tmp_path / "after", steps=9, plan=plan_file)
    assert read_weight_files(before) != read_weight_files(after)


def test_locked_directory_is_refused(site, plan_file, tmp_path):
    with interrupt_after(1):
        siteadapt.train_source(site, tmp_path, steps=9, plan=plan_file)
    with FileLock(tmp_path / ".siteadapt/lock"), pytest.raises(InputError, match="another process"):
        siteadapt.train_source(site, tmp_path, steps=9, plan=plan_file)


def test_full_disk_keeps_last_checkpoint(site, plan_file, tmp_path):
    with interrupt_after(5):
        siteadapt.train_source(site, tmp_path, steps=9, plan=plan_file)
    (checkpoint,) = tmp_path.rglob("*.safetensors")
    saved, write_bytes = checkpoint.read_bytes(), Path.write_bytes

    def fill_disk(path, content):
        write_bytes(path, content[:2000])
        if len(content) > 2000:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(Path, "write_bytes", fill_disk)
        siteadapt.train_source(site, tmp_path, steps=9, plan=plan_file)
    assert list(tmp_path.rglob("*.safetensors")) == [checkpoint]
    assert checkpoint.read_bytes() == saved


@pytest.mark.parametrize("steps", [1, 20])
def test_diverged_run_saves_no_model(site, tmp_path, steps):
    (tmp_path / "plan.json").write_text(
        json.dumps(make_plan_document((make_tiny_plan(learning_rate=1e40),)))
    )
    with pytest.raises(InputError, match="finite"):
        siteadapt.train_source(site, tmp_path / "m", steps=steps, plan=tmp_path / "plan.json")
    assert not (tmp_path / "m" / "model.json").exists()
