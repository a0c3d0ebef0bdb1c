"""The rows of the speed benchmark, and how one is measured."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import SITEADAPT, measure_process
from peer.agreement import compute_agreement
from peer.runner import PREDICT, Peer

from benchmark.bounds import save_many_class_model
from benchmark.inputs import Inputs

VARIANTS = ("cli-small", "cli-large", "api-small", "api-large", "peer")
CORE_COUNT = len(os.sched_getaffinity(0))

_EXPERIMENTS = Path(__file__).parents[1]
_CALL_API = (
    "import json, sys, siteadapt; name, arguments, options = json.loads(sys.argv[1]); "
    "getattr(siteadapt, name)(*arguments, **options)"
)


@dataclass(frozen=True)
class Row:
    """An API function with its arguments. `peer` runs on the large input.

    `baseline` names the row that this one is compared with. With `has_peer_masks`, both programs
    run the same model, and their masks are compared.
    """

    function: str
    get_arguments: Callable[[Inputs], Sequence[Path]]
    options: Mapping[str, object] = field(default_factory=dict)
    peer: str | None = None
    baseline: str | None = None
    has_peer_masks: bool = False
    is_beside_busy_process: bool = False


def _get_hippocampus_arguments(inputs: Inputs, model: str = "hippocampus") -> list[Path]:
    return [inputs.get_model(model), inputs.get_hippocampus(4) / "imagesTr"]


def _get_prostate_arguments(inputs: Inputs, subdirectory: str = "site/images") -> list[Path]:
    return [inputs.get_model("prostate"), inputs.get_prostates() / subdirectory]


def _get_training_arguments(inputs: Inputs) -> list[Path]:
    return [inputs.get_hippocampus(26)]


def _get_ct_arguments(inputs: Inputs, model: str = "imported-ct") -> list[Path]:
    return [inputs.get_model(model), inputs.get_whole_ct(20)]


_get_dicom_arguments = partial(_get_prostate_arguments, subdirectory="dicom")
_PREDICT = Row("predict", _get_hippocampus_arguments)
_TRAIN = Row("train_source", lambda inputs: [inputs.get_hippocampus(4)], {"steps": 30})

ROWS = {
    "predict": replace(_PREDICT, peer="nnunet-predict"),
    "like-nnunet": Row(
        "predict",
        partial(_get_hippocampus_arguments, model="imported-planned"),
        {"like_nnunet": True},
        "nnunet-predict",
        has_peer_masks=True,
    ),
    "whole-ct": Row("predict", _get_ct_arguments, peer="nnunet-ct", has_peer_masks=True),
    "check": Row("check", _get_training_arguments, peer="nnunet-verify"),
    "prepare": Row("prepare", _get_training_arguments, peer="nnunet-preprocess"),
    "prostate": Row("predict", _get_prostate_arguments),
    "quality": Row("predict", _get_prostate_arguments, {"quality": True}, baseline="prostate"),
    "blended": Row(
        "predict", lambda i: [i.get_model("blended"), i.get_images("abdomen/chaos_t2", 2)]
    ),
    "instances": Row(
        "predict", lambda i: [i.get_model("nuclei"), i.get_images("nuclei/fluo_696", 2)]
    ),
    "dicom-in": Row("check", lambda i: [i.get_prostates() / "dicom"], peer="simpleitk-read"),
    "dicom-seg": Row("predict", _get_dicom_arguments, {"format": "dicom-seg"}, baseline="prostate"),
    "rtstruct": Row("predict", _get_dicom_arguments, {"format": "rtstruct"}, baseline="prostate"),
    "evaluate": Row(
        "evaluate",
        lambda i: [i.get_model("hippocampus"), i.get_hippocampus(4)],
        peer="nnunet-predict",
    ),
    "score": Row(
        "score", lambda i: [i.get_prostates() / "masks", i.get_prostates() / "site"], peer="monai"
    ),
    "embed": Row("embed", _get_prostate_arguments),
    "suggest": Row("suggest", _get_prostate_arguments),
    # Two steps leave the labelling, the comparison and the report.
    "adapt": Row("adapt", _get_prostate_arguments, {"steps": 2, "source_free": True}),
    "train": _TRAIN,
    "busy-predict": replace(_PREDICT, baseline="predict", is_beside_busy_process=True),
    "busy-train": replace(_TRAIN, baseline="train", is_beside_busy_process=True),
    "many-classes": Row("predict", lambda i: [save_many_class_model(i.work), i.get_whole_ct(60)]),
}


@dataclass(frozen=True)
class CommandBenchmark:
    """Keeps each finished measurement and its output in `directory`."""

    inputs: Inputs
    peer: Peer
    directory: Path

    def measure_row(self, name: str, variant: str) -> dict[str, Any] | None:
        """Return the time and the peak memory, or None if the row has no such variant."""
        row = ROWS[name]
        if variant == "peer":
            return self._measure_peer(name, row.peer) if row.peer else None
        interface, size = variant.split("-")
        if row.function == "prepare" and interface == "cli":  # it is a part of train-source
            return None
        arguments = row.get_arguments(replace(self.inputs, scale=10 if size == "large" else 1))
        output_directory = self.directory / f"{name}-{variant}" / "out"
        command = _build_command(row, interface, arguments, output_directory)
        with _occupy_one_core() if row.is_beside_busy_process else nullcontext():
            return self._measure_once(output_directory, command)

    def _measure_peer(self, name: str, peer_name: str) -> dict[str, Any]:
        output_directory = self.directory / peer_name / "out"
        command = self._build_peer_command(peer_name, output_directory)
        settings = [f"{key}={value}" for key, value in self.peer.get_environment().items()]
        figures = self._measure_once(output_directory, ["env", *settings, *command])
        masks = sorted(self.directory.glob(f"{name}-???-large/out"))
        if ROWS[name].has_peer_masks and masks:
            figures |= compute_agreement(masks[0], output_directory)
        return figures | {"program": peer_name}

    def _build_peer_command(self, name: str, output_directory: Path) -> list[object]:
        inputs, programs = replace(self.inputs, scale=10), self.peer.venv / "bin"
        if name in ("nnunet-predict", "nnunet-ct"):
            model, images = (
                _get_ct_arguments(inputs, "nnunet-ct")
                if name == "nnunet-ct"
                else _get_hippocampus_arguments(inputs, "nnunet-planned")
            )
            folds = [path.name.removeprefix("fold_") for path in sorted(model.glob("fold_*"))]
            worker_count = max(1, min(3, CORE_COUNT // 2))  # its default, given the cores
            return [
                *(programs / PREDICT, "-m", model, "-i", images, "-o", output_directory),
                *("-f", *folds, "-npp", worker_count, "-nps", worker_count, "-device", "cpu"),
            ]
        if name in ("monai", "simpleitk-read"):
            return [
                sys.executable,
                _EXPERIMENTS / "peer" / "libraries.py",
                name,
                inputs.get_prostates(),
            ]
        (raw,), worker_count = _get_training_arguments(inputs), min(8, CORE_COUNT)
        if name == "nnunet-verify":
            module = "nnunetv2.experiment_planning.verify_dataset_integrity"
            call = f"verify_dataset_integrity({str(raw)!r}, {worker_count})"
            return [programs / "python", "-c", f"from {module} import *; {call}"]
        return [
            *(programs / "nnUNetv2_plan_and_preprocess", "-d", int(raw.name[7:10]), "--clean"),
            *("-npfp", worker_count, "-np", worker_count, "-c", "3d_fullres"),
        ]

    def _measure_once(self, output_directory: Path, command: Sequence[object]) -> dict[str, Any]:
        parent = output_directory.parent
        record = parent / "figures.json"
        if not record.exists():
            shutil.rmtree(parent, ignore_errors=True)
            parent.mkdir(parents=True)
            with (parent / "output.log").open("w") as log:
                record.write_text(json.dumps(measure_process(command, parent / "cache", log)))
        return json.loads(record.read_bytes())


def _build_command(
    row: Row, interface: str, arguments: Sequence[Path], output_directory: Path
) -> list[object]:
    if row.function == "prepare":
        return [sys.executable, Path(__file__).with_name("prepare.py"), *arguments]
    options = dict(row.options) | ({} if row.function == "check" else {"out": output_directory})
    if interface == "api":
        call = json.dumps([row.function, arguments, options], default=str)
        return [sys.executable, "-c", _CALL_API, call]
    if row.function in ("embed", "evaluate"):
        arguments, options["data"] = arguments[:-1], arguments[-1]
    command: list[object] = [*SITEADAPT, row.function.replace("_", "-"), *arguments]
    for key, value in options.items():
        command += [f"--{key.replace('_', '-')}", *([] if value is True else [value])]
    return command


@contextmanager
def _occupy_one_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()
