"""The accuracy of both toolkits after a training time, on the same cases."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import measure_training
from peer import datasets
from peer.agreement import compute_agreement
from peer.runner import TRAINER, Peer

import siteadapt

Measurements = dict[str, Any]

DATASETS = {"hippocampus": "Dataset001_Hippocampus", "prostate": "Dataset002_Prostate"}
# nnU-Net's trainer, and its options: as it plans itself, and as a resourceful user would run it.
RECIPES = {"planned": ("nnUNetTrainer", ()), "adam": (TRAINER, ("--batch", 2))}
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Benchmark:
    peer: Peer
    data: Path
    device: str

    def prepare_raw_dataset(self, collection: str) -> Path:
        """Hold out the first 40 hippocampus cases by name, or every fifth prostate."""
        raw = self.peer.raw(DATASETS[collection])
        if (raw / "dataset.json").exists():
            return raw
        if collection == "hippocampus":
            cases = datasets.list_hippocampus_cases(self.data)
            datasets.write_dataset(raw, cases, ["anterior", "posterior"], range(40))
        else:
            cases = datasets.list_prostate_cases(self.data)
            datasets.write_dataset(raw, cases, ["gland"], range(4, len(cases), 5))
        return raw

    def make_scratch_path(self, name: str) -> Path:
        path = self.peer.work / "scratch" / name
        shutil.rmtree(path, ignore_errors=True)
        path.parent.mkdir(exist_ok=True)
        return path

    def train_peer(
        self, collection: str, recipe: str, minutes: float, results_directory: Path
    ) -> Measurements:
        record = results_directory.with_name("records") / f"{collection}-{recipe}.json"
        if not record.exists():
            if not (self.peer.work / "preprocessed" / DATASETS[collection]).exists():
                self._preprocess(collection)
            record.parent.mkdir(parents=True, exist_ok=True)
            trainer, options = RECIPES[recipe]
            self.peer.run_script(
                "timed_training.py",
                *(
                    DATASETS[collection],
                    trainer,
                    minutes,
                    record,
                    "--device",
                    self.device,
                    *options,
                ),
                nnUNet_results=str(results_directory),
                # On a CPU its workers would only take cores from the network.
                **({"nnUNet_n_proc_DA": "0"} if self.device == "cpu" else {}),
            )
        return json.loads(record.read_bytes())

    def score_peer(self, collection: str, recipe: str, minutes: float) -> Measurements:
        """Score nnU-Net's model through our import, which speed.py verifies."""
        results = self.train_peer(collection, recipe, minutes, self.peer.work / "results")
        model = siteadapt.import_nnunet(
            self._get_results_directory(collection, recipe), self.make_scratch_path("imported")
        )
        return results | {"dice": self._compute_dice(model, collection, like_nnunet=True)}

    def score_siteadapt(self, collection: str, minutes: float) -> Measurements:
        model = self.train_model(collection, minutes)
        results = json.loads(model.with_suffix(".json").read_bytes())
        return results | {"dice": self._compute_dice(model, collection, like_nnunet=False)}

    def train_model(self, collection: str, minutes: float) -> Path:
        output_directory = self.peer.work / "ours" / f"{collection}-{minutes}"
        options = ("--minutes", minutes, "--device", self.device)
        measure_training(
            output_directory, "train-source", self.prepare_raw_dataset(collection), *options
        )
        return output_directory

    def _preprocess(self, collection: str) -> None:
        number = int(self.prepare_raw_dataset(collection).name.removeprefix("Dataset")[:3])
        workers = min(8, CORES)
        options = ("-npfp", workers, "-np", workers, "-c", "3d_fullres", "--clean")
        self.peer.run("nnUNetv2_plan_and_preprocess", "-d", number, *options)

    def _get_results_directory(self, collection: str, recipe: str) -> Path:
        directory = self.peer.work / "results" / DATASETS[collection]
        return directory / f"{RECIPES[recipe][0]}__nnUNetPlans__3d_fullres"

    def _compute_dice(self, model: Path, collection: str, like_nnunet: bool) -> float:
        raw, masks = self.prepare_raw_dataset(collection), self.make_scratch_path("masks")
        siteadapt.predict(
            model, raw / "imagesTs", masks, like_nnunet=like_nnunet, device=self.device
        )
        return round(compute_agreement(masks, raw / "labelsTs")["mean_dice"], 4)
