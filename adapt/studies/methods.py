"""The methods paragraph of a study."""

from collections.abc import Sequence

from siteadapt.adaptation.evaluation.methods import (
    describe_intervals,
    describe_metrics,
    describe_tests,
    format_methods,
)
from siteadapt.adaptation.reports.formatting import format_count
from siteadapt.adaptation.studies.comparisons import ArmComparison
from siteadapt.adaptation.studies.scores import StudyScores
from siteadapt.adaptation.studies.study_file import CONTROL_ARM, Study
from siteadapt.planner.metrics.surface import SURFACE_DICE_TOLERANCE


def describe_study(study: Study, scores: StudyScores, comparisons: Sequence[ArmComparison]) -> str:
    """Return the methods of the arms and transfers that are finished."""
    held_out = [score for score in scores.primary if score.part == "held-out"]
    transfers = {(score.collection, score.source, score.target) for score in held_out}
    subjects = {(score.collection, score.subject) for score in held_out}
    design = (
        f"The study compared {format_count(len(scores.descriptions), 'arm')} on "
        f"{format_count(len(transfers), 'transfer')} from a source to a target, with "
        f"{format_count(len(study.seeds), 'seed')} each. The data were split by subject, and "
        f"{format_count(len(subjects), 'target subject')} in all were held out for scoring."
    )
    arms = [
        f"Arm {arm}, in its first transfer and seed: {description}"
        for arm, description in scores.descriptions.items()
        if description
    ]
    metrics = {study.primary_metric.name, *(name for name, _ in scores.by_metric)}
    unit = " or ".join(sorted({unit or "" for name, unit in scores.by_metric if name == "assd"}))
    sentences = [
        *describe_metrics(metrics, SURFACE_DICE_TOLERANCE, unit or "mm or px"),
        "The cases and seeds of each subject were averaged first.",
    ]
    if any(row.low is not None for row in comparisons):
        sentences.append(describe_intervals("over subjects"))
    if any(row.p_holm is not None for row in comparisons):
        sentences.append(describe_tests(CONTROL_ARM, "the arms and transfers of each table"))
    return format_methods([design, *arms, " ".join(sentences)], uses_torch=True)
