"""Run site pairs of the transfer suite, and store a record of each finished run.

python experiments/transfer_data.py DATA SITES
python experiments/transfer.py SITES WORK RUN...

A RUN is SOURCE:TARGET:ARM, such as RUNMC:BIDMC:adapted. Finished runs are skipped. The records,
in WORK/records, hold each held-out case's Dice and its label-free estimate.
"""

import argparse
import json
import logging
import shutil
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock

import siteadapt
from siteadapt.adaptation.quality.assessor import Assessor
from siteadapt.adaptation.training.schedule import compute_blend_work_ratio
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.metrics.overlap import compute_structure_dice
from siteadapt.planner.model.matching import match_to_model
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.runtime.time_budget import BLEND_HEAD_WORK_RATIOS

_WORK_PER_TRAINING_WORK = 2.2  # of a whole adaptation
ADAPTED_ARMS = ("adapted", "source-free", "one-label")
ARMS = ("source", "control", "target-trained", *ADAPTED_ARMS)


def train_model(data: Path, directory: Path, steps: int, seed: int) -> Path:
    with FileLock(f"{directory}.lock"):  # another process may need the same source model
        if not (directory / "model.json").exists():
            siteadapt.train_source(data, directory, steps=steps, seed=seed)
    return directory


def add_first_label(site: Path, directory: Path) -> Path:
    """Return a copy of the site's unlabelled half in which only the first case has its label."""
    if not directory.exists():
        shutil.copytree(site / "labelled", directory, symlinks=True)
        for path in sorted((directory / "labels").iterdir())[1:]:
            path.unlink()
    return directory


def make_model(source: str, target: str, arm: str, options: argparse.Namespace) -> Path:
    sites, models, seed = options.sites, options.work / "models", options.seed
    source_data = sites / source / "all"
    if arm == "control":
        return train_model(source_data, models / f"{source}-control", 2 * options.steps, seed)
    if arm == "target-trained":
        return train_model(
            sites / target / "labelled", models / f"{target}-half", options.steps, seed
        )
    model = train_model(source_data, models / source, options.steps, seed)
    if arm == "source":
        return model
    target_data = sites / target / "unlabelled"
    if arm == "one-label":
        target_data = add_first_label(sites / target, options.work / f"{target}-one-label")
    # A better reference gets more of --minutes, but adds to --steps, so the steps are reduced.
    extra_work = compute_blend_work_ratio(load_model(model)) - BLEND_HEAD_WORK_RATIOS[0]
    steps = round(options.adaptation_steps / (1 + extra_work / _WORK_PER_TRAINING_WORK))
    is_source_free = arm == "source-free"
    return siteadapt.adapt(
        model,
        target_data,
        models / f"{source}-{target}-{arm}",
        source=None if is_source_free else source_data,
        source_free=is_source_free,
        use_labels=arm == "one-label",
        steps=steps,
        seed=seed,
    )


def measure_cases(directory: Path, data: Path) -> list[dict[str, object]]:
    model = load_model(directory)
    predictor, labels = Predictor([model]), model.labels
    assessor, rows = Assessor(model, predictor), []
    for case in match_to_model(find_cases(data), model, labels=labels).cases:
        loaded = load_case(case, with_label=True)
        mask = predictor.predict_mask(loaded.image, case.name)
        assessment = assessor.assess_mask(loaded.image, mask, case.name)
        prediction, expected = (labels.encode_mask(scan.array) for scan in (mask, loaded.label))
        scores = compute_structure_dice(prediction, expected, labels, score_false_positives=True)
        estimate = assessment.estimates["dice"]
        rows.append(
            {
                "dice": np.mean(list(scores.values()) or 1),
                "agreement": assessment.agreement,
                "reference_confidence": assessment.reference_confidence,
                "estimate": estimate.value,
                "low": estimate.low,
                "high": estimate.high,
                "flagged": assessment.is_flagged,
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--adaptation-steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    (options.work / "records").mkdir(parents=True, exist_ok=True)
    for run in options.runs:
        source, target, arm = run.split(":")
        if arm not in ARMS:
            parser.error(f"the arm of {run} must be one of {', '.join(ARMS)}")
        path = options.work / "records" / f"{source}-{target}-{arm}.json"
        if path.exists():
            continue
        start_time = time.process_time()
        directory = make_model(source, target, arm, options)
        record = {"source": source, "target": target, "arm": arm}
        record["cpu_seconds"] = round(time.process_time() - start_time)
        if arm in ADAPTED_ARMS:
            report = json.loads(Path(f"{directory}-report.json").read_text())
            (site,) = report["sites"].values()
            record |= {"delivered": report["delivered"], "verdict": site["verdict"]}
        record["holdout"] = asdict(load_model(directory).reference.holdout)
        record["cases"] = measure_cases(directory, options.sites / target / "held_out")
        path.write_text(json.dumps(record))
        dice, estimate = (np.mean([c[k] for c in record["cases"]]) for k in ("dice", "estimate"))
        logging.info(
            "RESULT %s: Dice %.3f, estimate %.3f, %s s", run, dice, estimate, record["cpu_seconds"]
        )


if __name__ == "__main__":
    main()
