"""Measure the false alerts and the power of `monitor-drift`.

python experiments/drift.py measure DATA MODELS CACHE COLLECTION...
python experiments/drift.py simulate CACHE COLLECTION... [--runs 20]
python experiments/drift.py generate [--runs 60]

`measure` caches the signals of real scans. MODELS has a model for each collection, named after the
first of its sites in `COLLECTIONS`. `simulate` draws runs from the cache without replacement, and
`generate` draws signals from a distribution, for runs longer than any real site allows.
"""

import argparse
import json
import time
from collections.abc import Iterable, Sequence
from itertools import batched, permutations
from pathlib import Path

import numpy as np
from harness import save_results

from siteadapt.adaptation.monitoring.history import Batch, CountedScan, SiteHistory
from siteadapt.adaptation.monitoring.measurement import GROUPS, Measurement, ScanMeasurer
from siteadapt.planner.runtime.case_store import CaseResultStore

BASELINE_SIZES = (10, 30)
# The sites, and the maximum number of subjects of each.
COLLECTIONS = {
    "wbc": (("tecom", "cellavision"), 60),
    "glioma": (("DU", "HT"), 45),
    "nuclei": (("fluo_256", "histo_purple"), 40),
    "fundus": (("refuge_zeiss", "refuge_canon", "drishti"), 50),
    "breast": (("stu", "busbra"), 42),
}
# HT is slow to segment. It is paired only with training scans, which have only input signals.
UNSEGMENTED_SITES = ("HT",)


def measure_collection(data: Path, models: Path, cache: Path, collection: str) -> None:
    from siteadapt.planner.data.discovery import find_cases
    from siteadapt.planner.data.loading import load_case
    from siteadapt.planner.inference.predictor import Predictor
    from siteadapt.planner.model.matching import match_to_model
    from siteadapt.planner.model.storage import load_model

    sites, max_count = COLLECTIONS[collection]
    model = load_model(models / sites[0])
    measurer = ScanMeasurer(model, Predictor([model]))
    for site in sites:
        dataset = match_to_model(find_cases(data / collection / site, with_labels=False), model)
        cases = list({case.subject: case for case in dataset.cases}.values())
        store, start = CaseResultStore(cache / collection / site, Measurement), time.process_time()
        for index in np.random.default_rng(0).permutation(len(cases))[:max_count]:
            if store.load(index) is None:
                loaded = load_case(cases[index], with_label=False)
                is_unseen = model.get_scan_role(loaded.content_hash) == "unseen"
                is_segmented = is_unseen and site not in UNSEGMENTED_SITES
                scan = measurer.measure_scan(loaded.image, site, is_segmented)
                if is_unseen and not is_segmented:
                    scan = Measurement({group: {} for group in GROUPS} | scan.signals, (0.0,))
                store.save(index, scan)
        print(site, f"{time.process_time() - start:.0f} CPU seconds", flush=True)


def load_sites(cache: Path, collection: str) -> dict[str, list[Measurement]]:
    sites = {}
    for site in COLLECTIONS[collection][0]:
        directory = cache / collection / site
        store = CaseResultStore(directory, Measurement)
        sites[site] = [store.load(path.stem) for path in sorted(directory.glob("*.json"))]
    return sites


def find_alert_batch(
    scans: Sequence[Measurement], baseline_size: int, batch_size: int
) -> int | None:
    """Return the batch after the baseline, counted from 1, at which the product alerts."""
    site = SiteHistory()
    counted = [CountedScan("", None, "", str(index), scan) for index, scan in enumerate(scans)]
    for batch in (counted[:baseline_size], *batched(counted[baseline_size:], batch_size)):
        site.add_batch(Batch("", tuple(batch)))
        if site.alert:
            return len(site.batches) - 1
    return None


def draw_scans(scans: list[Measurement], rng: np.random.Generator) -> list[Measurement]:
    return [scans[index] for index in rng.permutation(len(scans))]


