"""An embedding as a figure and as an HTML page, with a panel for each model on shared axes."""

import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex
from matplotlib.lines import Line2D
from scipy.spatial import ConvexHull

from siteadapt.adaptation.embedding.points import Embedding, EmbeddingPoint
from siteadapt.adaptation.embedding.separation import describe_separation
from siteadapt.adaptation.reports.figures import PAGE_WIDTH_INCHES, create_figure, render_figure
from siteadapt.adaptation.reports.pages import get_series_colour, write_page
from siteadapt.planner.io.scan import Array
from siteadapt.planner.runtime.text import escape_unprintable

# They distinguish sites where the colour shows a score. The page has the same styles.
_MARKERS = "os^Dv"
_LINE_STYLES: Final = ("-", "--", ":", "-.")
_MAX_PANELS_PER_ROW = 3
_SCORE_TITLES = {"dice": "measured Dice", "estimated_dice": "estimated Dice"}
_COLOUR_MAP = colormaps["viridis"]
_OUTLINE_COLOUR = "#5d6b78"
_EXTENT = 0.88  # of the points, within axes from -1 to 1


@dataclass(frozen=True)
class _SiteGroup:
    """One site's points in one panel, with their convex hull."""

    site: str
    points: list[EmbeddingPoint]
    positions: Array
    hull: Array


def render_embedding_figure(embedding: Embedding) -> dict[str, bytes]:
    """Return the content of the figure's files by format."""
    panels, sites = _group_points(embedding), embedding.sites
    # Measured and estimated scores never share a scale.
    available = list(_find_available_scores(embedding))
    complete = [k for k in available if all(getattr(p, k) is not None for p in embedding.points)]
    score_name = next(iter(complete or available), None)
    column_count = min(len(panels), _MAX_PANELS_PER_ROW)
    row_count = math.ceil(len(panels) / column_count)
    width = PAGE_WIDTH_INCHES if column_count > 1 else 4.2
    panel_height = (width - 2.0) / column_count + 0.7
    with create_figure(width, max(panel_height * row_count, 0.2 * len(sites) + 0.5)) as figure:
        for panel_number, (model, groups) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(row_count, column_count, panel_number, box_aspect=1)
            lines = [_wrap_name(model, 70 // column_count), *_describe_panel(embedding, model)]
            axes.set_title("\n".join(lines), fontsize=7 if column_count < 3 else 5.5)
            axes.set(xlabel=f"{embedding.method} 1", ylabel=f"{embedding.method} 2")
            axes.set(xlim=(-1, 1), ylim=(-1, 1), xticks=[], yticks=[])
            for index, group in enumerate(groups):
                _draw_site(axes, group, index, score_name, 22 if len(embedding.points) < 400 else 9)
        handles = [_make_site_key(index, bool(score_name)) for index in range(len(sites))]
        names = [_wrap_name(site, 18) for site in sites]
        if any(point.trained for point in embedding.points):
            handles.append(Line2D([], [], linestyle="", marker="o", color="black", markersize=1.5))
            names.append("training scan")
        legend = figure.legend(
            handles, [""] * len(names), loc="outside right center", handlelength=3
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)  # as a label, a name with a leading underscore would be hidden
        if score_name:
            scale = ScalarMappable(Normalize(0, 1), _COLOUR_MAP)
            figure.colorbar(scale, ax=figure.axes, label=_SCORE_TITLES[score_name], shrink=0.6)
        return render_figure(figure)


def _make_site_key(index: int, has_outline: bool) -> Line2D:
    return Line2D(
        [],
        [],
        color=_OUTLINE_COLOUR if has_outline else get_series_colour(index),
        marker=_MARKERS[index % len(_MARKERS)],
        markersize=4,
        linestyle=_LINE_STYLES[index % len(_LINE_STYLES)] if has_outline else "",
        linewidth=0.6,
    )


def _draw_site(
    axes: Axes, group: _SiteGroup, index: int, score_name: str | None, size: int
) -> None:
    colours = [_get_point_colour(point, score_name, index) for point in group.points]
    if score_name:
        line_style = _LINE_STYLES[index % len(_LINE_STYLES)]
        axes.fill(*group.hull.T, fill=False, edgecolor=_OUTLINE_COLOUR, lw=0.6, ls=line_style)
    scatter = partial(axes.scatter, edgecolors="white", linewidths=0.3, zorder=2)
    x, y = group.positions.T
    scatter(x, y, s=size, c=colours, marker=_MARKERS[index % len(_MARKERS)])
    is_trained = [point.trained for point in group.points]
    scatter(x[is_trained], y[is_trained], s=size / 6, c="black")


def write_embedding_page(
    path: Path,
    embedding: Embedding,
    thumbnails: Mapping[tuple[str, str], str],
    problems: Sequence[str],
) -> None:
    cases = dict.fromkeys((point.site, point.case) for point in embedding.points)
    write_page(
        path,
        "embedding.html.jinja",
        embedding=embedding,
        panels=_group_points(embedding),
        descriptions={model: _describe_panel(embedding, model) for model in embedding.models},
        shape_count=len(_MARKERS),
        case_counts=Counter(site for site, _ in cases),
        colours={site: get_series_colour(index) for index, site in enumerate(embedding.sites)},
        by_patch=any(point.patch is not None for point in embedding.points),
        thumbnails=thumbnails,
        thumbnail_indices={case: index for index, case in enumerate(thumbnails)},
        scores=_find_available_scores(embedding),
        get_score_colour=_get_score_colour,
        problems=problems,
    )


def _find_available_scores(embedding: Embedding) -> dict[str, str]:
    return {
        name: title
        for name, title in _SCORE_TITLES.items()
        if any(getattr(point, name) is not None for point in embedding.points)
    }


def _get_score_colour(score: float | None) -> str:
    return "#c5ced6" if score is None else to_hex(_COLOUR_MAP(float(score)))


def _get_point_colour(point: EmbeddingPoint, score_name: str | None, site_index: int) -> str:
    return (
        _get_score_colour(getattr(point, score_name))
        if score_name
        else get_series_colour(site_index)
    )


def _describe_panel(embedding: Embedding, model: str) -> list[str]:
    return describe_separation(embedding.site_accuracy[model], embedding.site_distance.get(model))


def _group_points(embedding: Embedding) -> dict[str, list[_SiteGroup]]:
    """Return each model's sites, with all positions scaled alike to lie within `_EXTENT`."""
    positions = np.array([(point.x, point.y) for point in embedding.points])
    positions -= (positions.min(axis=0) + positions.max(axis=0)) / 2
    positions *= _EXTENT / (np.abs(positions).max() or 1)

    def make_group(model: str, site: str) -> _SiteGroup:
        indices = [i for i, p in enumerate(embedding.points) if (p.model, p.site) == (model, site)]
        own = positions[indices]
        # The option QJ accepts collinear and repeated points.
        hull = own[ConvexHull(own, qhull_options="QJ").vertices] if len(own) > 2 else own
        return _SiteGroup(site, [embedding.points[i] for i in indices], own, hull)

    return {
        model: [make_group(model, site) for site in embedding.sites] for model in embedding.models
    }


def _wrap_name(name: str, width: int) -> str:
    return textwrap.fill(escape_unprintable(name), width, max_lines=3, placeholder="…")
