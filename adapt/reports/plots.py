"""The plots that `evaluate`, `score` and `study` share. Each returns `render_figure`'s files."""

import math
import textwrap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from siteadapt.adaptation.reports.figures import PAGE_WIDTH_INCHES, create_figure, render_figure
from siteadapt.adaptation.reports.pages import encode_data_uri, get_series_colour
from siteadapt.planner.runtime.text import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SeriesValues = Mapping[str, Mapping[Any, float]]  # by series, and by the key that pairs them

MAX_PANELS = 24

_MARKERS = "os^Dv"  # distinguish series in greyscale, and when colours repeat
_MAX_BOXES_PER_ROW = 32
_MAX_POINTS = 6000  # of a figure; more would only hide each other and bloat the SVG
_LEGEND_ROW_INCHES = 0.17
_CHARACTERS_PER_INCH = 14


@dataclass(frozen=True)
class CaptionedFigure:
    """The `files` of a figure by format. `name` is their path without a suffix."""

    name: str
    caption: str
    files: Mapping[str, bytes]

    @property
    def data_uri(self) -> str:
        return encode_data_uri(self.files["svg"], "image/svg+xml")


@dataclass(frozen=True)
class AgreementPanel:
    """`volumes` has each site's pairs of a predicted and a reference volume."""

    title: str
    unit: str
    volumes: Mapping[str, Sequence[tuple[float, float]]]
    bias: float
    limits: tuple[float, ...]
    scale_group: Hashable


def describe_panel_limit(panel_count: int, limit: int = MAX_PANELS) -> str:
    """Return a sentence to append to a caption, if panels are omitted."""
    return f" Only the first {limit} of {panel_count} panels are shown." * (panel_count > limit)


def describe_point_limit(point_count: int) -> str:
    """Return a sentence to append to a caption, if points are omitted."""
    return (
        f" About {_MAX_POINTS:,} of the {point_count:,} points are drawn, evenly by rank. "
        "The statistics are of all of them."
    ) * (point_count > _MAX_POINTS)


