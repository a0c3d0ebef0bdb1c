"""Single training steps and single scans, once everything is loaded."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import write_manifest
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import siteadapt
from benchmark.generated_steps import make_step_function
from benchmark.prepare import prepare
from benchmark.versus import Benchmark, Measurements
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.runtime.device import Device, find_device
from siteadapt.planner.training.sampler import Sampler

SIDE = 2048


def measure_training_step(benchmark: Benchmark) -> Measurements:
    """Time nnU-Net's hippocampus step in both toolkits, and our default one."""
    theirs = benchmark.train_peer(
        "hippocampus", "planned", 0.6, benchmark.make_scratch_path("step") / "results"
    )
    device = find_device(benchmark.device)
    precisions = dict.fromkeys([device.precision, torch.float32])
    results: Measurements = {"nnunet_seconds": theirs["step_seconds"]}
    for name, like_nnunet in (("like_nnunet", True), ("default", False)):
        source, plan, volumes = prepare(benchmark.prepare_raw_dataset("hippocampus"), like_nnunet)
        if like_nnunet:
            assert (list(plan.patch), plan.training.batch) == (theirs["patch"], theirs["batch"])
        for precision in precisions:
            precision_device = replace(device, precision=precision)
            step = make_step_function(
                Sampler(volumes, plan, source.contents.labels), precision_device
            )
            with FlopCounterMode(display=False) as counter:
                step()
            seconds = _measure_seconds_per_call(step, 8, precision_device)
            peak = _measure_peak_flops(precision_device)
            results[f"{name}_{str(precision).removeprefix('torch.')}"] = {
                "seconds": round(seconds, 4),
                "peak_gflops": round(peak / 1e9),
                "share_of_peak": round(counter.get_total_flops() / seconds / peak, 2),
            }
    return results


def measure_single_scan(benchmark: Benchmark) -> Measurements:
    """Read and segment each held-out prostate scan."""
    predictor = Predictor([load_model(benchmark.train_model("prostate", 3))], benchmark.device)
    seconds = []
    for case in find_cases(benchmark.prepare_raw_dataset("prostate") / "imagesTs").cases:
        start_time = time.monotonic()
        predictor.predict_mask(load_case(case, with_label=False).image, case.name)
        seconds.append(time.monotonic() - start_time)
    return {"mean_seconds": round(np.mean(seconds), 2), "most_seconds": round(max(seconds), 2)}


def measure_adaptation_step(benchmark: Benchmark) -> Measurements:
    """The method ema-only is supervised, on as many patches. Pseudo-labelling is included."""
    model, raw = benchmark.train_model("prostate", 3), benchmark.prepare_raw_dataset("prostate")
    target = write_manifest(
        benchmark.make_scratch_path("target") / "t.csv", find_cases(raw / "imagesTs").cases
    )
    seconds = {}
    for method in ("ema-only", "mean-teacher"):
        options: dict[str, Any] = {
            "source": raw,
            "steps": 200,
            "method": method,
            "device": benchmark.device,
        }
        details = load_model(
            siteadapt.adapt(model, target, benchmark.make_scratch_path(method), **options)
        ).history
        seconds[method] = round(details[-1].details["training_seconds"] / 200, 4)
    return seconds | {"ratio": round(seconds["mean-teacher"] / seconds["ema-only"], 2)}


def _measure_seconds_per_call(work: Callable[[], object], seconds: float, device: Device) -> float:
    work()
    torch.get_device_module(device.torch_device).synchronize()
    start_time, calls = time.monotonic(), 0
    while time.monotonic() - start_time < seconds:
        work()
        calls += 1
    torch.get_device_module(device.torch_device).synchronize()
    return (time.monotonic() - start_time) / calls


def _measure_peak_flops(device: Device) -> float:
    """Take the best of BLAS and of a pointwise convolution, which goes through another library."""
    side = SIDE * (4 if device.memory_gb else 1)
    square = torch.randn(side, side, dtype=device.precision, device=device.torch_device)
    pixels = square.view(1, side // 64, 64, side).movedim(-1, 1)
    products = (
        partial(torch.mm, square, square),
        partial(functional.conv2d, pixels, square.view(side, side, 1, 1)),
    )
    return 2 * side**3 / min(_measure_seconds_per_call(work, 0.1, device) for work in products * 6)
