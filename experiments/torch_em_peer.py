"""Run torch-em's mean teacher on 2D site pairs, and store records like those of transfer.py.

python experiments/transfer_data.py DATA SITES
TORCH_EM_VENV/bin/python experiments/torch_em_peer.py SITES WORK SOURCE:TARGET...

Each stage gets `--seconds` of CPU time. The U-Net is narrower than torch-em's default, and the
teacher's momentum is lower, so that both converge further within minutes.
"""

import argparse
import contextlib
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch_em
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch_em import self_training
from torch_em.model import UNet2d
from torch_em.transform.raw import get_default_mean_teacher_augmentations, normalize

_PATCH_SIDE = 96
_BATCH_SIZE = 4
_SIDE_MULTIPLE = 16
_MAX_ITERATIONS = 10**6  # the deadline ends each stage


def read_images(directory: Path) -> list[Tensor]:
    images = (Image.open(path).convert("RGB") for path in sorted(directory.glob("images/*")))
    return [torch.from_numpy(normalize(np.asarray(image))).permute(2, 0, 1) for image in images]


def read_masks(directory: Path) -> list[Tensor]:
    """Return one binary channel for each label value other than 0."""
    masks = [np.asarray(Image.open(path)) for path in sorted(directory.glob("labels/*"))]
    values = np.unique(np.concatenate([np.unique(mask) for mask in masks]))[1:]
    return [torch.from_numpy(mask == values[:, None, None]).float() for mask in masks]


class PatchDataset(torch.utils.data.Dataset):
    """Random flipped patches of `arrays`, which `split_patch` turns into a pair of tensors."""

    def __init__(
        self,
        arrays: list[Tensor],
        split_patch: Callable[[Tensor], tuple[Tensor, Tensor]],
        deadline: float,
    ) -> None:
        self.arrays, self.split_patch, self.deadline = arrays, split_patch, deadline

    def __len__(self) -> int:
        return _MAX_ITERATIONS

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if time.process_time() > self.deadline:
            raise TimeoutError
        array = self.arrays[np.random.randint(len(self.arrays))]
        top, left = (np.random.randint(side - _PATCH_SIDE + 1) for side in array.shape[1:])
        patch = array[:, top : top + _PATCH_SIDE, left : left + _PATCH_SIDE]
        return self.split_patch(patch.flip([axis for axis in (1, 2) if np.random.rand() < 0.5]))


def make_loaders(source: Path, target: Path, seconds: float) -> list[torch.utils.data.DataLoader]:
    """Return the labelled and the unlabelled loader."""
    # Whole images are already normalised, as they are in prediction.
    augment = get_default_mean_teacher_augmentations(norm=lambda patch: patch)
    deadline = time.process_time() + seconds

    def augment_image(image: Tensor) -> Tensor:
        return torch.as_tensor(augment(image.numpy().copy())).float()

    labelled = [torch.cat(p) for p in zip(read_images(source), read_masks(source), strict=True)]
    datasets = (
        PatchDataset(labelled, lambda patch: (patch[:3], patch[3:]), deadline),
        PatchDataset(read_images(target), lambda p: (augment_image(p), augment_image(p)), deadline),
    )
    return [torch.utils.data.DataLoader(dataset, _BATCH_SIZE) for dataset in datasets]


def measure_cases(network: torch.nn.Module, directory: Path) -> list[dict[str, float]]:
    rows = []
    for image, expected in zip(read_images(directory), read_masks(directory), strict=True):
        height, width = image.shape[1:]
        padding = (0, -width % _SIDE_MULTIPLE, 0, -height % _SIDE_MULTIPLE)
        with torch.no_grad():
            output = network.eval()(functional.pad(image[None], padding, "reflect"))
        mask = output[0, :, :height, :width] > 0.5
        totals = (mask + expected).sum((1, 2))
        scores = (2 * (mask * expected).sum((1, 2)) / totals)[totals > 0]
        rows.append({"dice": float(scores.mean().nan_to_num(1))})
    return rows


def run_pair(source: str, target: str, options: argparse.Namespace, scratch: str) -> None:
    directories = options.sites / source / "all", options.sites / target / "unlabelled"
    output_count = len(read_masks(directories[0])[0])
    network = UNet2d(3, output_count, initial_features=16, final_activation="Sigmoid")
    common = {"model": network, "device": "cpu", "logger": None, "save_root": scratch}
    common |= {"mixed_precision": False, "compile_model": False}

    def train_and_record(arm: str, trainer: torch_em.trainer.DefaultTrainer) -> None:
        with contextlib.suppress(TimeoutError):
            trainer.fit(_MAX_ITERATIONS)
        cases = measure_cases(network, options.sites / target / "held_out")
        record = {"source": source, "target": target, "arm": arm, "steps": trainer.iteration}
        path = options.work / "records" / f"{source}-{target}-{arm}.json"
        path.write_text(json.dumps(record | {"cpu_seconds": options.seconds, "cases": cases}))
        print(f"RESULT {path.stem}: Dice {np.mean([case['dice'] for case in cases]):.3f}")

    labelled, _ = make_loaders(*directories, options.seconds)
    trainer = torch_em.default_segmentation_trainer(
        "source", train_loader=labelled, val_loader=labelled, **common
    )
    train_and_record("torch-em-source", trainer)
    labelled, unlabelled = make_loaders(*directories, options.seconds)
    trainer = self_training.MeanTeacherTrainer(
        name="adapted",
        optimizer=torch.optim.Adam(network.parameters(), lr=1e-4),
        pseudo_labeler=self_training.DefaultPseudoLabeler(confidence_threshold=0.9),
        supervised_train_loader=labelled,
        supervised_val_loader=labelled,
        unsupervised_train_loader=unlabelled,
        supervised_loss=self_training.DefaultSelfTrainingLoss(),
        unsupervised_loss=self_training.DefaultSelfTrainingLoss(),
        supervised_loss_and_metric=self_training.DefaultSelfTrainingLossAndMetric(),
        momentum=0.99,
        reinit_teacher=False,
        **common,
    )
    train_and_record("torch-em-adapted", trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("pairs", nargs="+")
    parser.add_argument("--seconds", type=float, default=220)
    options = parser.parse_args()
    (options.work / "records").mkdir(parents=True, exist_ok=True)
    for pair in options.pairs:
        torch.manual_seed(0)
        np.random.seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            run_pair(*pair.split(":"), options, scratch)


if __name__ == "__main__":
    main()
