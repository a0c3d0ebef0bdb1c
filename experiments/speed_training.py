"""Training speed and accuracy beside a real nnU-Net, on the same cores.

    python experiments/speed_training.py DATA NNUNET_VENV WORK [--only STAGE...] [--device cuda]

DATA holds `hippocampus` and `prostate`. Run it on an idle machine; all of it takes about three
hours. Finished stages are kept in WORK, and their results go to results/speed.json at once.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmark import shifted, steps, versus
from harness import run_stages
from peer.runner import Peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "venv", "work"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peer-minutes", type=float, default=30)
    options = parser.parse_args()
    benchmark = versus.Benchmark(Peer(options.venv, options.work), options.data, options.device)

    stages = {}
    for collection, budgets in {"hippocampus": (1, 3, 10, 30), "prostate": (3,)}.items():
        for recipe in versus.RECIPES:
            stages[f"{collection}-{recipe}"] = partial(
                benchmark.score_peer, collection, recipe, options.peer_minutes
            )
        stages |= {
            f"{collection}-{m}": partial(benchmark.score_siteadapt, collection, m) for m in budgets
        }
    stages |= {
        "step": partial(steps.measure_training_step, benchmark),
        "one-scan": partial(steps.measure_single_scan, benchmark),
        "adaptation-step": partial(steps.measure_adaptation_step, benchmark),
        "shifted-sites": partial(shifted.score_shifted_sites, benchmark),
        "rounding": partial(shifted.compare_precisions, benchmark),
    }
    name = "speed" if options.device == "cpu" else "speed_gpu"
    run_stages(stages, options.only, options.work, name)


if __name__ == "__main__":
    main()
