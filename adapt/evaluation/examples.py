"""Choosing the example cases of a report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from siteadapt.adaptation.evaluation.rows import EvaluationRow
from siteadapt.adaptation.evaluation.score_table import ScoreTable, pair_scores
from siteadapt.adaptation.evaluation.summary import TRUE_NEGATIVE_SCORE


@dataclass(frozen=True)
class ReportExample:
    """`scores` holds each model's score on the case, or None for a true negative."""

    site: str
    case: str
    rank: str
    role: str
    scores: dict[str, float | None]


def choose_examples(rows: Sequence[EvaluationRow]) -> list[ReportExample]:
    """Return each site's best, median and worst case by mean score, in its least exposed role."""
    examples = []
    scored_cases = {(row.site, row.case) for row in rows if row.dice is not None}
    scored = ScoreTable.from_rows(row for row in rows if (row.site, row.case) in scored_cases)
    for site_table in scored.split_by("site").values():
        role, table = next(iter(site_table.split_by_role().items()))
        case_means = table.compute_case_means("ranking_score")
        case_scores = {model: table.name_cases(means) for model, means in case_means.items()}
        _, paired = pair_scores(case_means, TRUE_NEGATIVE_SCORE)
        mean_scores = table.name_cases(np.mean(list(paired.values()), axis=0))
        ranked = sorted(mean_scores, key=lambda case: -mean_scores[case])
        for index, rank in _get_rank_names(len(ranked)).items():
            case = ranked[index]
            scores = {name: case_scores[name].get(case) for name in case_scores}
            examples.append(ReportExample(*case, rank, role, scores))
    return examples


def _get_rank_names(count: int) -> dict[int, str]:
    if count == 1:
        return {0: "only"}
    return {0: "best", count // 2: "median", count - 1: "worst"}
