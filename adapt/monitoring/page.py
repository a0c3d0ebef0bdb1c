"""The page of control charts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from siteadapt.adaptation.monitoring.change_point import FEATURE_VECTOR
from siteadapt.adaptation.monitoring.history import SiteHistory
from siteadapt.adaptation.monitoring.measurement import ESTIMATED_DICE, GROUPS
from siteadapt.adaptation.monitoring.sequential import FALSE_ALERT_PROBABILITY, select_comparable
from siteadapt.adaptation.monitoring.status import NEXT_STEPS, SiteStatus, describe_change
from siteadapt.adaptation.reports.pages import write_page
from siteadapt.planner.io.scan import Array

PAGE_NAME = "drift.html"

_MAX_CHARTS = 36
_MAX_POINTS = 600  # of a chart
_LIMIT_STDS = 3


@dataclass(frozen=True)
class _Chart:
    """A control chart in the coordinates of a unit square, where y increases downwards."""

    title: str
    is_changed: bool
    points: list[tuple[float, float]]
    medians: list[tuple[float, float]]
    limits: tuple[float, float] | None
    ticks: list[tuple[float, str]]


def write_drift_page(directory: Path, sites: Mapping[str, SiteHistory]) -> None:
    write_page(
        directory / PAGE_NAME,
        "drift.html.jinja",
        sections=[_build_section(name, site) for name, site in sites.items()],
        next_steps=NEXT_STEPS,
        describe_change=describe_change,
        false_alert_probability=FALSE_ALERT_PROBABILITY,
    )


def _build_section(name: str, site: SiteHistory) -> dict[str, object]:
    status = SiteStatus.from_history(site)
    changed = [(change.group, change.signal) for change in status.changes]
    series = _list_series(site)
    varying = [key for key, (_, values) in series.items() if np.ptp(values) > 0]
    varying.sort(key=lambda key: changed.index(key) if key in changed else len(changed))
    batch_count = len(site.batches)
    return {
        "name": name,
        "status": status,
        "charts": [
            _build_chart(key, *series[key], site, key in changed) for key in varying[:_MAX_CHARTS]
        ],
        "omitted": [signal for _, signal in varying[_MAX_CHARTS:]],
        "constant": [key[1] for key in series if key not in varying],
        "batch_ticks": range(1, batch_count + 1, math.ceil(batch_count / 8)),
        "batches": site.batches,
        "tests": {test.batch: test for test in site.tests},
        "seen_count": sum(not item.measurement.is_unseen for item in site.list_observations(1)),
    }


def _list_series(site: SiteHistory) -> dict[tuple[str, str], tuple[Array, Array]]:
    """Return the batch and the value of each scan, by group and signal."""
    series = {}
    for group in reversed(GROUPS):
        observations = select_comparable(site.list_observations(1), group)
        if not observations:
            continue
        batches = np.array([item.batch for item in observations])
        signals = [item.measurement.signals[group] for item in observations]
        for name in signals[0]:
            series[group, name] = batches, np.array([values[name] for values in signals])
        if group == FEATURE_VECTOR[0]:
            features = np.array([item.measurement.features for item in observations])
            is_baseline = _select_baseline(batches, site)
            if is_baseline.sum() > 1:
                series[FEATURE_VECTOR] = batches, _compute_distances(features, is_baseline)
    return series


def _select_baseline(batches: Array, site: SiteHistory) -> Array:
    """Return which scans are in the current baseline's first batch that has this signal."""
    is_baseline: Array = batches == batches[batches >= site.baseline_batch][:1].sum()
    return is_baseline


def _compute_distances(features: Array, is_baseline: Array) -> Array:
    """Return each scan's distance from the mean of the other scans of the baseline."""
    count = is_baseline.sum()
    distances = np.linalg.norm(features - features[is_baseline].mean(axis=0), axis=1)
    return np.where(is_baseline, distances * count / (count - 1), distances)


def _build_chart(
    key: tuple[str, str], batches: Array, values: Array, site: SiteHistory, is_changed: bool
) -> _Chart:
    from matplotlib.ticker import MaxNLocator

    baseline = values[_select_baseline(batches, site)]
    low, high = values.min(), values.max()
    limits = None
    if len(baseline) > 1:
        limits = baseline.mean() + _LIMIT_STDS * baseline.std(ddof=1) * np.array([1, -1])
        limits = np.clip(limits, 0 if low >= 0 else None, 1 if key[0] == ESTIMATED_DICE else None)
        low, high = min(low, limits[1]), max(high, limits[0])
    low, high = low - 0.06 * (high - low), high + 0.06 * (high - low)

    def scale_values(items: Array) -> list[float]:
        return list((high - items) / (high - low))

    numbers, starts, counts = np.unique(batches, return_index=True, return_counts=True)
    # The scans of a batch are spread over the middle of its interval.
    offsets = (np.arange(len(batches)) - starts.repeat(counts) + 0.5) / counts.repeat(counts)
    positions = (batches - 0.8 + 0.6 * offsets) / len(site.batches)
    medians = np.array([np.median(part) for part in np.split(values, starts[1:])])
    points = list(zip(positions, scale_values(values), strict=True))
    ticks = MaxNLocator(4).tick_values(low, high)
    ticks = ticks[(ticks >= low) & (ticks <= high)]
    upper, lower = (0.0, 0.0) if limits is None else scale_values(limits)
    return _Chart(
        "distance of the encoder features" if key == FEATURE_VECTOR else key[1],
        is_changed,
        points[:: math.ceil(len(points) / _MAX_POINTS)],
        list(zip((numbers - 0.5) / len(site.batches), scale_values(medians), strict=True)),
        None if limits is None else (upper, lower),
        list(zip(scale_values(ticks), (f"{tick:.6g}" for tick in ticks), strict=True)),
    )
