"""The forest plot: each site's mean score and change with their intervals, and the totals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from siteadapt.adaptation.evaluation.metrics import METRICS
from siteadapt.adaptation.evaluation.results import EvaluationSummary
from siteadapt.adaptation.reports.figures import PAGE_WIDTH_INCHES, create_figure, render_figure
from siteadapt.adaptation.reports.formatting import ROLE_TITLES, format_site, format_with_range
from siteadapt.adaptation.reports.plots import (
    CaptionedFigure,
    add_legend,
    get_point_style,
    wrap_text,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FOREST_PLOT = "figures/forest"

_LINE_INCHES = 0.135
_GROUP_GAP = 0.7  # in lines

_GroupKey = tuple[str, str | None]  # role and site


class _Point(NamedTuple):
    group: _GroupKey
    model: str
    value: float
    low: float | None
    high: float | None


def render_forest_plot(summary: EvaluationSummary) -> CaptionedFigure | None:
    """Return the plot of the primary metric, or None without a measured score."""
    metric = METRICS[summary.primary_metric]
    statistics = [s for s in summary.statistics if (s.metric, s.label) == (metric.name, None)]
    if not statistics:
        return None
    panels = {
        (f"Mean {metric.title}", ".2f"): [
            _Point((s.role, s.site), s.model, s.mean, s.low, s.high) for s in statistics
        ]
    }
    if len(summary.models) > 1:
        panels[f"Change in {metric.title} from {summary.models[0]}", "+.2f"] = [
            _Point((c.role, c.site), c.model, c.change, c.low, c.high)
            for c in summary.comparisons
            if (c.metric, c.label) == (metric.name, None)
        ]
    subject_counts: dict[_GroupKey, int] = {}
    for item in statistics:
        key = item.role, item.site
        subject_counts[key] = max(item.subjects, subject_counts.get(key, 0))
    labels = {
        group: wrap_text(f"{_name_group(group)}, n={count}", 1.8)
        for group, count in subject_counts.items()
    }
    centres, line_count = {}, 0.0
    for group, label in labels.items():
        height = max(len(summary.models), label.count("\n") + 1) + _GROUP_GAP
        centres[group], line_count = line_count + height / 2, line_count + height

    width = PAGE_WIDTH_INCHES if len(panels) > 1 else 5
    with create_figure(width, 0.9 + _LINE_INCHES * line_count) as figure:
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False).ravel()
        for axes, ((title, style), points) in zip(all_axes, panels.items(), strict=True):
            _draw_points(axes, points, centres, summary.models, style)
            axes.set_xlabel(wrap_text(title, 2))
        all_axes[0].set_yticks(list(centres.values()), list(labels.values()))
        all_axes[0].set_ylim(line_count, 0)
        for text, (_, site) in zip(all_axes[0].get_yticklabels(), labels, strict=True):
            text.set_fontweight("normal" if site else "bold")
        if len(panels) > 1:
            all_axes[1].axvline(0, color="black", linewidth=0.6, zorder=1)
        add_legend(figure, summary.models)
        caption = (
            f"Forest plot of the mean {metric.title} by site, with 95% intervals and the number n "
            "of subjects. A total gives each case the same weight. Its interval is for subjects of "
            "these sites, not for a new site."
        )
        return CaptionedFigure(FOREST_PLOT, caption, render_figure(figure))


def _name_group(group: _GroupKey) -> str:
    role, site = group
    return format_site(site) + f" ({ROLE_TITLES[role].lower()})" * (role != "unseen")


def _draw_points(
    axes: "Axes",
    points: Sequence[_Point],
    centres: dict[_GroupKey, float],
    models: Sequence[str],
    style: str,
) -> None:
    """Draw each point with its interval, and print its values to the right of the axes."""
    for point in points:
        index, is_total = models.index(point.model), point.group[1] is None
        y = centres[point.group] + index - (len(models) - 1) / 2
        marker = get_point_style(index)
        marker.update(alpha=1, markersize=6 if is_total else 4)
        axes.plot(point.value, y, **marker)
        if point.low is not None and point.high is not None:
            axes.plot(
                [point.low, point.high], [y, y], color=marker["color"], linewidth=1 + is_total
            )
        axes.annotate(
            format_with_range(point.value, point.low, point.high, style).replace("-", "−"),
            (1.02, y),
            xycoords=axes.get_yaxis_transform(),
            va="center",
            fontsize=7,
            fontweight="bold" if is_total else "normal",
        )
    axes.grid(axis="x", color="0.92", linewidth=0.5)
    axes.locator_params(axis="x", nbins=4)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
