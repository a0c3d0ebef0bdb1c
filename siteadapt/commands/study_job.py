"""Running one job of a study, in the main process, a worker or a cluster node."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from siteadapt.adaptation.studies.jobs import Job
from siteadapt.adaptation.studies.outcomes import (
    get_job_directory,
    get_outcome_path,
    make_outcome,
    read_outcome,
)
from siteadapt.commands.adapt import adapt
from siteadapt.commands.evaluate import evaluate
from siteadapt.commands.plan import plan
from siteadapt.commands.train_source import train_source
from siteadapt.planner.model.storage import has_saved_model, load_model
from siteadapt.planner.planning.plan_file import make_plan_document
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.documents import to_json
from siteadapt.planner.runtime.errors import InputError

_GROUPING_FILE = ".grouping"


def resolve_job_names(jobs: Sequence[Job], output_directory: Path) -> None:
    """Rename each job whose stored `grouping_digest` differs, so that it is not reused."""
    for job in jobs:
        path = get_job_directory(output_directory, job) / _GROUPING_FILE
        if path.exists() and path.read_bytes() != job.grouping_digest.encode():
            job.name += f"-{job.grouping_digest[:6]}"


def record_groupings(jobs: Sequence[Job], output_directory: Path) -> None:
    for job in jobs:
        if not (path := get_job_directory(output_directory, job) / _GROUPING_FILE).exists():
            write_atomically(path, job.grouping_digest)


def has_model(output_directory: Path, job: Job) -> bool:
    return has_saved_model(get_job_directory(output_directory, job) / "model")


def is_job_done(output_directory: Path, job: Job) -> bool:
    """Return whether `job` has a final outcome.

    An outcome of format 1 without false positives is final only if no model is left to rescore.
    """
    outcome = read_outcome(output_directory, job)
    return outcome is not None and (
        outcome.true_negatives is not None or not has_model(output_directory, job)
    )


def run_job(job: Job, output_directory: Path, device: str) -> None:
    job_directory = get_job_directory(output_directory, job)
    job_directory.mkdir(parents=True, exist_ok=True)
    # A study that is started again may find this job still running on the cluster.
    with FileLock(job_directory / ".lock"):
        model_directory = job_directory / "model"
        outcome_path = get_outcome_path(output_directory, job)
        if not has_saved_model(model_directory):
            _make_model(job, output_directory, device)
        if not is_job_done(output_directory, job):
            evaluation_dataset = replace(job.data, cases=tuple(job.evaluation_cases))
            suffix = "-format2" if outcome_path.exists() else ""  # keeps an earlier evaluation
            evaluation_directory = job_directory / f"{job.scores_name}{suffix}"
            rows = (
                evaluate(
                    model_directory,
                    evaluation_dataset,
                    evaluation_directory,
                    figures=False,
                    device=device,
                ).rows
                if job.evaluation_cases
                else ()
            )
            write_atomically(outcome_path, to_json(make_outcome(rows, load_model(model_directory))))


def _make_model(job: Job, output_directory: Path, device: str) -> None:
    job_directory = get_job_directory(output_directory, job)
    options: dict[str, Any] = job.options | {"device": device}
    if job.parent:
        source = None if options.get("source_free") else job.parent.data
        source_model = get_job_directory(output_directory, job.parent) / "model"
        adapt(
            source_model, job.data, job_directory / "model", source=source, report=False, **options
        )
        return
    plan_path = job_directory / "plan.json"
    # A plan for `minutes` depends on measured speed, so a resumed job reuses the stored one.
    if job.plan_overrides and not plan_path.exists():
        stages = plan(
            job.data, **{name: value for name, value in options.items() if name != "seed"}
        )
        write_atomically(
            plan_path,
            json.dumps(
                _apply_plan_overrides(make_plan_document(stages), job.plan_overrides), indent=2
            ),
        )
    train_source(
        job.data, job_directory / "model", plan=plan_path if job.plan_overrides else None, **options
    )


def _apply_plan_overrides(document: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    updated = dict(document)
    for name, value in overrides.items():
        if name not in document:
            cause = f"a plan has no field {name} there"
            raise InputError("an arm's plan", cause, f"Use {', '.join(document)}")
        is_nested = isinstance(value, dict) and isinstance(document[name], dict)
        updated[name] = _apply_plan_overrides(document[name], value) if is_nested else value
    return updated