def simulate_collection(cache: Path, collection: str, run_count: int) -> dict:
    """Return the alert rates of each site alone, and of each ordered pair within two batches."""
    sites, rng = load_sites(cache, collection), np.random.default_rng(0)
    result: dict = {"scans": {site: len(scans) for site, scans in sites.items()}}
    result["false_alerts"] = {
        site: compute_rate(
            find_alert_batch(draw_scans(scans, rng), 10, 10) for _ in range(10 * run_count)
        )
        for site, scans in sites.items()
    }
    for baseline_size in BASELINE_SIZES:
        result[f"power_baseline_{baseline_size}"] = {
            f"{first} to {second}": compute_rate(
                find_alert_batch(
                    draw_scans(sites[first], rng)[:baseline_size]
                    + draw_scans(sites[second], rng)[:20],
                    baseline_size,
                    10,
                )
                for _ in range(run_count)
            )
            for first, second in permutations(sites, 2)
        }
    return result


def compute_rate(outcomes: Iterable[object]) -> float:
    return round(float(np.mean(list(map(bool, outcomes)))), 3)


def generate_scans(shifts: Sequence[float], rng: np.random.Generator) -> list[Measurement]:
    """Return correlated, skewed signals. The noise of each scan is moved by its shift, in SD."""
    scans = []
    for shift in shifts:
        values = 0.6 * rng.normal() + 0.8 * rng.normal(size=22)
        signals = {
            "geometry": {"spacing": 1.0, "field of view": float(rng.random() < 0.03)},
            "intensity": {"mean": values[0], "contrast": values[1], "noise": values[2] + shift},
            "features": {"novelty": np.exp(values[3])},
            "volumes": {"size": max(values[4], -1)},
            "estimated_dice": {"estimated Dice": -np.exp(values[5])},
        }
        scans.append(Measurement(signals, tuple(values[6:])))
    return scans


def simulate_generated_runs(run_count: int) -> dict:
    """Return false-alert rates for 500 scans, and the delays of a late and of a slow change."""
    rng, result = np.random.default_rng(0), {}
    for batch_size, count in ((10, run_count), (1, run_count // 10)):
        result[f"false_alerts_batch_size_{batch_size}"] = {
            "runs": count,
            "rate": compute_rate(
                find_alert_batch(generate_scans([0] * 510, rng), 10, batch_size)
                for _ in range(count)
            ),
        }
    print(result, flush=True)
    scenarios = {
        "step_of_2_sd_after_40_batches": [0] * 410 + [2] * 100,
        "ramp_of_0.05_sd_per_batch": 0.05 * (np.arange(510) // 10),
    }
    for name, shifts in scenarios.items():
        alerts = [find_alert_batch(generate_scans(shifts, rng), 10, 10) for _ in range(5)]
        result[name] = {"alert_batches": alerts}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    measure, simulate, generate = map(commands.add_parser, ("measure", "simulate", "generate"))
    measure.add_argument("data", type=Path)
    measure.add_argument("models", type=Path)
    for command in (measure, simulate):
        command.add_argument("cache", type=Path)
        command.add_argument("collections", nargs="+", choices=COLLECTIONS)
    simulate.add_argument("--runs", type=int, default=20)
    generate.add_argument("--runs", type=int, default=60)
    options = parser.parse_args()
    if options.command == "measure":
        for collection in options.collections:
            measure_collection(options.data, options.models, options.cache, collection)
        return
    if options.command == "generate":
        name, results = "drift_generated", simulate_generated_runs(options.runs)
    else:
        name, results = "drift", {"runs_per_pair": options.runs, "runs_per_site": 10 * options.runs}
        for collection in options.collections:
            results[collection] = simulate_collection(options.cache, collection, options.runs)
    print(json.dumps(results, indent=2))
    save_results(name, results)


if __name__ == "__main__":
    main()
