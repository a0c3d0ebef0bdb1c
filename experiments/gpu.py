"""A training step and a prediction on a GPU, beside nnU-Net's recipe on the same network.

    python experiments/gpu.py [--cases NAME...] [--programs NAME...] [--out FILE]

The scans are generated. siteadapt's step includes reading and augmenting the batch, whereas the
recipe's batch is ready. A prediction is mirrored along every axis, from a preprocessed image on
the CPU to its logits on the CPU. Warm-up is not timed; the recipe's compiles for minutes.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from benchmark.generated_steps import (
    LABELS,
    make_plan,
    make_step_function,
    make_volume,
    measure_gpu_seconds,
)
from peer import recipe

from siteadapt.planner.inference.sliding_window import SlidingWindowInferer
from siteadapt.planner.networks.build import build_network
from siteadapt.planner.runtime.device import find_device
from siteadapt.planner.training.sampler import Sampler

# nnU-Net's patch and batch size for such scans, and the shape of a scan.
CASES = {
    "large-3d": ((128, 128, 128), 2, (192, 256, 256)),
    "small-3d": ((40, 56, 40), 9, (40, 56, 40)),
    "2d": ((512, 512), 12, (48, 512, 512)),
}
PROGRAMS = ("siteadapt", "recipe")
_VOLUME_COUNT = 4
_STEP_COUNT = 20


def measure_case(name: str, program: str) -> dict[str, float]:
    patch, batch_size, shape = CASES[name]
    plan, device = make_plan(patch, batch_size), find_device("cuda")
    volumes = [make_volume(shape, seed) for seed in range(_VOLUME_COUNT)]
    image = volumes[0].read_image().clone()
    if program == "recipe":
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
        torch.compiler.reset()
        run_step = recipe.make_step_function(plan, LABELS.output_channel_count)
        predict_logits = recipe.make_prediction_function(plan, LABELS.output_channel_count)
        return _measure_functions(run_step, lambda: predict_logits(image))
    inferer = SlidingWindowInferer(
        [device.move_module(build_network(plan, LABELS))], plan, LABELS, device
    )
    run_step = make_step_function(Sampler(volumes, plan, LABELS), device)
    return _measure_functions(run_step, lambda: sum(1 for _ in inferer.predict_logits(image)))


def _measure_functions(
    run_step: Callable[[], object], predict: Callable[[], object]
) -> dict[str, float]:
    results = {}
    for name, function, call_count in (("prediction", predict, 1), ("step", run_step, _STEP_COUNT)):
        start_time = time.perf_counter()
        function()
        torch.cuda.synchronize()
        results[f"first_{name}_seconds"] = round(time.perf_counter() - start_time, 1)
        results[f"{name}_ms"] = round(1000 * measure_gpu_seconds(function, call_count), 1)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/gpu.json")
    options = parser.parse_args()
    results: dict[str, object] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    for program in options.programs:
        for name in options.cases:
            results[f"{name} {program}"] = measurements = measure_case(name, program)
            print(name, program, measurements, flush=True)
            options.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
