"""The file that review.html saves: a manifest with the reviewer's decision on each mask."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from siteadapt.adaptation.reports.formatting import format_name_list
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.discovery import DataSource, list_data_paths
from siteadapt.planner.data.loading import load_label
from siteadapt.planner.data.spreadsheets import is_table, read_table
from siteadapt.planner.runtime.errors import InputError

log = logging.getLogger(__name__)

COLUMN = "review_decision"
ACCEPTED, TO_CORRECT = "accepted", "to correct"


def read_decisions(data: DataSource, dataset: Dataset) -> dict[Case, str]:
    """Return the decisions that the tables in `data` state for the cases of `dataset`."""
    decisions: dict[tuple[str, str], str] = {}
    for path in list_data_paths(data):
        if not (is_table(path) and path.is_file()):
            continue
        try:
            rows = read_table(path, ("site", "case", "image"), (COLUMN,))
        except InputError:  # a list of paths may include tables that are not manifests
            continue
        for line_number, row in rows:
            decision, key = row.get(COLUMN, "").lower(), (row["site"], row["case"])
            if decision not in ("", ACCEPTED, TO_CORRECT):
                remedy = f'Write "{ACCEPTED}" or "{TO_CORRECT}", or leave the cell empty'
                raise InputError(
                    f"{path}, line {line_number}", f"has {COLUMN} {decision!r}", remedy
                )
            if decision and decisions.get(key) != TO_CORRECT:
                decisions[key] = decision
    return {c: decisions[c.site, c.name] for c in dataset.cases if (c.site, c.name) in decisions}


def select_reviewed_labels(dataset: Dataset, decisions: Mapping[Case, str]) -> Dataset:
    """Allow accepted masks as labels, and drop each mask to correct that is still unedited."""
    cases, pending_names = [], []
    for case in dataset.cases:
        if decisions.get(case) == ACCEPTED:
            case = replace(case, accepts_predictions=True)
        elif decisions.get(case) == TO_CORRECT and case.label and _is_unedited(case):
            pending_names.append(case.name)
            case = replace(case, label=None, label_parts=(), label_problems=())
        cases.append(case)
    if pending_names:
        log.warning(
            "These masks are marked for correction but are unedited, so their scans are used "
            "without labels: %s.",
            format_name_list(pending_names),
        )
    return replace(dataset, cases=tuple(cases))


def _is_unedited(case: Case) -> bool:
    try:
        return load_label(case).is_unedited_output
    except InputError:  # reported when the case is inspected
        return False
