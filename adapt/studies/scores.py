"""A study's scores, one for each case, arm and seed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from siteadapt.adaptation.evaluation.summary import CaseKey, group_by
from siteadapt.adaptation.reports.formatting import format_count
from siteadapt.adaptation.studies.jobs import Trial
from siteadapt.adaptation.studies.outcomes import JobOutcome, SiteScores, read_outcome
from siteadapt.adaptation.training.guard import describe_guard_intervention
from siteadapt.planner.data.case import Case

CaseSplit = Literal["held-out", "seen", "source", "other"]


@dataclass(frozen=True)
class CaseScore:
    """One case's score, which is None for a true negative.

    `part` is the split: held out at the target, seen there without its label, held out at the
    source, or at a site that is neither source nor target.
    """

    collection: str
    source: str
    target: str
    arm: str
    seed: int
    part: CaseSplit
    site: str
    subject: str
    case: str
    score: float | None


@dataclass(frozen=True)
class StudyScores:
    """The `primary` scores, and those of all metrics by name and unit.

    `descriptions` has that of each arm's model in its first transfer and seed.
    """

    primary: list[CaseScore] = field(default_factory=list)
    by_metric: dict[tuple[str, str | None], list[CaseScore]] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def collect_scores(trials: Sequence[Trial], output_directory: Path) -> StudyScores:
    """Return the scores of the arms that every seed has finished, and notes on the others."""
    outcomes = {
        job: read_outcome(output_directory, job) for job in {j for t in trials for j in t.jobs}
    }
    scores = StudyScores()
    notes = scores.notes
    notes += _describe_versions(filter(None, outcomes.values()))
    # All arms of a transfer must be scored by the same rule.
    partial_transfers = dict.fromkeys(
        _get_trial_key(trial)[:3]
        for trial in trials
        for job in trial.jobs
        if (outcome := outcomes[job]) and outcome.true_negatives is None
    )
    notes += (
        f"On {collection}, {source} to {target}, no arm's score counts false positives on empty "
        "references, since a job of format 1 has lost both its model and its cases.csv."
        for collection, source, target in partial_transfers
    )
    primary_only_transfers = {
        _get_trial_key(trial)[:3]
        for trial in trials
        for job in trial.jobs
        if (outcome := outcomes[job]) and outcome.metrics is None
    }
    if primary_only_transfers:
        notes.append(
            f"metrics.csv leaves out {format_count(len(primary_only_transfers), 'transfer')} "
            "with jobs of format 1, which stored only one metric."
        )
    groups: dict[tuple[str, str, str, str], list[Trial]] = group_by(trials, _get_trial_key)
    for (collection, source, target, arm), seed_trials in groups.items():
        description = f"{arm} on {collection}, {source} to {target}"
        if not all(outcomes[job] for trial in seed_trials for job in trial.jobs):
            notes.append(f"{description}, is not finished, and is left out.")
            continue
        for trial in seed_trials:
            for outcome in filter(None, map(outcomes.get, trial.jobs)):
                if intervention := describe_guard_intervention(outcome.details):
                    notes.append(f"{description}, seed {trial.seed}: the guard {intervention}.")
                is_partial = (collection, source, target) in partial_transfers
                primary = outcome.reference_scores if is_partial else outcome.scores
                true_negatives = {} if is_partial else outcome.true_negatives or {}
                scores.primary.extend(_list_scores(trial, primary, true_negatives))
                scores.descriptions.setdefault(arm, outcome.description)
                if (collection, source, target) not in primary_only_transfers:
                    for item in outcome.metrics or ():
                        members = scores.by_metric.setdefault((item.metric, item.unit), [])
                        members += _list_scores(trial, item.scores, true_negatives)
    return scores


def _describe_versions(outcomes: Iterable[JobOutcome]) -> Iterator[str]:
    versions = {
        version
        for outcome in outcomes
        for version in (outcome.siteadapt_version, *outcome.training_versions)
    }
    if len(versions) > 1:
        yield (
            f"The jobs come from different versions of siteadapt ({', '.join(sorted(versions))}), "
            "which may cause differences between arms. A new --out runs all jobs with one version."
        )


def _get_trial_key(trial: Trial) -> tuple[str, str, str, str]:
    transfer = trial.transfer
    return trial.collection, " + ".join(transfer.source), " + ".join(transfer.target), trial.arm


def _list_scores(
    trial: Trial, scores: SiteScores, true_negatives: dict[str, list[str]]
) -> list[CaseScore]:
    values: dict[CaseKey, float | None] = {
        (site, case): score for site, cases in scores.items() for case, score in cases.items()
    }
    values |= {(site, case): None for site, cases in true_negatives.items() for case in cases}
    transfer = trial.transfer
    splits: dict[CaseSplit, Sequence[Case]] = {
        "held-out": transfer.target_test_cases,
        "seen": trial.seen_cases,
        "source": [case for case in transfer.other_test_cases if case.site in transfer.source],
        "other": [case for case in transfer.other_test_cases if case.site not in transfer.source],
    }
    return [
        CaseScore(
            *_get_trial_key(trial),
            trial.seed,
            part,
            case.site,
            case.subject,
            case.name,
            values[key],
        )
        for part, cases in splits.items()
        for case in cases
        if (key := (case.site, case.name)) in values
    ]
