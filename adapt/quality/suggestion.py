"""Selection of the scans whose masks are most in doubt."""

from collections.abc import Collection, Mapping

from siteadapt.adaptation.quality.assessment import Assessment
from siteadapt.planner.data.case import Case


def select_cases_to_label(
    assessments: Mapping[Case, Assessment], count: int, rejected: Collection[Case] = ()
) -> list[Case]:
    """Return the cases of the lowest quality, after those that a reviewer has `rejected`.

    No subject is selected twice unless there are fewer than `count` subjects.
    """
    worst_first = sorted(assessments, key=lambda c: (c not in rejected, assessments[c].quality))
    worst_by_subject = {case.subject: case for case in reversed(worst_first)}
    distinct_subjects = [case for case in worst_first if worst_by_subject[case.subject] is case]
    return list(dict.fromkeys(distinct_subjects + worst_first))[:count]
