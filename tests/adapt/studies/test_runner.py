import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from siteadapt.adaptation.studies import cluster
from siteadapt.adaptation.studies.jobs import Job
from siteadapt.adaptation.studies.outcomes import get_outcome_path
from siteadapt.adaptation.studies.study_file import ClusterConfig
from siteadapt.commands import study_runner
from siteadapt.planner.data.case import Dataset
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.signals import Terminated, has_saved_checkpoint, raise_on_sigterm

TERMINATING_PLUGIN = """
import os, signal, time
from siteadapt.commands import study_runner
from siteadapt.planner.runtime.signals import DeferredSignal

def terminate_study(job, output_directory, device):
    with DeferredSignal() as deferred:
        os.kill({study_pid}, signal.SIGTERM)
        for _ in range(1200):
            time.sleep(0.1)
            if deferred.number:
                (output_directory / job.name).touch()
                deferred.deliver(deferred.number, "Saved a checkpoint.")

study_runner.run_job = terminate_study
"""


class FakeClock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 10)
        assert self.now < 10**5, "the runner does not terminate"


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    for module in (study_runner, cluster):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def jobs():
    parent = Job("parent", Dataset(Path(), ()), {"minutes": 1})
    return [parent, Job("child", parent.data, {"minutes": 1}, parent=parent)]


def write_outcome(job, output_directory, device):
    write_atomically(get_outcome_path(output_directory, job), "{}")


def test_dependent_jobs_start_despite_stale_nfs_cache(jobs, clock, tmp_path, monkeypatch):
    exists = Path.exists
    monkeypatch.setattr(Path, "exists", lambda path: clock.now >= 60 and exists(path))
    monkeypatch.setattr(study_runner, "run_job", write_outcome)
    assert study_runner.run_jobs(jobs, tmp_path, "cpu", None, 1) == []
    assert all(get_outcome_path(tmp_path, job).exists() for job in jobs)


def test_missing_outcome_is_reported(jobs, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(study_runner, "run_job", lambda *arguments: None)
    problems = study_runner.run_jobs(jobs, tmp_path, "cpu", None, 1)
    assert [problem.subject for problem in problems] == ["job parent", "job child"]


@pytest.mark.parametrize(
    ("has_squeue", "expected_cause"), [(True, "left the queue"), (False, "neither sacct nor")]
)
def test_killed_job_is_reported_without_sacct(
    has_squeue, expected_cause, jobs, clock, tmp_path, monkeypatch
):
    kill_time = 9000 if has_squeue else 0  # longer than timeout_min, as a job may be pending

    def call_squeue(command, **options):
        if not has_squeue:
            raise FileNotFoundError(command[0])
        return "7\n8\n" if clock.now < kill_time else "8\n"

    slurm_job = SimpleNamespace(
        job_id="7", state="UNKNOWN", done=lambda: False, paths=SimpleNamespace(stderr="7.err")
    )
    executor = SimpleNamespace(update_parameters=dict, submit=lambda *arguments: slurm_job)
    monkeypatch.setattr("submitit.AutoExecutor", lambda *arguments, **options: executor)
    monkeypatch.setattr(subprocess, "check_output", call_squeue)
    parent, child = study_runner.run_jobs(jobs, tmp_path, "cpu", ClusterConfig(), None)
    assert expected_cause in parent.cause and "not started" in child.cause
    assert clock.now > kill_time


@pytest.mark.parametrize("visible_devices", [None, "2,3"])
def test_local_executor_preserves_visible_devices(visible_devices, jobs, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    executor = cluster.ClusterExecutor(ClusterConfig("local"), tmp_path)
    future = executor.submit(lambda job: os.environ.get("CUDA_VISIBLE_DEVICES"), jobs[0])
    assert future.result() == visible_devices


@pytest.mark.skipif(os.name == "nt", reason="Windows sends no SIGTERM")
@pytest.mark.parametrize("config", [None, ClusterConfig("local")], ids=["pool", "submitit"])
def test_terminated_study_waits_for_its_workers_checkpoint(
    config, jobs, tmp_path, monkeypatch, caplog
):
    (plugin_path := tmp_path / "plugin.py").write_text(
        TERMINATING_PLUGIN.format(study_pid=os.getpid())
    )
    monkeypatch.setattr(study_runner, "get_plugin_paths", lambda: [plugin_path])
    with raise_on_sigterm(), pytest.raises(Terminated) as interrupt:
        study_runner.run_jobs(jobs, tmp_path, "cpu", config, 2)
    assert has_saved_checkpoint(interrupt.value) and "saved a checkpoint" in caplog.text
    assert (tmp_path / "parent").exists() and not (tmp_path / "child").exists()


def test_terminated_study_names_its_slurm_jobs(jobs, tmp_path, monkeypatch, caplog):
    def terminate():
        raise Terminated

    slurm_job = SimpleNamespace(job_id="7", done=terminate)
    executor = SimpleNamespace(update_parameters=dict, submit=lambda *arguments: slurm_job)
    monkeypatch.setattr("submitit.AutoExecutor", lambda *arguments, **options: executor)
    with pytest.raises(Terminated):
        study_runner.run_jobs(jobs, tmp_path, "cpu", ClusterConfig(), None)
    assert "scancel them: 7" in caplog.text
