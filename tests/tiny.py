"""Scans and plans small enough to train in a second."""

import nibabel
import numpy as np
import torch
from scipy.spatial import KDTree

from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.planning.plan import (
    Architecture,
    InferenceConfig,
    Normalisation,
    Plan,
    PreprocessingConfig,
    TrainingConfig,
)
from siteadapt.planner.preprocessing.cache import Cache
from siteadapt.planner.preprocessing.volumes import CachedTensors, Volume, make_label_tensors

UNGUARDED = {"guard": False}  # settings for a test of weights that a few steps cannot improve


def make_plain_labels(classes=1, **options):
    return Labels(tuple(Structure(str(v), (v,), v) for v in range(1, classes + 1)), **options)


def make_tiny_plan(
    patch=(8, 16, 16), spacing=None, augmentation="scanner", mirror_axes=None, **training
):
    ndim = len(patch)
    return Plan(
        configuration="2d" if ndim == 2 else "3d_fullres",
        preprocessing=PreprocessingConfig(
            "SAR", (0, 1, 2), spacing or (1.0,) * ndim, (Normalisation("zscore"),), "linear"
        ),
        patch=patch,
        network=Architecture((4, 8), ((3,) * ndim,) * 2, ((1,) * ndim, (2,) * ndim), (1, 1), (1,)),
        training=TrainingConfig(
            **{"batch": 2, "steps": 10, "optimiser": "adamw", "learning_rate": 0.02} | training,
            batch_dice=True,
            augmentation=augmentation,
            mirror_axes=tuple(range(ndim)) if mirror_axes is None else mirror_axes,
        ),
        inference=InferenceConfig(),
    )


def make_cached_volume(image, classes=None, labels=None):
    """Cache a (channel, slice, row, column) image and its class indices."""
    tensors = {"image": torch.tensor(image, dtype=torch.float32), "spacing": torch.ones(3)}
    if classes is not None:
        tensors |= make_label_tensors(
            torch.tensor(classes, dtype=torch.uint8), labels or make_plain_labels()
        )
    key = [tensor.numpy().tobytes() for tensor in tensors.values()]
    return Volume(CachedTensors(Cache(), key, lambda: tensors))


def make_ball_mask(shape, centre, radius):
    offsets = np.indices(shape).T - np.asarray(centre)
    return radius >= np.linalg.norm(offsets, axis=-1).T


def write_case(site, name, image, label=None, spacing=(1, 1, 1)):
    for subdirectory, array in (("images", image), ("labels", label)):
        if array is not None:
            (site / subdirectory).mkdir(parents=True, exist_ok=True)
            scan = nibabel.Nifti1Image(array, np.diag([*spacing, 1.0]))
            nibabel.save(scan, site / subdirectory / f"{name}.nii.gz")


def write_site(site, case_count=4, seed=0, shape=(16, 16, 12), noise_std=0.1, make_label=np.uint8):
    """Write bright balls on a noisy background; `make_label` maps a ball's mask to its label."""
    rng = np.random.default_rng(seed)
    for index in range(case_count):
        mask = make_ball_mask(shape, np.array(shape) / 2 + rng.uniform(-3, 3, 3), min(shape) / 3.5)
        image = (1 + mask + rng.normal(0, noise_std, shape)).astype(np.float32)
        write_case(site, f"patient{seed}{index}", image, make_label(mask))
    return site


def read_array(path):
    return np.asarray(nibabel.load(path).dataobj)


def compute_foreground_dice(first, second):
    return 2 * np.sum((first > 0) & (second > 0)) / (np.sum(first > 0) + np.sum(second > 0))


def read_weight_files(model):
    return {path.name: path.read_bytes() for path in model.glob("weights-*.safetensors")}


def make_sphere_instances(shape, seed, count, spacing=(1, 1, 1)):
    """Return the ids of spheres that often touch. Each voxel has the nearest centre's id."""
    rng, centres = np.random.default_rng(seed), []
    for _ in range(20 * count):
        centre = rng.uniform(0, np.subtract(shape, 1)) * spacing
        if len(centres) < count and all(np.linalg.norm(centre - other) > 8 for other in centres):
            centres.append(centre)
    distance, nearest = KDTree(centres).query(np.moveaxis(np.indices(shape), 0, -1) * spacing)
    return np.where(distance < 5.5, nearest + 1, 0).astype(np.int32)
