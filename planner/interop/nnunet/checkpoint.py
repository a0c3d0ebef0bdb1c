"""Reading and writing nnU-Net's checkpoints. Reading executes no pickled code."""

import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from siteadapt.planner.interop.nnunet.documents import explain_parse_errors
from siteadapt.planner.networks.build import Weights
from siteadapt.planner.runtime.atomic import stage_atomic_write
from siteadapt.planner.runtime.errors import InputError

DEFAULT_TRAINER = "nnUNetTrainer"
FINAL_CHECKPOINT_FILE, BEST_CHECKPOINT_FILE = "checkpoint_final.pth", "checkpoint_best.pth"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    weights: Mapping[str, object]
    trainer: str
    configuration: str
    mirror_axes: tuple[int, ...]


def read_checkpoint(path: Path) -> Checkpoint:
    content = _load_weights_only(path)
    with explain_parse_errors(path):
        return Checkpoint(
            weights=dict(content["network_weights"]),
            trainer=str(content["trainer_name"]),
            configuration=str(content["init_args"]["configuration"]),
            mirror_axes=tuple(map(int, content.get("inference_allowed_mirroring_axes") or ())),
        )


def write_checkpoint(
    path: Path, weights: Weights, configuration: str, fold: int, mirror_axes: tuple[int, ...]
) -> None:
    content = {
        "network_weights": weights,
        "trainer_name": DEFAULT_TRAINER,
        "init_args": {"configuration": configuration, "fold": fold},
        "inference_allowed_mirroring_axes": mirror_axes or None,
    }
    with stage_atomic_write(path) as partial_path, partial_path.open("wb") as file:
        torch.save(content, file)


def _load_weights_only(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_list_numpy_safe_globals()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a corrupt file can raise any exception
        global_match = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and global_match:
            raise InputError(
                path,
                f"holds the Python object {global_match[1]}, and loading that could run code",
                "Give a checkpoint of an unchanged nnU-Net, which holds only tensors and numbers",
            ) from error
        raise InputError(
            path,
            "is damaged, unreadable or no checkpoint",
            "Copy it again from where it was trained",
        ) from error


def _list_numpy_safe_globals() -> list[Any]:
    """Return the globals for the NumPy 1 and NumPy 2 values in a checkpoint's training log."""
    constructors: dict[str, Any] = {
        "scalar": np.float32(0).__reduce__()[0],
        "_reconstruct": np.zeros(0).__reduce__()[0],
    }
    return [
        *(
            (constructor, f"numpy.{core}.multiarray.{name}")
            for name, constructor in constructors.items()
            for core in ("core", "_core")
        ),
        np.ndarray,
        np.dtype,
        *(
            type(np.dtype(dtype_name))
            for dtype_name in ("float16", "float32", "float64", "int32", "int64")
        ),
    ]
