"""Running jobs in dependency order: in this process, in worker processes or through submitit."""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Thread
from typing import Any

import torch

from siteadapt.adaptation.studies.cluster import ClusterExecutor, terminate_local_jobs
from siteadapt.adaptation.studies.code_digests import check_code_digests
from siteadapt.adaptation.studies.jobs import Job
from siteadapt.adaptation.studies.outcomes import get_outcome_path
from siteadapt.adaptation.studies.study_file import ClusterConfig
from siteadapt.commands.study_job import has_model, is_job_done, run_job
from siteadapt.planner.runtime.errors import InputError, Problem
from siteadapt.planner.runtime.plugins import get_plugin_paths, load_plugins
from siteadapt.planner.runtime.process_settings import configure_allocator
from siteadapt.planner.runtime.progress import console
from siteadapt.planner.runtime.signals import has_saved_checkpoint, raise_on_sigterm

log = logging.getLogger(__name__)

JobFuture = Future[tuple[Problem, ...]]
SubmitFunction = Callable[[Job, str], Any]  # takes a device; returns what has `done` and `result`

_DEFAULT_SLURM_WORKERS = 100  # without --workers
_VISIBILITY_TIMEOUT_SECONDS = 120  # NFS caches a failed lookup for up to 60 s by default
_POLL_SECONDS = 0.2
_RESIGNAL_SECONDS = 5
_RESUME_REMEDY = "Repeat the command to resume it"
_CHECKPOINT_SAVED_CAUSE = "saved a checkpoint and stopped on a signal"


def run_jobs(
    jobs: Sequence[Job],
    output_directory: Path,
    device: str,
    cluster: ClusterConfig | None,
    workers: int | None,
) -> list[Problem]:
    """Run the unfinished jobs, and return a problem for each that stays unfinished.

    A job that fails blocks only the jobs that depend on its model.
    """
    unfinished = {job for job in jobs if not is_job_done(output_directory, job)}
    # A finished job's model may have been deleted to save space.
    untrained = {job for job in unfinished if not has_model(output_directory, job)}
    unfinished |= {
        job.parent
        for job in untrained
        if job.parent and not has_model(output_directory, job.parent)
    }
    pending = [job for job in jobs if job in unfinished]
    # Results decide what can start: on NFS, a new model may look absent for a minute.
    trained = {job for job in jobs if has_model(output_directory, job)}
    uses_slurm = cluster is not None and cluster.executor == "slurm"
    workers = workers or (_DEFAULT_SLURM_WORKERS if uses_slurm else 1)
    devices = _list_devices(device) if workers > 1 and not uses_slurm else [device]
    running: dict[Job, Any] = {}
    job_devices: dict[Job, str] = {}
    succeeded: list[Job] = []
    problems: list[Problem] = []

    with _open_executor(cluster, workers, output_directory, running) as submit:
        while True:
            ready = [job for job in pending if not job.parent or {job, job.parent} & trained]
            for job in ready[: workers - len(running)]:
                pending.remove(job)
                number = len(unfinished) - len(pending)
                log.info("Job %d of %d: %s", number, len(unfinished), job.name)
                job_devices[job] = min(devices, key=[job_devices[other] for other in running].count)
                running[job] = submit(job, job_devices[job])
            if not running:
                break
            completed = [job for job, future in running.items() if future.done()]
            for job in completed:
                job_problems = _get_problems(job, running.pop(job))
                for problem in job_problems:
                    log.warning("%s", problem)
                problems += job_problems
                if not job_problems:
                    succeeded.append(job)
                if not job_problems or has_model(output_directory, job):
                    trained.add(job)
            if not completed:
                time.sleep(_POLL_SECONDS)

    for job in pending:
        cause = "was not started, since the job that trains its source model failed"
        problems.append(Problem(f"job {job.name}", cause, _RESUME_REMEDY))
    return problems + _wait_for_outcomes(succeeded, output_directory)


def _wait_for_outcomes(jobs: Sequence[Job], output_directory: Path) -> list[Problem]:
    """Wait until the outcomes that other hosts wrote are visible on this one."""
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
    while jobs := [job for job in jobs if not _is_visible(get_outcome_path(output_directory, job))]:
        if time.monotonic() > deadline:
            break
        time.sleep(1)
    remedy = "Put --out on a disk that all nodes share, and repeat the command"
    return [
        Problem(
            f"job {job.name}",
            f"ended, but {get_outcome_path(output_directory, job)} is missing",
            remedy,
        )
        for job in jobs
    ]


def _is_visible(path: Path) -> bool:
    with suppress(OSError):
        list(path.parent.iterdir())  # opening a directory revalidates NFS's cache of its entries
    return path.exists()


