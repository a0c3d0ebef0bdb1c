"""A finished job's scores, as stored in its directory."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from siteadapt.adaptation.evaluation.comparisons import generate_case_values
from siteadapt.adaptation.evaluation.methods import describe_model
from siteadapt.adaptation.evaluation.rows import EvaluationRow
from siteadapt.adaptation.evaluation.summary import CaseKey, compute_case_means, group_by
from siteadapt.adaptation.studies.jobs import Job
from siteadapt.planner.model.model import Model
from siteadapt.planner.runtime.documents import parse_document, read_json
from siteadapt.planner.runtime.migration import Document, add_program_version, migrate_document
from siteadapt.planner.runtime.text import escape_unprintable
from siteadapt.planner.runtime.version import VERSION

SiteScores = dict[str, dict[str, float]]  # by site and case

_REMEDY = "Delete it to have that job scored again"


@dataclass(frozen=True)
class MetricScores:
    metric: str
    unit: str | None
    scores: SiteScores


@dataclass(frozen=True)
class JobOutcome:
    """The scores of one job, and the `details` of its training run.

    `scores` count false positives, and omit the `true_negatives`, where both masks are empty.
    `reference_scores` average only the structures in each reference. `true_negatives` is None for
    an outcome of format 1 whose evaluation is lost; its `scores` equal its `reference_scores`.
    `siteadapt_version` scored the model, and `training_versions` trained it.
    Format 1 stored neither the other `metrics` nor the model's `description`.
    """

    scores: SiteScores
    true_negatives: dict[str, list[str]] | None
    reference_scores: SiteScores
    details: dict[str, Any]
    training_versions: tuple[str, ...] = ()
    siteadapt_version: str = VERSION
    format_version: int = 2
    metrics: tuple[MetricScores, ...] | None = None
    description: str = ""


def get_job_directory(output_directory: Path, job: Job) -> Path:
    return output_directory / "jobs" / job.name


def get_outcome_path(output_directory: Path, job: Job) -> Path:
    return get_job_directory(output_directory, job) / f"{job.scores_name}.json"


def make_outcome(rows: Sequence[EvaluationRow], model: Model) -> JobOutcome:
    scores, true_negatives, reference_scores = {}, {}, {}
    for site, site_rows in group_by(rows, lambda row: row.site).items():
        scores[site] = _compute_case_scores(site_rows)
        true_negatives[site] = sorted({row.case for row in site_rows} - scores[site].keys())
        reference_scores[site] = _compute_case_scores([r for r in site_rows if r.reference_voxels])
    versions = tuple(dict.fromkeys(event.siteadapt_version for event in model.history))
    metrics = tuple(
        MetricScores(metric.name, unit, _nest_by_site(values))
        for metric, unit, by_model in generate_case_values(rows)
        for values in by_model.values()
    )
    return JobOutcome(
        *(scores, true_negatives, reference_scores, model.history[-1].details, versions),
        metrics=metrics,
        description=describe_model("The model", model),
    )


def read_outcome(output_directory: Path, job: Job) -> JobOutcome | None:
    path = get_outcome_path(output_directory, job)
    if not path.exists():
        return None
    migrations = [partial(_migrate_format_1, job, path.with_suffix("") / "cases.csv")]
    document = migrate_document(read_json(path, _REMEDY), migrations, path, _REMEDY)
    return parse_document(JobOutcome, document, path, _REMEDY)


def _compute_case_scores(rows: Sequence[EvaluationRow]) -> dict[str, float]:
    return {case: score for (_, case), score in compute_case_means(rows, "ranking_score").items()}


def _nest_by_site(values: Mapping[CaseKey, float]) -> SiteScores:
    sites = group_by(values, lambda key: key[0])
    return {site: {key[1]: values[key] for key in keys} for site, keys in sites.items()}


def _migrate_format_1(job: Job, table_path: Path, document: Document) -> Document:
    """Add the false positives, which format 1 kept only in the evaluation's `table_path`."""
    reference_scores = document["scores"]
    document = add_program_version(document) | {"reference_scores": reference_scores}
    scores: SiteScores = {}
    true_negatives: dict[str, list[str]] = {}
    counts = _read_structure_counts(table_path)
    for case in job.evaluation_cases:
        key = _normalise_cell(case.site), _normalise_cell(case.name)
        score = reference_scores.get(case.site, {}).get(case.name)
        if key not in counts or bool(counts[key][0]) != (score is not None):
            return document | {"true_negatives": None}
        reference_count, total_count = counts[key]
        if total_count:
            # Each false positive structure adds a 0 to the case's mean.
            reference_fraction = reference_count / total_count
            scores.setdefault(case.site, {})[case.name] = (score or 0.0) * reference_fraction
        else:
            true_negatives.setdefault(case.site, []).append(case.name)
    return document | {"scores": scores, "true_negatives": true_negatives}


def _read_structure_counts(path: Path) -> dict[tuple[str, str], tuple[int, int]]:
    """Count each case's structures in the reference, and in either mask. Empty if unreadable."""
    counts: dict[tuple[str, str], tuple[int, int]] = {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                key = _normalise_cell(row["site"]), _normalise_cell(row["case"])
                in_reference = int(row["reference_voxels"]) > 0
                in_either = in_reference or int(row["predicted_voxels"]) > 0
                reference_count, total_count = counts.get(key, (0, 0))
                counts[key] = reference_count + in_reference, total_count + in_either
    except (OSError, ValueError, LookupError, TypeError, csv.Error):
        return {}
    return counts


def _normalise_cell(name: str) -> str:
    """Return the same text for a name and for its escaped form in a CSV file of format 1."""
    return escape_unprintable(name).lstrip("'")
