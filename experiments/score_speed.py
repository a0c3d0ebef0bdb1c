"""Compare the CPU time of `score` with MONAI's metrics, on volumes of 256³ with 20 classes.

python -m experiments.score_speed DIRECTORY [VOLUME_COUNT]

The time of `score` is that of the whole command. MONAI's excludes its import, and it computes no
lesion metrics, statistics or report.
"""

import json
import resource
import subprocess
import sys
import time
import warnings
from collections import Counter
from functools import partial
from itertools import islice, product
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

SIDE, CLASS_COUNT, SPACING = 256, 20, (0.8, 0.8, 1.5)


def write_volumes(directory: Path, index: int) -> None:
    """Write ellipsoids, and a prediction with other centres and radii and a few false islands."""
    rng = np.random.default_rng(index)
    reference, prediction = np.zeros((2, SIDE, SIDE, SIDE), np.uint8)
    centres = islice(product((48, 128, 208), repeat=3), CLASS_COUNT)
    for value, centre in enumerate(centres, 1):
        radii = rng.uniform(10, 36, 3)
        paint_ellipsoid(reference, value, np.array(centre), radii)
        paint_ellipsoid(prediction, value, rng.normal(centre, 2), radii * rng.uniform(0.9, 1.1, 3))
    for value in rng.choice(CLASS_COUNT, 3) + 1:
        paint_ellipsoid(prediction, value, rng.uniform(8, SIDE - 8, 3), np.full(3, 3))
    for name, mask in (("labels", reference), ("masks", prediction)):
        (directory / name).mkdir(parents=True, exist_ok=True)
        image = nibabel.Nifti1Image(mask, np.diag([*SPACING, 1]))
        nibabel.save(image, directory / name / f"case{index:03}.nii.gz")


def paint_ellipsoid(mask: np.ndarray, value: int, centre: np.ndarray, radii: np.ndarray) -> None:
    low, high = np.clip([centre - radii, centre + radii + 1], 0, SIDE).astype(int)
    box = tuple(map(slice, low, high))
    terms = zip(np.ogrid[box], centre, radii, strict=True)
    mask[box][sum(((x - middle) / radius) ** 2 for x, middle, radius in terms) <= 1] = value


def measure_score(directory: Path) -> dict[str, float]:
    paths = [directory / "masks", directory / "labels", "--out", directory / "out"]
    command = [sys.executable, "-m", "siteadapt", "score", *paths, "--task", "semantic", "--quiet"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"seconds": usage.ru_utime + usage.ru_stime, "peak_gb": usage.ru_maxrss / 2**20}


def measure_monai(directory: Path) -> dict[str, object]:
    """Return the seconds by metric, and the largest difference from the values of `score`."""
    import torch

    from siteadapt.planner.networks.monai_networks import import_monai

    metrics = import_monai().metrics
    surface_dice = partial(metrics.compute_surface_dice, class_thresholds=[2], spacing=SPACING)
    functions = {
        "dice": metrics.compute_dice,
        "hd95": partial(metrics.compute_hausdorff_distance, percentile=95, spacing=SPACING),
        "assd": partial(metrics.compute_average_surface_distance, symmetric=True, spacing=SPACING),
        "nsd": partial(surface_dice, use_subvoxels=True),
    }
    seconds, difference = Counter(), 0.0
    for case, rows in pd.read_csv(directory / "out" / "cases.csv").groupby("case"):
        start = time.process_time()
        images = [nibabel.load(directory / name / f"{case}.nii.gz") for name in ("masks", "labels")]
        volumes = [torch.tensor(np.ascontiguousarray(image.dataobj)) for image in images]
        seconds["reading"] += time.process_time() - start
        for row in rows.itertuples():
            masks = [(volume == row.label)[None, None] for volume in volumes]
            for name, function in functions.items():
                start = time.process_time()
                value = function(*masks, include_background=True).item()
                seconds[name] += time.process_time() - start
                difference = max(difference, abs(value - getattr(row, name)))
    return {"seconds": seconds.total(), "by_step": seconds, "largest_difference": difference}


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    root, volume_count = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100
    root.mkdir(parents=True)  # `score` would resume from an earlier run
    for volume_index in range(volume_count):
        write_volumes(root, volume_index)
    results = {"volumes": volume_count, "score": measure_score(root), "monai": measure_monai(root)}
    print(json.dumps(results, indent=2))