def _try_run_job(job: Job, output_directory: Path, device: str) -> tuple[Problem, ...]:
    try:
        run_job(job, output_directory, device)
    except InputError as error:
        return error.problems
    except Exception as error:  # the other jobs still run and are reported
        log.exception("The job %s failed.", job.name)
        return (Problem("its run", f"failed ({error!r})", _RESUME_REMEDY),)
    return ()


def _run_worker_job(
    job: Job, output_directory: Path, device: str, plugin_paths: Sequence[Path]
) -> tuple[Problem, ...]:
    """Run `job` in a process of its own, which has not loaded the plugins yet."""
    configure_allocator()
    try:
        load_plugins(plugin_paths)
        check_code_digests(job.code_digests)
    except InputError as error:
        return error.problems
    except Exception as error:  # a plugin can raise anything on import
        return (Problem("its plugins", f"failed to load ({error!r})", _RESUME_REMEDY),)
    return _try_run_job(job, output_directory, device)


def _run_local_worker_job(*arguments: Any) -> tuple[Problem, ...]:
    """Call `_run_worker_job`, and report SIGTERM or SIGINT as a problem.

    A Slurm job keeps submitit's handler instead, which outlasts SIGTERM to requeue on preemption.
    """
    try:
        with raise_on_sigterm():
            return _run_worker_job(*arguments)
    except KeyboardInterrupt as interrupt:
        cause = (
            _CHECKPOINT_SAVED_CAUSE if has_saved_checkpoint(interrupt) else "stopped on a signal"
        )
        return (Problem("its run", cause, _RESUME_REMEDY),)


def _get_problems(job: Job, future: Any) -> list[Problem]:
    try:
        problems = future.result()
    except RuntimeError as error:  # how submitit and a process pool report a job that died
        return [
            Problem(f"job {job.name}", f"stopped ({str(error).strip()[-600:]})", _RESUME_REMEDY)
        ]
    return [Problem(f"job {job.name}, {p.subject}", p.cause, p.remedy) for p in problems]


def _list_devices(device: str) -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return gpus if gpus and device in ("auto", "cuda") else [device]


@contextmanager
def _open_executor(
    cluster: ClusterConfig | None, workers: int, output_directory: Path, running: Mapping[Job, Any]
) -> Iterator[SubmitFunction]:
    """Yield a function that starts a job. An interrupt stops the `running` jobs of this machine."""
    plugin_paths = get_plugin_paths()
    executor = cluster and ClusterExecutor(cluster, output_directory / "submitit")
    uses_slurm = cluster is not None and cluster.executor == "slurm"
    # Closing the pipe stops the workers. Unlike a signal, that also works on Windows.
    stop_reader, stop_writer = multiprocessing.Pipe(duplex=False)

    def submit_job(job: Job, device: str) -> Any:
        arguments = job, output_directory, device, plugin_paths
        if executor:
            function: Any = _run_worker_job if uses_slurm else _run_local_worker_job
            return executor.submit(function, *arguments)
        if workers == 1:
            future: JobFuture = Future()
            future.set_result(_try_run_job(job, output_directory, device))
            return future
        # Each job has its own process pool, so that a crash affects no other job.
        thread_count = max(1, torch.get_num_threads() // workers)
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(1, context, _initialise_worker, (thread_count, stop_reader))
        future = pool.submit(_run_local_worker_job, *arguments)
        pool.shutdown(wait=False)
        return future

    with stop_reader, stop_writer:
        try:
            yield submit_job
        except KeyboardInterrupt as interrupt:
            if uses_slurm:
                job_ids = " ".join(future.job.job_id for future in running.values())
                log.warning("These Slurm jobs continue, unless you scancel them: %s", job_ids)
                raise
            stop_writer.close()
            while unfinished := [future for future in running.values() if not future.done()]:
                if executor:
                    terminate_local_jobs(unfinished)
                time.sleep(_POLL_SECONDS)
            for problem in (p for item in running.items() for p in _get_problems(*item)):
                log.warning("%s", problem)
                if problem.cause == _CHECKPOINT_SAVED_CAUSE:
                    interrupt.add_note(str(problem))
            raise


def _initialise_worker(thread_count: int, stop_reader: Connection) -> None:
    torch.set_num_threads(thread_count)
    console.quiet = True
    logging.disable(logging.WARNING)
    Thread(target=_terminate_on_close, args=(stop_reader,), daemon=True).start()


def _terminate_on_close(stop_reader: Connection) -> None:
    """Raise SIGTERM in this process once the study has closed the pipe, or has been killed."""
    with suppress(EOFError, OSError):
        stop_reader.recv_bytes()
    while True:  # the first signal ends the job, and a later one ends an orphaned process
        signal.raise_signal(signal.SIGTERM)
        time.sleep(_RESIGNAL_SECONDS)
