"""Adapt one model to several sites without its source: in turn, in merged rounds, and at once.

python experiments/transfer_data.py DATA SITES
python experiments/multi_site.py SITES WORK MODEL ARM...

Every arm has `--steps` for each site in all. WORK/ARM.json has the held-out Dice of each model.
"""

import argparse
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transfer import measure_cases

import siteadapt

# A model, and the sites at which it is scored.
Stage = tuple[Path, list[str]]


def adapt_model(
    model: Path, data: Path, name: str, steps: int, options: argparse.Namespace
) -> Path:
    directory = options.work / name
    if not (directory / "model.json").exists():
        siteadapt.adapt(model, data, directory, source_free=True, steps=steps)
    return directory


def run_in_turn(options: argparse.Namespace) -> Iterator[Stage]:
    model = options.model
    for count, site in enumerate(options.targets, 1):
        data = options.sites / site / "unlabelled"
        model = adapt_model(model, data, f"in-turn-{site}", options.steps, options)
        yield model, options.targets[:count]


def run_merged(options: argparse.Namespace) -> Iterator[Stage]:
    model, steps = options.model, options.steps // options.rounds
    for index in range(options.rounds):
        children = [
            adapt_model(
                model, options.sites / site / "unlabelled", f"round{index}-{site}", steps, options
            )
            for site in options.targets
        ]
        model = options.work / f"round{index}"
        if not (model / "model.json").exists():
            siteadapt.merge_models(children, model)
        yield model, options.targets


def run_at_once(options: argparse.Namespace) -> Iterator[Stage]:
    data = options.work / "all-sites"
    data.mkdir(exist_ok=True)
    for site in options.targets:
        if not (data / site).exists():
            (data / site).symlink_to((options.sites / site / "unlabelled").resolve())
    steps = options.steps * len(options.targets)
    yield adapt_model(options.model, data, "at-once", steps, options), options.targets


ARMS = {"in-turn": run_in_turn, "merged": run_merged, "at-once": run_at_once}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sites", "work", "model"):
        parser.add_argument(name, type=Path)
    parser.add_argument("arms", nargs="+", choices=ARMS)
    parser.add_argument("--targets", nargs="+", default=["BIDMC", "HK", "UCL"])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    options.work.mkdir(parents=True, exist_ok=True)
    for arm in options.arms:
        record = {}
        for model, sites in ARMS[arm](options):
            cases = {
                site: measure_cases(model, options.sites / site / "held_out") for site in sites
            }
            record[model.name] = {s: np.mean([c["dice"] for c in cases[s]]) for s in sites}
            (options.work / f"{arm}.json").write_text(json.dumps(record, indent=1))
            logging.info("RESULT %s: %s", model.name, record[model.name])


if __name__ == "__main__":
    main()
