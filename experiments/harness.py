"""Shared by the experiments: manifests of splits, timed commands and stored results."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import torch

from siteadapt.planner.data.case import Case

SITEADAPT = (sys.executable, "-m", "siteadapt")
REPOSITORY = Path(__file__).resolve().parents[1]
RESULTS = Path(__file__).parent / "results"


def write_manifest(path: Path, cases: Sequence[Case], labelled: bool = True) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["site", "case", "subject", "channel", "image", "label"])
        for case in cases:
            label = case.label.resolve() if labelled and case.label else ""
            for channel, image in enumerate(case.images):
                writer.writerow(
                    [case.site, case.name, case.subject, channel, image.resolve(), label]
                )
    return path


def measure_process(
    command: Sequence[object], cache: Path, log: TextIO | None = None
) -> dict[str, float]:
    """Return the wall time and the peak memory of a whole process, which starts with no cache."""
    shutil.rmtree(cache, ignore_errors=True)
    with TemporaryDirectory() as directory:
        peak = Path(directory) / "peak"
        launcher = (sys.executable, Path(__file__).with_name("peak_memory.py"), peak)
        start_time = time.monotonic()
        status = subprocess.call(
            list(map(str, [*launcher, *command])),
            env=os.environ | {"SITEADAPT_CACHE": str(cache)},
            stdout=log,
            stderr=log,
        )
        seconds = time.monotonic() - start_time
        shutil.rmtree(cache, ignore_errors=True)
        if status:
            sys.exit(f"{command} failed" + (f"; see {log.name}" if log else ""))
        return {"wall_seconds": round(seconds, 1), "peak_gb": round(float(peak.read_text()), 2)}


def measure_training(output_directory: Path, *arguments: object) -> dict[str, Any]:
    """Run a command that writes the model `out`, unless it has been timed."""
    record = output_directory.with_suffix(".json")
    if not record.exists():
        if output_directory.exists():
            sys.exit(f"{output_directory} was interrupted, so its time would be wrong. Delete it.")
        results = measure_process(
            [*SITEADAPT, *arguments, "--out", output_directory], output_directory.parent / "cache"
        )
        details = json.loads((output_directory / "model.json").read_bytes())["history"][-1][
            "details"
        ]
        record.write_text(json.dumps(results | details))
    return json.loads(record.read_bytes())


def run_stages(
    stages: Mapping[str, Callable[[], Any]], only: Sequence[str] | None, work: Path, name: str
) -> None:
    """Run the stages that are not finished in `work`, and store each result as soon as it ends."""
    if unknown := set(only or ()) - stages.keys():
        sys.exit(f"There is no stage {unknown.pop()}; there are {', '.join(stages)}.")
    (work / "figures").mkdir(parents=True, exist_ok=True)
    path = RESULTS / f"{name}.json"
    for stage in only or stages:
        record = work / "figures" / f"{stage}.json"
        if not record.exists():
            record.write_text(json.dumps(describe_environment() | stages[stage]()))
        results = json.loads(path.read_bytes()) if path.exists() else {}
        results[stage] = json.loads(record.read_bytes())
        print(stage, results[stage], flush=True)
        write_json(path, {each: results[each] for each in stages if each in results})


def save_results(name: str, results: dict[str, Any]) -> None:
    write_json(RESULTS / f"{name}.json", describe_environment() | results)


def describe_commit() -> dict[str, Any]:
    """Return the checked-out commit, and whether tracked files other than results differ."""

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=REPOSITORY, text=True).strip()

    changes = run_git("status", "--porcelain", "-uno", "--", ".", ":!experiments/results")
    return {
        "measured_at_commit": run_git("rev-parse", "--short", "HEAD"),
        "uncommitted_changes": bool(changes),
    }


def describe_environment() -> dict[str, Any]:
    features = torch.cpu.get_capabilities()
    return {
        **describe_commit(),
        "processor": features["cpu_name"],
        "cores": features["num_logical_cores"],
        "avx512_bf16": features.get("avx512_bf16", False),
    } | ({"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {})


def write_json(path: Path, results: dict[str, Any]) -> None:
    path.write_text(json.dumps(results, indent=2) + "\n")
