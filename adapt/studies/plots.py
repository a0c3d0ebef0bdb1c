"""A study's figures."""

from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean

from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.reports.plots import (
    MAX_PANELS,
    CaptionedFigure,
    describe_panel_limit,
    render_heat_maps,
    render_paired_plot,
)
from siteadapt.adaptation.studies.comparisons import ArmComparison, ScoreGroups
from siteadapt.adaptation.studies.study_file import (
    BEFORE_ADAPTATION_SUFFIX,
    CONTROL_ARM,
    CONTROL_ARMS,
)

_MAX_TRANSFERS = 48


def render_figures(
    groups: ScoreGroups, comparisons: Sequence[ArmComparison], metric: str
) -> Iterator[CaptionedFigure]:
    """Yield the plot of the held-out subjects, and with several transfers the heat maps."""
    has_collections = len({row.collection for row in comparisons}) > 1
    transfers = {
        f"{collection}: " * has_collections + f"{source} to {target}": {
            arm: scores.subject_means for arm, scores in arms.items()
        }
        for (collection, source, target, part, sites), arms in groups.items()
        if part == "held-out" and sites == target
    }
    yield CaptionedFigure(
        "scores",
        f"{metric} of each held-out target subject, by arm and transfer. A line joins the scores "
        "of one subject, and a box shows the median and the quartiles."
        + describe_panel_limit(len(transfers), _MAX_TRANSFERS),
        render_paired_plot(dict(islice(transfers.items(), _MAX_TRANSFERS)), metric),
    )
    if len(transfers) > 1:
        rows = [row for row in comparisons if _is_in_heat_map(row)]
        panels = {
            f"{collection}: " * has_collections + arm: _average_cells(members)
            for (collection, arm), members in group_by(
                rows, lambda r: (r.collection, r.arm)
            ).items()
        }
        titles = "Source", "Target", f"Mean {metric}"
        yield CaptionedFigure(
            "source_by_target",
            f"Mean {metric} of the held-out subjects, by source and target site. A source's own "
            "cell is the mean over all its transfers." + describe_panel_limit(len(panels)),
            render_heat_maps(dict(islice(panels.items(), MAX_PANELS)), titles),
        )


def _is_in_heat_map(row: ArmComparison) -> bool:
    is_method = row.arm not in CONTROL_ARMS and not row.arm.endswith(BEFORE_ADAPTATION_SUFFIX)
    is_own_source = row.part == "source" and row.sites == row.source and " + " not in row.source
    is_target = row.part == "held-out" and row.sites == row.target
    is_shown = is_method or row.arm == CONTROL_ARM
    return row.score is not None and is_shown and (is_target or is_own_source)


def _average_cells(rows: Sequence[ArmComparison]) -> dict[tuple[str, str], float]:
    cells = group_by(rows, lambda row: (row.source, row.sites))
    return {key: fmean(row.score or 0 for row in members) for key, members in cells.items()}
