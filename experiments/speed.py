"""Time every command on a small and a ten times larger input, beside its peer.

    python experiments/speed.py DATA NNUNET_VENV WORK [--only ROW...] [--variants VARIANT...]

DATA holds the public collections. Run it on an idle machine. Each figure is of a whole process with
an empty cache, and is saved at once in results/speed_commands.json. Inputs, models and finished
figures are kept in WORK; a model that is missing from WORK/models is trained. Set
SITEADAPT_PRECISION=float32 for the figures without bfloat16.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from benchmark.commands import ROWS, VARIANTS, CommandBenchmark
from benchmark.inputs import Inputs
from harness import RESULTS, describe_environment, write_json
from peer.runner import Peer
from rich.console import Console
from rich.table import Table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "venv", "work"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--ct-model", type=Path, help="a model trained on abdomen/btcv_ct")
    parser.add_argument("--smoke", action="store_true", help="use tiny inputs and save nothing")
    options = parser.parse_args()
    inputs = Inputs(options.data, options.work, options.ct_model, options.smoke)
    precision = os.environ.get("SITEADAPT_PRECISION", "")
    name = "_".join(filter(None, ["speed_commands", precision, options.smoke and "smoke"]))
    benchmark = CommandBenchmark(inputs, Peer(options.venv, options.work), options.work / name)

    path = (options.work if options.smoke else RESULTS) / f"{name}.json"
    results = json.loads(path.read_bytes()) if path.exists() else {}
    environment = describe_environment()
    for row_name in options.only:
        for variant in options.variants:
            if figures := benchmark.measure_row(row_name, variant):
                results.setdefault(row_name, {}).update({variant: figures} | environment)
                write_json(path, results)
                print(row_name, variant, figures, flush=True)
    print_table(results)


def print_table(results: dict[str, Any]) -> None:
    """Print seconds and peak GB. The ratios are those of the command line, if it has the row."""
    table = Table("row", *VARIANTS, "large / small", "peer / large", "/ baseline", "Dice to peer")

    def get_seconds(name: str | None, size: str) -> float | None:
        row = results.get(name, {})
        figures = row.get(size) or row.get(f"cli-{size}") or row.get(f"api-{size}")
        return figures and figures["wall_seconds"]

    def format_ratio(numerator: float | None, denominator: float | None) -> str:
        return f"{numerator / denominator:.1f}" if numerator and denominator else ""

    for name in filter(results.__contains__, ROWS):
        row, large = results[name], get_seconds(name, "large")
        table.add_row(
            name,
            *(
                "{wall_seconds} s, {peak_gb} GB".format(**row[variant]) if variant in row else ""
                for variant in VARIANTS
            ),
            format_ratio(large, get_seconds(name, "small")),
            format_ratio(get_seconds(name, "peer"), large),
            format_ratio(large, get_seconds(ROWS[name].baseline, "large")),
            str(row.get("peer", {}).get("mean_dice", "")),
        )
    Console(width=190).print(table)


if __name__ == "__main__":
    main()
