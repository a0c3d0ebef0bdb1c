"""Repeated change-point tests of a site, with one false-alert probability for the whole run.

Each test spends a part of `FALSE_ALERT_PROBABILITY`, and the parts of any number of tests sum to
less than it. Every test considers all earlier batches as the change point, so batches without an
alert enlarge the baseline, and a slow drift is still compared with the first batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from siteadapt.adaptation.monitoring.change_point import (
    FEATURE_VECTOR,
    ChangePointTest,
    Observation,
)
from siteadapt.adaptation.monitoring.measurement import GROUPS, INPUT_GROUPS

FALSE_ALERT_PROBABILITY = 0.05
MIN_NEW_SCAN_COUNT = 5  # a test of fewer would spend its level with almost no power

_SPENDING_SCALE = 40  # scans
_MIN_LEVEL = 2e-5  # bounds the number of permutations
_REPORTED_Z_SCORE = 2.6


@dataclass(frozen=True)
class Change:
    """A signal with its medians before and since the change. The feature vector has none."""

    group: str
    signal: str
    before: float | None
    after: float | None


@dataclass(frozen=True)
class Alert:
    """A drift that began at about `since_batch`. The strongest of `changes` is first."""

    since_batch: int
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class DriftTest:
    """The test after `batch`, with `scan_count` scans since the baseline's first batch."""

    batch: int
    scan_count: int
    p_value: float
    level: float
    alert: Alert | None = None


def run_due_test(
    observations: Sequence[Observation], previous: DriftTest | None
) -> DriftTest | None:
    """Test `observations`, in the order of their batches, or return None if no test is due.

    Whether a test is due, and its level, depend only on the numbers of scans.
    """
    scan_count = sum(item.batch != observations[0].batch for item in observations)
    previous_count = previous.scan_count if previous else 0
    level = compute_spent_level(scan_count) - compute_spent_level(previous_count)
    if scan_count - previous_count < MIN_NEW_SCAN_COUNT or level < _MIN_LEVEL:
        return None
    unseen = [item for item in observations if item.measurement.is_unseen]
    tests = [ChangePointTest(unseen, GROUPS)]
    if len(unseen) < len(observations):
        tests.append(ChangePointTest(observations, INPUT_GROUPS))
    tests = [test for test in tests if test.is_possible]
    if not tests:
        return None
    p_values = [test.compute_p_value(level / len(tests)) for test in tests]
    p_value = min(len(tests) * min(p_values), 1.0)
    alert = None
    if p_value <= level:
        alert = _describe_change(tests[p_values.index(min(p_values))], observations)
    return DriftTest(observations[-1].batch, scan_count, p_value, level, alert)


def compute_spent_level(scan_count: int) -> float:
    """Return the false-alert probability that the tests of `scan_count` scans may spend.

    It approaches its limit slowly, so that a test after many batches still has power.
    """
    return float(FALSE_ALERT_PROBABILITY * (1 - (1 + scan_count / _SPENDING_SCALE) ** -0.5))


def select_comparable(observations: Sequence[Observation], group: str) -> list[Observation]:
    """Return the observations whose signals of `group` are tested."""
    return [item for item in observations if group in INPUT_GROUPS or item.measurement.is_unseen]


def _describe_change(test: ChangePointTest, observations: Sequence[Observation]) -> Alert:
    since_batch, z_scores = test.locate_change()
    threshold = min(_REPORTED_Z_SCORE, max(z_scores.values()))
    changes = []
    for group, signal in sorted(z_scores, key=lambda key: -z_scores[key]):
        if z_scores[group, signal] < threshold:
            break
        if (group, signal) == FEATURE_VECTOR:
            changes.append(Change(group, signal, None, None))
            continue
        segments: tuple[list[float], list[float]] = [], []
        for item in select_comparable(observations, group):
            segments[item.batch >= since_batch].append(item.measurement.signals[group][signal])
        changes.append(Change(group, signal, *map(median, segments)))
    return Alert(since_batch, tuple(changes))
