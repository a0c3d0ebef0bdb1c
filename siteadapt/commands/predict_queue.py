"""Predicting several scans at once, while the calling thread reads and writes the others."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from siteadapt.commands.predict_outputs import CaseJob, PredictionWriter
from siteadapt.planner.data.case import Case
from siteadapt.planner.inference.threads import start_workers
from siteadapt.planner.runtime.device import explain_memory_errors
from siteadapt.planner.runtime.errors import Problem, collect_problems
from siteadapt.planner.runtime.progress import track_progress

_OUT_OF_MEMORY_REMEDY = "Free memory, crop the scan, or omit --probabilities"
_MAX_QUEUED_VALUES = 2**27  # of scans and their probabilities; each takes about 12 bytes


def write_predictions(
    writer: PredictionWriter,
    mask_paths: Mapping[Case, Path],
    worker_count: int,
    problems: list[Problem],
) -> dict[Case, Path]:
    """Return the mask file of each case that succeeds, and append the others' `problems`.

    A scan is predicted alone and in the calling thread if it is large, or `worker_count` is 0.
    """
    mask_files = {}
    queue = deque[tuple[CaseJob, Callable[[], None]]]()

    @contextmanager
    def collect_case_problems(case: Case) -> Iterator[None]:
        with collect_problems(problems), explain_memory_errors(case.name, _OUT_OF_MEMORY_REMEDY):
            yield

    def write_queued_cases(remaining_count: int) -> None:
        while len(queue) > remaining_count:
            job, finish_prediction = queue.popleft()
            with collect_case_problems(job.case):
                finish_prediction()
                mask_files[job.case] = writer.write_case(job)

    with start_workers(max(1, worker_count)) as executor:

        def enqueue_case(case: Case) -> int:
            """Return the number of jobs that may stay in the queue."""
            job = writer.read_case(case, mask_paths[case])
            if worker_count and (worker_count + 1) * writer.count_values(job) <= _MAX_QUEUED_VALUES:
                queue.append((job, executor.submit(writer.predict_case, job).result))
                return worker_count
            queue.append((job, partial(writer.predict_case, job)))
            return 0

        for case in track_progress(mask_paths, "Predicting"):
            with collect_case_problems(case):
                write_queued_cases(enqueue_case(case))
        write_queued_cases(0)
    return mask_files
