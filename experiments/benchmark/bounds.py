"""An untrained model whose predictions need the most memory."""

from pathlib import Path

from siteadapt.planner.data.labels import Labels, Structure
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

WIDE = Architecture(
    features=(32, 64, 128, 256, 320, 320),
    kernels=((1, 1, 3),) * 3 + ((3, 3, 3),) * 3,
    strides=((1, 1, 1),) + ((2, 2, 2),) * 5,
    encoder_depths=(2,) * 6,
    decoder_depths=(2,) * 5,
)


def save_many_class_model(work: Path) -> Path:
    """Return a model of 20 classes, with patches of 128³ at the whole CT's own spacing.

    The network is as wide and deep as nnU-Net's. So that a CPU ends in minutes, the finest stages
    have small kernels and the tiles hardly overlap; neither changes the size of a large array.
    """
    directory = work / "models" / "many-classes"
    if directory.exists():
        return directory
    plan = Plan(
        "3d_fullres",
        PreprocessingConfig(
            "SAR", (0, 1, 2), (2.5, 0.8, 0.8), (Normalisation("zscore"),), "linear"
        ),
        (128,) * 3,
        WIDE,
        TrainingConfig(2, 1, "adamw", 0.01, True, "scanner", ()),
        InferenceConfig(overlap=0),
    )
    labels = Labels(tuple(Structure(str(value), (value,), value) for value in range(1, 21)))
    member = EnsembleMember(plan, (copy_weights(build_network(plan, labels)),))
    save_model(Model(("image",), labels, (member,), (HistoryEvent("generated"),)), directory)
    return directory
