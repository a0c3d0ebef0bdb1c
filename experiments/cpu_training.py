"""Training steps on two cores: idle, beside one busy process, and without oneDNN.

    python experiments/cpu_training.py [--seconds 4] [--spin-counts N...]

Each row runs in a new process with the command line's settings. Run it on an idle Linux machine.
The idle and busy rows are repeated with each of `--spin-counts` as GOMP_SPINCOUNT, by default with
OpenMP's own default.
"""

import argparse
import os
import subprocess
import sys
import time

from siteadapt.planner.runtime.process_settings import configure_allocator, configure_openmp

_BUSY_COMMAND = (sys.executable, "-c", "while True: pass")
_CONDITIONS = ("idle", "busy", "no-onednn")
_WARM_UP_STEP_COUNT = 3


def measure_step_seconds(seconds: float, use_onednn: bool) -> float:
    """Time a step of the size that a budget of a few minutes plans for small volumes."""
    configure_allocator()
    configure_openmp()
    import torch
    from benchmark.generated_steps import LABELS, make_plan, make_step_function, make_volume

    from siteadapt.planner.runtime.device import find_device
    from siteadapt.planner.training.sampler import Sampler

    torch.backends.mkldnn.enabled = use_onednn
    sampler = Sampler([make_volume((36, 50, 36), 0)], make_plan((32, 40, 32), 2, width=16), LABELS)
    run_step = make_step_function(sampler, find_device("cpu"))
    for _ in range(_WARM_UP_STEP_COUNT):
        run_step()
    start_time, step_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < seconds:
        run_step()
        step_count += 1
    return (time.perf_counter() - start_time) / step_count


def run_condition(condition: str, seconds: float, environment: dict[str, str]) -> float:
    command = [sys.executable, __file__, "--seconds", str(seconds), "--worker", condition]
    busy_process = subprocess.Popen(_BUSY_COMMAND) if condition == "busy" else None
    try:
        return float(subprocess.check_output(command, env=os.environ | environment))
    finally:
        if busy_process:
            busy_process.kill()
            busy_process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--spin-counts", nargs="*", default=["300000"])
    parser.add_argument("--worker", choices=_CONDITIONS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(measure_step_seconds(options.seconds, options.worker != "no-onednn"))
        return
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for spin_count in (None, *options.spin_counts):
        environment = {"OMP_NUM_THREADS": "2"}
        if spin_count:
            environment["GOMP_SPINCOUNT"] = spin_count
        print(environment)
        durations = []
        for condition in _CONDITIONS[: 2 if spin_count else None]:
            durations.append(seconds := run_condition(condition, options.seconds, environment))
            print(f"  {condition}: {1000 * seconds:.0f} ms, {seconds / durations[0]:.2f} × idle")


if __name__ == "__main__":
    main()
