from itertools import batched

import numpy as np
import pytest

from siteadapt.adaptation.monitoring.change_point import ChangePointTest, Observation
from siteadapt.adaptation.monitoring.history import Batch, CountedScan, SiteHistory
from siteadapt.adaptation.monitoring.measurement import GROUPS, Measurement
from siteadapt.adaptation.monitoring.sequential import FALSE_ALERT_PROBABILITY


def make_measurement(rng, noise=0.0, spacing=1.0, dice=0.0, features=0.0, is_unseen=True):
    signals = {
        "geometry": {"spacing": spacing},
        "intensity": {"noise": noise + rng.normal()},
        "features": {},
        "volumes": {"size": float(rng.integers(3))},
        "estimated_dice": {"Dice": dice + rng.normal()},
    }
    return Measurement(signals, tuple(features + rng.normal(size=6)), is_unseen)


def make_measurements(count, seed=0, **shifts):
    rng = np.random.default_rng(seed)
    return [make_measurement(rng, **shifts) for _ in range(count)]


def monitor_scans(measurements, batch_size=10, baseline_size=10):
    site = SiteHistory()
    scans = [CountedScan("", None, "", str(i), item) for i, item in enumerate(measurements)]
    for batch in (scans[:baseline_size], *batched(scans[baseline_size:], batch_size)):
        site.add_batch(Batch("", tuple(batch)))
    return site


@pytest.mark.parametrize("layout", ["independent", "repeated subjects"])
def test_p_values_are_valid_without_a_change(layout):
    rng, p_values = np.random.default_rng(0), []
    # Each of four subjects is scanned in three consecutive batches, with almost the same result.
    subjects = range(12) if layout == "independent" else np.repeat(range(4), 3)
    for _ in range(300):
        offsets = 30 * rng.normal(size=12)
        observations = [
            Observation(batch, str(subject), make_measurement(rng, noise=offsets[subject]))
            for batch, subject in enumerate(subjects)
        ]
        p_values.append(ChangePointTest(observations, GROUPS).compute_p_value(0.1))
    assert 0.02 < np.mean(np.array(p_values) <= 0.1) < 0.145


@pytest.mark.parametrize("batch_size", [1, 7, 50])
def test_levels_sum_to_less_than_the_bound(batch_size):
    site = monitor_scans(make_measurements(260), batch_size)
    assert site.alert is None
    assert 0.5 < sum(test.level for test in site.tests) / FALSE_ALERT_PROBABILITY < 1


@pytest.mark.parametrize(
    ("shift", "expected"),
    [
        ({"spacing": 1.1}, "spacing"),
        ({"dice": -4}, "Dice"),
        ({"features": 2}, "encoder features"),
    ],
)
@pytest.mark.parametrize("quiet_batch_count", [0, 40])
def test_alert_names_the_signal_and_the_batch(shift, expected, quiet_batch_count):
    before = make_measurements(10 + 10 * quiet_batch_count)
    site = monitor_scans(before + make_measurements(20, seed=1, **shift))
    assert site.alert.since_batch == quiet_batch_count + 2
    assert site.alert.changes[0].signal == expected


def test_single_scans_raise_an_alert():
    site = monitor_scans(make_measurements(20) + make_measurements(10, 1, spacing=2), 1, 1)
    (change,) = site.alert.changes
    assert (site.alert.since_batch, change.before, change.after) == (21, 1, 2)


def test_slow_drift_is_not_absorbed():
    rng = np.random.default_rng(0)
    site = monitor_scans([make_measurement(rng, noise=index / 200) for index in range(400)])
    assert site.alert.changes[0].signal == "noise"


def test_training_scans_are_compared_only_in_their_input_signals():
    training = make_measurements(20, dice=5, features=2, is_unseen=False)
    assert monitor_scans(training + make_measurements(40, 1), baseline_size=20).alert is None
    assert monitor_scans(training + make_measurements(10, 1, noise=4), baseline_size=20).alert


def test_change_in_a_rescanned_cohort_is_detected():
    site = SiteHistory()
    for seed, spacing in enumerate([1, 2]):
        measurements = enumerate(make_measurements(14, seed, spacing=spacing))
        site.add_batch(Batch("", tuple(CountedScan("", None, "", i, m) for i, m in measurements)))
    assert site.alert.since_batch == 2


def test_identical_signals_raise_no_alert():
    assert [test.p_value for test in monitor_scans(make_measurements(1) * 30).tests] == [1, 1]
