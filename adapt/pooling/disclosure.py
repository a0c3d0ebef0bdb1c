"""Reducing a site's rows to aggregates from which no small group's scores can be derived."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from siteadapt.adaptation.evaluation.metrics import METRICS
from siteadapt.adaptation.evaluation.results import summarise_rows
from siteadapt.adaptation.evaluation.rows import EvaluationRow
from siteadapt.adaptation.evaluation.summary import group_by, group_by_role
from siteadapt.adaptation.pooling.export_file import Aggregates, ExportedEstimate, ExportedSite

MIN_GROUP_SUBJECTS = 5


def aggregate_site(site: ExportedSite, rows: Sequence[EvaluationRow]) -> ExportedSite:
    """Return `site` without its rows per case and its small groups. `rows` are its scores.

    No total over roles or sites is exported, so none can be differenced with a withheld part.
    """
    released_rows, released, withheld_count = [], set(), 0
    for role, role_rows in group_by_role(rows).items():
        if _count_subjects_with_reference(role_rows) < MIN_GROUP_SUBJECTS:
            withheld_count += 1
            continue
        labels = _select_structures(role_rows)
        released_rows += role_rows
        released |= {(role, label) for label in (None, *labels)}
        withheld_count += len({row.label for row in role_rows}) - len(labels)

    adaptations = tuple(item for item in site.adaptations if item.subjects >= MIN_GROUP_SUBJECTS)
    estimates = tuple(map(_remove_small_audit, site.estimates))
    if estimates and len({row.subject for row in site.case_estimates}) < MIN_GROUP_SUBJECTS:
        estimates, withheld_count = (), withheld_count + 1
    return replace(
        site,
        withheld_groups=withheld_count + len(site.adaptations) - len(adaptations),
        adaptations=adaptations,
        estimates=estimates,
        aggregates=_compute_aggregates(released_rows, released) if released_rows else None,
        embedded_models=(),
        case_scores=(),
        case_estimates=(),
        case_features=(),
    )


def _count_subjects_with_reference(rows: Iterable[EvaluationRow]) -> int:
    """Count the subjects that are in the mean of every metric and model."""
    return len({row.subject for row in rows if row.reference_voxels})


def _select_structures(rows: Sequence[EvaluationRow]) -> list[str]:
    """Return the structures whose means may be released beside the mean over whole cases.

    A case's score is the mean over its structures. If few subjects have some combination of
    structures, the structures' means and the overall mean together reveal their scores. One more
    structure is then withheld, so that every such difference includes its unknown sum.
    """
    counts = {
        label: _count_subjects_with_reference(own)
        for label, own in group_by(rows, lambda row: row.label).items()
    }
    labels = [label for label, count in counts.items() if count >= MIN_GROUP_SUBJECTS]
    subjects = defaultdict(set)
    for own in group_by((row for row in rows if row.dice is not None), lambda r: r.case).values():
        combination = frozenset((row.model, row.label, row.reference_voxels > 0) for row in own)
        subjects[combination].add(own[0].subject)
    if labels and len(counts) > 1 and min(map(len, subjects.values())) < MIN_GROUP_SUBJECTS:
        labels.remove(min(labels, key=counts.__getitem__))
    return labels


def _remove_small_audit(item: ExportedEstimate) -> ExportedEstimate:
    """Undo a correction that would reveal the mean Dice of a few audited cases."""
    if item.uncorrected is None or item.audited >= MIN_GROUP_SUBJECTS:
        return item
    estimates = dict(item.estimates)
    estimates["dice"] = item.uncorrected
    return replace(item, estimates=estimates, audited=0, uncorrected=None)


def _compute_aggregates(
    rows: Sequence[EvaluationRow], released: set[tuple[str, str | None]]
) -> Aggregates:
    """Return the tables of the `released` pairs of a role and a structure."""
    summary = summarise_rows(rows, (), ())

    def select(items: Iterable[Any]) -> list[Any]:
        return [item for item in items if item.site and (item.role, item.label) in released]

    def remove_unbounded_interval(item: Any) -> Any:
        # The interval of a distance or a volume reveals the largest value of a single subject.
        return item if METRICS[item.metric].is_score else replace(item, low=None, high=None)

    has_one_volume_unit = len({row.volume_unit for row in rows}) == 1  # or each is a small group
    return Aggregates(
        figures=tuple(select(summary.figures)),
        statistics=tuple(
            replace(remove_unbounded_interval(item), q1=None, median=None, q3=None)
            for item in select(summary.statistics)
        ),
        comparisons=tuple(map(remove_unbounded_interval, select(summary.comparisons))),
        volume_agreement=tuple(
            replace(item, low=None, high=None)
            for item in select(summary.volume_agreement)
            if has_one_volume_unit
        ),
        objects=tuple(item for item in summary.objects if item.site),
    )
