"""Measure the audit's interval on the records of transfer.py.

python experiments/audit.py WORK/records [--size 5] [--draws 1000]

Each draw audits `size` random cases of a record. The baseline is Student's interval of those labels
alone, with the finite population correction. Records of fewer than twice `size` cases are skipped.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from harness import save_results
from scipy import stats

from siteadapt.adaptation.quality.audit import correct_estimate


def simulate_audits(dice: np.ndarray, estimates: np.ndarray, size: int, draws: int) -> dict:
    rng, truth, outcomes = np.random.default_rng(0), dice.mean(), []
    factor = stats.t.ppf(0.975, size - 1) * np.sqrt(1 / size - 1 / len(dice))
    for _ in range(draws):
        sample, others = np.split(rng.permutation(len(dice)), [size])
        audit = correct_estimate(dice[sample], estimates[sample], estimates[others])
        mean, margin = dice[sample].mean(), factor * dice[sample].std(ddof=1)
        low, high = np.clip([mean - margin, mean + margin], 0, 1)
        outcomes.append(
            {
                "coverage": audit.low <= truth <= audit.high,
                "width": audit.high - audit.low,
                "error": abs(audit.value - truth),
                "labels_coverage": low <= truth <= high,
                "labels_width": high - low,
                "labels_error": abs(mean - truth),
                "uncorrected_error": abs(estimates.mean() - truth),
            }
        )
    return average_rows(outcomes)


def average_rows(rows: list[dict]) -> dict:
    return {name: round(float(np.mean([row[name] for row in rows])), 3) for name in rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("--size", type=int, default=5)
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()
    runs = {}
    for path in sorted(options.records.glob("*.json")):
        cases = json.loads(path.read_text())["cases"]
        if len(cases) >= 2 * options.size:
            dice, estimates = np.array([(case["dice"], case["estimate"]) for case in cases]).T
            result = simulate_audits(dice, estimates, options.size, options.draws)
            runs[path.stem] = {"cases": len(cases)} | result
            print(path.stem, runs[path.stem])
    if not runs:
        parser.error(f"{options.records} has no record of {2 * options.size} cases or more")
    total = average_rows(list(runs.values()))
    print("all", total)
    save_results(
        "audit", {"size": options.size, "draws": options.draws, "all": total, "runs": runs}
    )


if __name__ == "__main__":
    main()
