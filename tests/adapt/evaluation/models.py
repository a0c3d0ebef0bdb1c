"""Untrained model directories with a given history."""

from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.data.loading import compute_content_hash
from siteadapt.planner.io.reading import read_image
from siteadapt.planner.model.history import HistoryEvent
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.model.storage import save_model
from siteadapt.planner.networks.build import build_network, copy_weights
from siteadapt.planner.planning.plan import (
    Architecture,
    InferenceConfig,
    Normalisation,
    Plan,
    PreprocessingConfig,
    TrainingConfig,
)


def save_model_with_history(
    directory, *, trained_paths=(), adapted_paths=(), values=(1,), channel_count=1
):
    """`trained_paths` and `adapted_paths` are the paths of images."""
    plan = Plan(
        configuration="3d_fullres",
        preprocessing=PreprocessingConfig(
            "SAR", (0, 1, 2), (3, 1, 1.5), (Normalisation("zscore"),) * channel_count, "linear"
        ),
        patch=(6, 10, 12),
        network=Architecture((4, 8), ((3, 3, 3),) * 2, ((1, 1, 1), (2, 2, 2)), (1, 1), (1,)),
        training=TrainingConfig(1, 1, "adamw", 0.01, False, "scanner", ()),
        inference=InferenceConfig(),
    )
    labels = Labels(tuple(Structure(str(value), (value,), value) for value in values))
    member = EnsembleMember(plan, (copy_weights(build_network(plan, labels)),))
    hashes = [
        tuple(compute_content_hash(read_image([path])) for path in paths)
        for paths in (trained_paths, adapted_paths)
    ]
    history = (HistoryEvent("train-source", {}, *hashes),)
    save_model(Model(("scan",) * channel_count, labels, (member,), history), directory)
    return directory
