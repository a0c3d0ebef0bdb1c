"""Small models with random weights, and scans to run them on."""

import json
from contextlib import contextmanager

import nibabel
import numpy as np
import torch

from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.interop.nnunet.exporting import prepare_export, write_export
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.model.history import HistoryEvent
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.networks.build import build_network, copy_weights
from siteadapt.planner.planning.plan import (
    Architecture,
    InferenceConfig,
    Normalisation,
    Plan,
    PreprocessingConfig,
    TrainingConfig,
)

ZSCORE = Normalisation("zscore")
REGIONS = Labels((Structure("whole", (1, 2), 1), Structure("core", (2,), 2)), True, ignore=3)


def make_class_labels(*values):
    return Labels(tuple(Structure(f"class {value}", (value,), value) for value in values))


def make_plan(
    configuration="3d_fullres", *, residual=False, orientation=None, normalisation=ZSCORE
):
    axes = slice(1, None) if configuration == "2d" else slice(None)
    network = Architecture(
        features=(4, 6, 6),
        kernels=tuple(kernel[axes] for kernel in [(1, 3, 3), (3, 3, 3), (3, 3, 3)]),
        strides=tuple(stride[axes] for stride in [(1, 1, 1), (1, 2, 2), (2, 2, 2)]),
        encoder_depths=(1, 2, 2),
        decoder_depths=(1, 2),
        residual=residual,
    )
    return Plan(
        configuration,
        PreprocessingConfig(
            orientation, (1, 2, 0), (2.0, 1.0, 1.25)[axes], (normalisation,), "cubic"
        ),
        (8, 12, 16)[axes],
        network,
        TrainingConfig(2, 250_000, "sgd", 0.01, False, "nnunet", (1,)),
        InferenceConfig(0.5, mirror=True),
    )


def make_member(plan, labels, fold_count=1, previous=None):
    weights = tuple(copy_weights(build_network(plan, labels, seed)) for seed in range(fold_count))
    return EnsembleMember(plan, weights, previous)


def make_model(plan=None, labels=None, *, fold_count=1, **details):
    plan, labels = plan or make_plan(), labels or make_class_labels(1, 2)
    is_cascade = plan.configuration == "3d_cascade_fullres"
    previous = make_member(make_plan("3d_lowres"), labels) if is_cascade else None
    history = (HistoryEvent("train-source", {"file_ending": ".nii.gz", **details}),)
    return Model(("MRI",), labels, (make_member(plan, labels, fold_count, previous),), history)


def write_results(model, directory):
    write_export(prepare_export(model), directory)
    return directory


def segment_random_scan(model, orientation="SAR"):
    array = np.random.default_rng(0).normal(size=(1, 13, 11, 14)).astype(np.float32)
    scan = Scan(array, np.eye(4)[[2, 1, 0, 3]] * [1.1, 1.2, 1.0, 1]).to_orientation(orientation)
    return Predictor([model], "cpu").predict_mask(scan, "scan").array


def write_site(directory, affine, values=(1, 2)):
    rng = np.random.default_rng(0)
    label = np.zeros((12, 12, 12), np.uint8)
    for index, value in enumerate(values):
        label[3:9, 3:9, 2 + 3 * index : 5 + 3 * index] = value
    for name in ("smith", "jones"):
        image = (rng.random(label.shape) + label).astype(np.float32)
        for subdirectory, array in (("images", image), ("labels", label)):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(array, affine).to_filename(
                directory / subdirectory / f"{name}.nii.gz"
            )
    return directory


@contextmanager
def edit_file(path):
    """Yield the content of a JSON file or a checkpoint, and save it afterwards."""
    is_json = path.suffix == ".json"
    content = json.loads(path.read_text()) if is_json else torch.load(path)
    yield content
    if is_json:
        path.write_text(json.dumps(content))
    else:
        torch.save(content, path)