def select_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` evenly spaced items, with the first and the last among them."""
    indices = np.linspace(0, len(items) - 1, min(max(count, 2), len(items))).round().astype(int)
    return [items[index] for index in indices.tolist()]


def render_paired_plot(groups: Mapping[str, SeriesValues], value_title: str) -> dict[str, bytes]:
    """Plot each series' values and quartiles in each group, with lines between paired values."""
    names = list(dict.fromkeys(name for series in groups.values() for name in series))
    row_count = math.ceil(len(groups) / max(_MAX_BOXES_PER_ROW // (len(names) + 1), 1))
    column_count = math.ceil(len(groups) / row_count)
    width = float(np.clip(0.6 + 0.45 * column_count * (len(names) + 1), 3.4, PAGE_WIDTH_INCHES))
    point_count = sum(len(values) for series in groups.values() for values in series.values())
    fraction = _MAX_POINTS / max(point_count, 1)
    with create_figure(width, 0.6 + 2.2 * row_count) as figure:
        panels = figure.subplots(row_count, sharey=True, squeeze=False).ravel()
        stride = len(names) + 1
        for axes, row in zip(panels, batched(groups, column_count), strict=True):
            for index, group in enumerate(row):
                _draw_paired_group(axes, groups[group], names, index * stride, fraction)
            axes.set_xticks(
                stride * np.arange(len(row)) + (len(names) - 1) / 2,
                [wrap_text(group, (width - 0.7) / column_count) for group in row],
            )
            axes.set(xlim=(-1, column_count * stride - 1), ylabel=value_title, axisbelow=True)
            axes.tick_params(axis="x", length=0)
            axes.grid(axis="y", color="0.92", linewidth=0.5)
        low, high = panels[0].get_ylim()
        panels[0].set_ylim(max(low, -0.03), min(high, 1.03))
        add_legend(figure, names)
        return render_figure(figure)


def render_agreement_plot(panels: Sequence[AgreementPanel], series_count: int) -> dict[str, bytes]:
    """Plot Bland and Altman's differences against means. A `scale_group` shares its axes."""
    sites = list(dict.fromkeys(site for panel in panels for site in panel.volumes))
    widest = 4 if len(panels) > 9 else 3
    column_count = min(series_count * max(widest // series_count, 1), 4, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    width = min(3.4 * column_count, PAGE_WIDTH_INCHES)
    units = list(dict.fromkeys(panel.unit for panel in panels))
    fraction = _MAX_POINTS / sum(len(pairs) for panel in panels for pairs in panel.volumes.values())
    with create_figure(width, 0.7 + row_count * min(0.75 * width / column_count, 1.9)) as figure:
        first_axes: dict[Hashable, Axes] = {}
        for index, panel in enumerate(panels, 1):
            shared = first_axes.get(panel.scale_group)
            axes = figure.add_subplot(row_count, column_count, index, sharex=shared, sharey=shared)
            first_axes.setdefault(panel.scale_group, axes)
            for site, pairs in panel.volumes.items():
                by_error = sorted(pairs, key=lambda pair: (pair[0] - pair[1], pair))
                predicted, expected = np.transpose(
                    select_evenly(by_error, math.ceil(fraction * len(pairs)))
                )
                style = get_point_style(sites.index(site))
                axes.plot((predicted + expected) / 2, predicted - expected, **style)
            axes.axhline(0, color="0.8", linewidth=0.6, zorder=0)
            axes.axhline(panel.bias, color="black", linewidth=0.9)
            for limit in panel.limits:
                axes.axhline(limit, color="black", linewidth=0.6, linestyle="--")
            axes.locator_params(nbins=4)
            axes.margins(0.08)
            title = f"{panel.title} ({panel.unit})" if len(units) > 1 else panel.title
            axes.set_title(wrap_text(title, width / column_count - 0.4), y=1)
        unit = " or ".join(units)
        figure.supxlabel(f"Mean of the predicted and the reference volume ({unit})")
        figure.supylabel(f"Predicted − reference volume ({unit})")
        add_legend(figure, sites)
        return render_figure(figure)


def render_heat_maps(
    panels: Mapping[str, Mapping[tuple[str, str], float]], titles: tuple[str, str, str]
) -> dict[str, bytes]:
    """Plot scores from 0 to 1 by row and column. `titles` name the rows, columns and scores."""
    axis_names = {
        title: [list(dict.fromkeys(names)) for names in zip(*cells, strict=True)]
        for title, cells in panels.items()
    }
    height, width = (max(len(names[axis]) for names in axis_names.values()) for axis in (0, 1))
    panel_width = 1.3 + 0.5 * width
    column_count = min(max(int((PAGE_WIDTH_INCHES - 0.4) / panel_width), 1), len(panels))
    row_count = math.ceil(len(panels) / column_count)
    size = 0.8 + panel_width * column_count, row_count * max(1.2 + 0.32 * height, 2)
    with create_figure(*size) as figure:
        for index, (title, cells) in enumerate(panels.items(), 1):
            rows, columns = axis_names[title]
            if set(rows) <= set(columns):  # puts each site's own cell on the diagonal
                columns = list(dict.fromkeys([*rows, *columns]))
            values = np.array([[cells.get((r, c), np.nan) for c in columns] for r in rows])
            axes = figure.add_subplot(row_count, column_count, index)
            mesh = axes.pcolormesh(values, vmin=0, vmax=1, edgecolors="white", linewidth=1)
            for row, column in np.argwhere(~np.isnan(values)):
                value = values[row, column]
                colour = "black" if value > 0.55 else "white"
                x, y = column + 0.5, row + 0.5
                axes.text(x, y, f"{value:.2f}", ha="center", va="center", color=colour)
            column_labels = [wrap_text(name, 1.6) for name in columns]
            slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
            is_long = max(map(len, column_labels)) > 6
            axes.set_xticks(
                np.arange(len(columns)) + 0.5, column_labels, **slant if is_long else {}
            )
            axes.set_yticks(np.arange(len(rows)) + 0.5, [wrap_text(name, 1.3) for name in rows])
            axes.set(ylim=(len(rows), 0), ylabel=titles[0], xlabel=titles[1])
            axes.set_title(wrap_text(title, panel_width - 0.5))
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        figure.colorbar(mesh, ax=figure.axes, label=titles[2], shrink=1 / row_count, aspect=14)
        return render_figure(figure)


def _draw_paired_group(
    axes: "Axes", series: SeriesValues, names: list[str], start: int, fraction: float
) -> None:
    """Draw one group's boxes, and at most `fraction` of its points."""
    keys = sorted(
        dict.fromkeys(key for values in series.values() for key in values),
        key=lambda key: [values.get(key, math.inf) for values in series.values()],
    )
    keys = select_evenly(keys, math.ceil(fraction * len(keys)))
    # The golden ratio spreads any number of points evenly.
    offsets = {key: 0.36 * ((0.5 + index * 0.618) % 1 - 0.5) for index, key in enumerate(keys)}
    points = {
        name: {
            key: (start + index + offsets[key], series[name][key])
            for key in keys
            if key in series[name]
        }
        for index, name in enumerate(names)
        if series.get(name)
    }
    gap = np.nan, np.nan  # splits one line into segments
    lines = [
        point
        for left, right in pairwise(points.values())
        for key in left
        if key in right
        for point in (left[key], right[key], gap)
    ]
    axes.plot(*np.transpose(lines), color="0.75", linewidth=0.4)
    for name, positions in points.items():
        x, y = np.reshape(list(positions.values()), (-1, 2)).T
        axes.plot(x, y, **get_point_style(names.index(name)))
        q1, median, q3 = np.percentile(list(series[name].values()), (25, 50, 75))
        left, right = start + names.index(name) + np.array([-0.3, 0.3])
        axes.plot([left, right, right, left, left], [q1, q1, q3, q3, q1], "k", linewidth=0.6)
        axes.plot([left, right], [median, median], "k", linewidth=1.5, solid_capstyle="butt")


def get_point_style(index: int) -> dict[str, Any]:
    return {
        "color": get_series_colour(index),
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 3.5,
        "markeredgewidth": 0,
        "linestyle": "",
        "alpha": 0.8,
    }


def add_legend(figure: "Figure", names: Sequence[str]) -> None:
    from matplotlib.lines import Line2D

    width = figure.get_figwidth()
    labels = [wrap_text(name, width - 0.6) for name in names]
    column_count = max(int(width / (0.5 + max(map(len, labels)) / _CHARACTERS_PER_INCH)), 1)
    extra_row_count = math.ceil(len(labels) / column_count) - 1
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * extra_row_count)
    handles = [Line2D([], [], **get_point_style(index)) for index in range(len(names))]
    figure.legend(
        handles,
        labels,
        loc="outside upper center",
        ncols=column_count,
        markerscale=1.5,
        handletextpad=0.1,
        columnspacing=1,
    )


def wrap_text(text: str, width_inches: float) -> str:
    return textwrap.fill(escape_unprintable(text), max(int(width_inches * _CHARACTERS_PER_INCH), 6))
