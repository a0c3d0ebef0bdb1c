"""Measure the CPU time and the peak memory of `pool-results` on generated files.

python -m experiments.pool_speed DIRECTORY [SITES] [CASES] [MODELS] [STRUCTURES]

The defaults are 50 sites of 2,000 cases, two models and one structure. A subject has one or two
cases. The figures are drawn, and the UMAP is not.
"""

import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

from siteadapt.adaptation.evaluation.rows import StructureOutcome
from siteadapt.adaptation.pooling.export_file import (
    ExportedModel,
    ExportedSite,
    ScoreRow,
    format_export_file,
)

DEFAULT_COUNTS = {"sites": 50, "cases": 2000, "models": 2, "structures": 1}
SCORES = ("dice", "iou", "precision", "recall", "surface_dice", "nsd")
LESION_CELLS = dict.fromkeys(("reference_lesions", "predicted_lesions", "detected_lesions"), 1)
LESION_CELLS |= dict.fromkeys(("lesion_recall", "lesion_precision", "lesion_f1"), 1.0)


def make_row(rng: np.random.Generator, mean: float, **names: str) -> ScoreRow:
    reference_voxels = int(rng.integers(10_000, 60_000))
    predicted_voxels = int(reference_voxels * rng.uniform(0.7, 1.2))
    error = (predicted_voxels - reference_voxels) * 0.00075
    return ScoreRow(
        **names,
        **LESION_CELLS,
        **dict(zip(SCORES, rng.beta(20 * mean, 20 * (1 - mean), 6).tolist(), strict=True)),
        role="unseen",
        outcome=StructureOutcome.COMPARED,
        hd95=rng.lognormal(1.5),
        assd=rng.lognormal(),
        unit="mm",
        reference_voxels=reference_voxels,
        predicted_voxels=predicted_voxels,
        reference_volume=reference_voxels * 0.00075,
        predicted_volume=predicted_voxels * 0.00075,
        volume_error=error,
        absolute_volume_error=abs(error),
        relative_volume_error=predicted_voxels / reference_voxels - 1,
        volume_unit="mL",
        objects=None,
    )


def write_site_file(path: Path, index: int, counts: dict[str, int]) -> None:
    rng = np.random.default_rng(index)
    models = [ExportedModel(f"model-{f'{i}' * 8}", f"{i}" * 32) for i in range(counts["models"])]
    means = np.sort(rng.uniform(0.6, 0.9, len(models))).tolist()
    structures = tuple(f"organ {number}" for number in range(counts["structures"]))
    rows = tuple(
        make_row(
            rng,
            mean,
            case=f"c-{index:08x}{case:08x}",
            subject=f"s-{index:08x}{case * 9 // 10:08x}",
            model=model.id,
            label=structure,
        )
        for case in range(counts["cases"])
        for model, mean in zip(models, means, strict=True)
        for structure in structures
    )
    site = ExportedSite(path.stem, tuple(models), structures, 2.0, case_scores=rows)
    path.write_text(format_export_file((site,), aggregate_only=False), encoding="utf-8")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    sizes = DEFAULT_COUNTS | dict(zip(DEFAULT_COUNTS, map(int, sys.argv[2:]), strict=False))
    root.mkdir(parents=True)
    paths = [root / f"hospital_{index:02}.json" for index in range(sizes["sites"])]
    for site_index, site_path in enumerate(paths):
        write_site_file(site_path, site_index, sizes)
    command = [sys.executable, "-m", "siteadapt", "pool-results", *paths, "--out", root / "pooled"]
    subprocess.run([*command, "--no-umap", "--quiet"], check=True, stdout=subprocess.DEVNULL)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    measurements = {
        "file_mb": paths[0].stat().st_size / 2**20,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_gb": usage.ru_maxrss / 2**20,
    }
    print(json.dumps(sizes | measurements, indent=2))
