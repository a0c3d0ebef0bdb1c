"""The components that the MONAI bundle's configs/inference.json refers to."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.transforms import Transform
from torch import Tensor, nn

from . import image_files
from .geometry import Array, Image, Settings
from .pipeline import segment_image

BUNDLE_ROOT = str(Path(__file__).resolve().parents[1])
_REVERSED_AXES = [2, 1, 0, 3]


def read_settings(bundle_root: str) -> Settings:
    return json.loads(Path(bundle_root, "configs", "pipeline.json").read_bytes())


def load_weights(network: nn.Module, bundle_root: str) -> nn.Module:
    weights = torch.load(Path(bundle_root, "models", "model.pt"), "cpu", weights_only=True)
    network.load_state_dict(weights)
    return network.eval()


def list_cases(dataset_dir: str) -> list[dict[str, Any]]:
    """Return a case for each image, or for each group of channels named _0000, _0001 and so on."""
    paths_by_name: dict[str, list[Path]] = {}
    for path in sorted(Path(dataset_dir).glob("[!.]*")):
        if suffix := image_files.get_suffix(path):
            paths_by_name.setdefault(path.name[: -len(suffix)], []).append(path)
    if not paths_by_name:
        raise ValueError(f"dataset_dir {dataset_dir} has no {', '.join(image_files.SUFFIXES)} file")
    cases: dict[str, list[Path]] = {}
    for name, paths in paths_by_name.items():
        prefix = re.sub(r"_\d{4}$", "", name)
        cases.setdefault(prefix if f"{prefix}_0000" in paths_by_name else name, []).extend(paths)
    return [{"name": name, "paths": paths} for name, paths in cases.items()]


class ExportedNetwork(nn.Module):
    """A network that `torch.export` saved, which has no training mode."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.module = torch.export.load(path).module()

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x)


@dataclass
class LoadCased(Transform):
    """Adds "image", a (channel, x, y, z) MetaTensor, to a case of `list_cases`."""

    settings: Settings
    voxel_size: Sequence[float] | None = None

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        image = image_files.read_image(data["paths"], self.settings, self.voxel_size)
        affine = None if image.affine is None else torch.tensor(image.affine[:, _REVERSED_AXES])
        meta = {"has_position": affine is not None, "voxel_size": self.voxel_size}
        return data | {"image": MetaTensor(image.array.transpose(0, 3, 2, 1), affine, meta)}


@dataclass
class ScanInferer(Inferer):
    """Maps a whole scan to its mask: it reorients, normalises, resamples, tiles and decodes."""

    settings: Settings

    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the (1, x, y, z) mask of a (channel, x, y, z) MetaTensor with an RAS affine."""
        has_position = inputs.meta.get("has_position", True)
        image = Image(
            inputs.get_array().transpose(0, 3, 2, 1),
            inputs.affine.numpy()[:, _REVERSED_AXES] if has_position else None,
            inputs.meta.get("voxel_size"),
        )
        modules = network if isinstance(network, nn.ModuleList) else [network]
        mask = segment_image(image, self.settings, [partial(_run_module, m) for m in modules])
        return MetaTensor(mask.T[None], meta=inputs.meta)


@dataclass
class SaveMaskd(Transform):
    """Writes a case's "pred" to `output_dir`, in the format of its image."""

    output_dir: str

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        image_path = data["paths"][0]
        path = Path(self.output_dir, data["name"] + image_files.get_mask_suffix(image_path))
        image_files.write_mask(data["pred"].get_array()[0].T, image_path, path)
        return data


@dataclass
class Evaluator:
    """Predicts each case of `dataset`. Unlike MONAI's engines, it does not need Ignite."""

    dataset: Iterable[dict[str, Any]]
    network: nn.Module
    inferer: Inferer
    postprocessing: Transform

    def run(self) -> None:
        for case in self.dataset:
            self.postprocessing(case | {"pred": self.inferer(case["image"], self.network)})


@torch.no_grad()
def _run_module(module: nn.Module, patch: Array) -> Array:
    return module(torch.from_numpy(patch).to(next(module.parameters()).device)).cpu().numpy()
