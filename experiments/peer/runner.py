"""Calls into an environment that has nnU-Net installed."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

TRAINER = "nnUNetTrainerVanillaAdam1en3"
PREDICT = "nnUNetv2_predict_from_modelfolder"
ON_CPU = ("-npp", 1, "-nps", 1, "-device", "cpu")


@dataclass(frozen=True)
class Peer:
    venv: Path
    work: Path

    def raw(self, dataset: str) -> Path:
        return self.work / "raw" / dataset

    def results(self, dataset: str, configuration: str) -> Path:
        return next((self.work / "results" / dataset).glob(f"*__{configuration}"))

    def run_once(self, stage: str, function: Callable[..., object], *arguments: object) -> None:
        """Run a stage of the experiment, unless an earlier run has finished it."""
        marker = self.work / "done" / stage
        if not marker.exists():
            print(stage, flush=True)
            function(*arguments)
            marker.parent.mkdir(exist_ok=True)
            marker.touch()

    def get_environment(self) -> dict[str, str]:
        return {
            f"nnUNet_{name}": str(self.work / name) for name in ("raw", "preprocessed", "results")
        }

    def run(
        self, program: str, *arguments: object, cwd: Path | None = None, **settings: str
    ) -> None:
        with (self.work / "peer.log").open("a") as log:
            subprocess.run(
                [self.venv / "bin" / program, *map(str, arguments)],
                env={**os.environ, **self.get_environment(), **settings},
                cwd=cwd,
                stdout=log,
                stderr=subprocess.STDOUT,
                check=True,
            )

    def run_script(self, name: str, *arguments: object, **settings: str) -> None:
        self.run("python", Path(__file__).with_name(name), *arguments, cwd=None, **settings)

    def preprocess(self, dataset: str, configurations: list[str], options: tuple[str, ...]) -> None:
        number = int(dataset.removeprefix("Dataset")[:3])
        arguments = ["-d", number, "-npfp", 1, "-np", 1, "-c", *configurations, *options]
        self.run("nnUNetv2_plan_and_preprocess", *arguments)

    def train(self, dataset: str, configuration: str, steps: int, batch: int) -> None:
        arguments = (dataset, configuration, TRAINER, steps, batch)
        self.run_script("short_training.py", *arguments, nnUNet_n_proc_DA="0")

    def predict(
        self, model: Path, images: Path, output_directory: Path, previous: Path | None = None
    ) -> None:
        folds = [fold.name.removeprefix("fold_") for fold in sorted(model.glob("fold_*"))]
        cascade = ["-prev_stage_predictions", previous] if previous else []
        output_directory.mkdir(parents=True, exist_ok=True)
        self.run(
            PREDICT,
            "-m",
            model,
            "-i",
            images,
            "-o",
            output_directory,
            "-f",
            *folds,
            *cascade,
            *ON_CPU,
        )

    def run_readme_commands(self, export: Path, images: Path, output_directory: Path) -> None:
        """Run the commands in an export's README, as its user would."""
        placeholders = {"IMAGES": images, "MASKS": output_directory}
        for line in (export / "README.md").read_text().splitlines():
            if line.startswith("    nnUNetv2_"):
                program, *words = line.split()
                options = ON_CPU if program == PREDICT else ("-np", 1)
                self.run(
                    program, *(placeholders.get(word, word) for word in words), *options, cwd=export
                )
