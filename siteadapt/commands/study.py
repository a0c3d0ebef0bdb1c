"""`study`: comparing methods with controls, across sites and seeds."""

import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING

from siteadapt.adaptation.studies.cohort import Cohort
from siteadapt.adaptation.studies.jobs import Job, Schedule
from siteadapt.adaptation.studies.report import StudySummary, write_study_report
from siteadapt.adaptation.studies.scores import CaseScore, collect_scores
from siteadapt.adaptation.studies.study_file import read_study
from siteadapt.commands.study_job import is_job_done, record_groupings, resolve_job_names
from siteadapt.commands.study_runner import run_jobs
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.runtime.errors import InputError, raise_problems
from siteadapt.planner.runtime.plugins import load_plugins
from siteadapt.planner.runtime.time_budget import command_start_time
from siteadapt.planner.runtime.workspace import check_output_conflicts, lock_output_directory

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

COMMAND = "study"


@dataclass(frozen=True)
class StudyResult:
    """A study's `jobs`, and the `pending_jobs` that were unfinished at the start.

    A dry run has no `summary` and no `scores`.
    """

    jobs: tuple[Job, ...]
    pending_jobs: tuple[Job, ...]
    summary: StudySummary | None = None
    scores: tuple[CaseScore, ...] = field(default=(), repr=False)

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the rows of cases.csv: one per case, arm and seed. A true negative is NaN."""
        import pandas as pd

        columns = [column.name for column in fields(CaseScore)]
        return pd.DataFrame(map(astuple, self.scores), columns=columns).astype({"score": float})


def study(
    file: str | Path,
    out: str | Path,
    *,
    data: str | Path | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    rater: str | None = None,
    dry_run: bool = False,
    workers: int | None = None,
    device: str = "auto",
    plugins: Sequence[str | Path] = (),
) -> StudyResult:
    """Run the jobs that `out` lacks, and write the tables, the figures and the report there.

    The collections' paths are relative to `data`, or else to `file`. `plugins` are Python files
    that register methods or networks. A job that fails raises InputError once the others are
    finished and reported.
    """
    command_start_time.set(None)  # each job has its own time budget
    file, out = Path(file), Path(out).absolute()
    if workers is not None and workers < 1:
        raise InputError("--workers", f"is {workers}", "Give a whole number above 0")
    load_plugins(plugins)
    study_config = read_study(file)
    check_output_conflicts(out, COMMAND)
    data_directory = Path(data or file.parent).absolute()
    selection = Selection.from_options(series, structures, rater)
    cohorts = [
        Cohort.from_collection(collection, data_directory, study_config.task, selection)
        for collection in study_config.collections
    ]
    schedule = Schedule(study_config, cohorts)
    jobs = tuple(schedule.jobs)
    resolve_job_names(jobs, out)
    pending_jobs = tuple(job for job in jobs if not is_job_done(out, job))
    if dry_run:
        return StudyResult(jobs, pending_jobs)
    with lock_output_directory(out, COMMAND, {}) as workspace:
        record_groupings(jobs, out)
        problems = run_jobs(jobs, out, device, study_config.cluster, workers)
        scores = collect_scores(schedule.trials, out)
        if not any(
            score.part == "held-out" and score.score is not None for score in scores.primary
        ):
            raise_problems(problems)
            cause = "has no held-out target case with a non-empty label"
            raise InputError(file, cause, "Check the targets' labels")
        summary = write_study_report(study_config, scores, workspace)
    for note in scores.notes:
        log.warning("%s", note)
    result = StudyResult(jobs, pending_jobs, summary, tuple(scores.primary))
    raise_problems(problems, result)
    return result
