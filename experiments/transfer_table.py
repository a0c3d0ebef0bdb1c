"""Print the figures of docs/results.md from the records of transfer.py.

python experiments/transfer_table.py RECORDS...
"""

import argparse
import json
from pathlib import Path

import pandas as pd

ADAPTED_ARMS = ("adapted", "source-free", "one-label")


def load_cases(directory: Path) -> pd.DataFrame:
    records = [json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))]
    keys = ("source", "target", "arm", "verdict")
    return pd.DataFrame(
        [case | {key: r.get(key, "") for key in keys} for r in records for case in r["cases"]]
    )


def summarise_estimates(cases: pd.DataFrame) -> pd.Series:
    poor = cases[cases.dice < 0.5]
    return pd.Series(
        {
            "masks": len(cases),
            "rank correlation": cases.dice.corr(cases.estimate, method="spearman"),
            "mean error": (cases.estimate - cases.dice).abs().mean(),
            "mean overestimate": (cases.estimate - cases.dice).mean(),
            "coverage": cases.dice.between(cases.low, cases.high).mean(),
            "masks under 0.5": len(poor),
            "of which flagged": poor.flagged.sum(),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    for directory in parser.parse_args().directories:
        cases = load_cases(directory)
        dice = cases.pivot_table("dice", ["source", "target"], "arm")
        verdicts = cases.groupby(["source", "target", "arm"]).verdict.first().unstack()
        print(directory, dice.round(3), dice.mean().round(3), verdicts, sep="\n\n")
        if {"control", "target-trained"} <= set(dice):
            for arm in sorted(set(ADAPTED_ARMS) & set(dice)):
                pairs = dice[[arm, "control", "target-trained"]].dropna()
                gap = (pairs["target-trained"] - pairs.control).clip(lower=0).sum()
                closed = (pairs[arm] - pairs.control).sum() / gap
                print(f"{arm}: {closed:.0%} of the gap closed on {len(pairs)} pairs")
        print(cases.groupby("arm").apply(summarise_estimates).round(3).T, end="\n\n")


if __name__ == "__main__":
    main()
