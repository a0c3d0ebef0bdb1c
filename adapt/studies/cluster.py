"""Submitting jobs through submitit, and detecting those that end without a result."""

import getpass
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from siteadapt.adaptation.studies.jobs import Job
from siteadapt.adaptation.studies.study_file import ClusterConfig
from siteadapt.planner.runtime.errors import InputError

_TIMEOUT_MARGIN_MINUTES = 60  # for reading and scoring
_DEFAULT_JOB_MINUTES = 12 * 60
_POLL_SECONDS = 60
_GRACE_SECONDS = 180  # for a finished job's result file to become visible on NFS


class SlurmQueue:
    """The user's queued and running jobs, from at most one call of `squeue` a minute."""

    def __init__(self) -> None:
        self._poll_time = -math.inf
        self._job_ids: set[str] | None = None

    def get_job_ids(self) -> set[str] | None:
        """Return the ids of the user's jobs, or None if `squeue` fails."""
        if time.monotonic() - self._poll_time >= _POLL_SECONDS:
            command = ["squeue", "--all", "--noheader", "--format=%A", "--user", getpass.getuser()]
            try:
                output = subprocess.check_output(command, encoding="utf-8", timeout=_POLL_SECONDS)
                self._job_ids = set(output.split())
            except (OSError, subprocess.SubprocessError):
                self._job_ids = None
            self._poll_time = time.monotonic()
        return self._job_ids


@dataclass
class SlurmFuture:
    """Wraps a submitit job, which is never `done` if it was killed and `sacct` is unavailable."""

    job: Any
    queue: SlurmQueue
    timeout_seconds: float
    last_seen_time: float
    error: str | None = None

    def done(self) -> bool:
        if self.job.done():
            return True
        job_ids = self.queue.get_job_ids() if self.job.state == "UNKNOWN" else {self.job.job_id}
        if job_ids and self.job.job_id in job_ids:
            self.last_seen_time = time.monotonic()
        unseen_seconds = time.monotonic() - self.last_seen_time
        if job_ids is not None and unseen_seconds > _GRACE_SECONDS:
            self.error = "left the queue without a result"
        elif unseen_seconds > self.timeout_seconds + _GRACE_SECONDS:
            self.error = "has no result after timeout_min, and neither sacct nor squeue reports it"
        return self.error is not None

    def result(self) -> Any:
        if self.error:
            raise RuntimeError(
                f"Slurm job {self.job.job_id} {self.error}; see {self.job.paths.stderr}"
            )
        return self.job.result()


class ClusterExecutor:
    def __init__(self, cluster: ClusterConfig, log_directory: Path) -> None:
        import submitit

        self._cluster, self._queue = cluster, SlurmQueue()
        try:
            self._executor = submitit.AutoExecutor(log_directory, cluster=cluster.executor)
            self._executor.update_parameters(**cluster.parameters)
        except (RuntimeError, NameError, TypeError, ValueError, AssertionError) as error:
            remedy = "Start the study where sbatch runs, and give parameters that submitit knows"
            raise InputError("the study's cluster", str(error).strip(), remedy) from error

    def submit(self, function: Callable[..., object], job: Job, *arguments: object) -> Any:
        """Start `function(job, *arguments)`, and return an object with `done` and `result`."""
        from submitit.core.utils import FailedJobError

        minutes = round(job.options.get("minutes", _DEFAULT_JOB_MINUTES)) + _TIMEOUT_MARGIN_MINUTES
        parameters = {"timeout_min": minutes} | self._cluster.parameters
        self._executor.update_parameters(**parameters)
        if self._cluster.executor == "local":
            devices = os.environ.get("CUDA_VISIBLE_DEVICES")
            return self._executor.submit(_call_with_devices, devices, function, job, *arguments)
        try:
            submitted = self._executor.submit(function, job, *arguments)
        except FailedJobError as error:
            cause = f"refused the job {job.name} ({str(error).strip()})"
            raise InputError("Slurm", cause, "Correct the study's cluster.parameters") from error
        return SlurmFuture(submitted, self._queue, 60 * parameters["timeout_min"], time.monotonic())


def terminate_local_jobs(jobs: Iterable[Any]) -> None:
    """Send SIGTERM to unfinished jobs of the local executor, whose ids are process ids.

    submitit's `cancel` would kill a job after one second, too soon for a checkpoint.
    """
    for job in jobs:
        os.kill(int(job.job_id), signal.SIGTERM)


def _call_with_devices(
    visible_devices: str | None, function: Callable[..., object], *arguments: object
) -> object:
    """Restore CUDA_VISIBLE_DEVICES, which submitit's local executor overwrites, and then call."""
    if visible_devices is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices
    return function(*arguments)
