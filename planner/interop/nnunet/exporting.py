"""Exporting a model as nnU-Net results directories, one for each network configuration."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from siteadapt.planner.interop.nnunet.checkpoint import (
    DEFAULT_TRAINER,
    FINAL_CHECKPOINT_FILE,
    write_checkpoint,
)
from siteadapt.planner.interop.nnunet.configuration import describe_configuration
from siteadapt.planner.interop.nnunet.description import DATASET_FILE, describe_contents
from siteadapt.planner.interop.nnunet.documents import Document
from siteadapt.planner.interop.nnunet.layout import PLANS_FILE
from siteadapt.planner.interop.nnunet.plans import build_plans_document, link_cascade
from siteadapt.planner.interop.nnunet.postprocessing import write_postprocessing
from siteadapt.planner.interop.nnunet.readers import ReaderConfig, choose_reader_config
from siteadapt.planner.interop.nnunet.values import Relabelling, choose_relabelling
from siteadapt.planner.interop.nnunet.weights import to_nnunet_weights
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.planning.fingerprint import DatasetContents
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.errors import InputError

DATASET_NAME = "Dataset900_Siteadapt"


@dataclass(frozen=True)
class Stage:
    member: EnsembleMember
    plans_name: str
    is_final: bool

    @property
    def name(self) -> str:
        return f"{DEFAULT_TRAINER}__{self.plans_name}__{self.member.plan.configuration}"


@dataclass(frozen=True)
class Export:
    """A model's export settings. `stages` are in execution order."""

    model: Model
    reader_config: ReaderConfig
    relabelling: Relabelling
    stages: tuple[Stage, ...]

    def get_stage_directory(self, stage: Stage) -> Path:
        """Return the relative directory of `stage`, which is "." for a single stage."""
        return Path(stage.name if len(self.stages) > 1 else ".")


def prepare_export(model: Model) -> Export:
    """Return the export settings of `model`, or raise InputError if nnU-Net cannot run it."""
    stages = tuple(_iterate_stages(model))
    for stage in stages:
        if builder := stage.member.plan.network.builder:
            raise InputError(
                "The model",
                f"uses the network {builder!r}, but export-nnunet supports only the built-in U-Net",
                "Use it with siteadapt predict, or train a model without --network",
            )
        if stage.member.plan.network.background_classes:
            raise InputError(
                "The model",
                "was imported with --structures, and nnU-Net cannot merge the other classes",
                "Use export-model, or import it with all classes",
            )
    reader_config = choose_reader_config(model, [stage.member.plan for stage in stages])
    return Export(model, reader_config, choose_relabelling(model), stages)


def write_export(export: Export, output_directory: Path) -> None:
    for stage in export.stages:
        _write_stage(export, stage, output_directory / export.get_stage_directory(stage))
    if groups := export.model.keep_largest:
        value_map = export.relabelling.value_map
        write_postprocessing(
            output_directory, tuple(tuple(value_map[v] for v in group) for group in groups)
        )


def _iterate_stages(model: Model) -> Iterator[Stage]:
    for number, member in enumerate(model.members, 1):
        plans_name = "nnUNetPlans" if number == 1 else f"nnUNetPlans{number}"
        for stage in member.iterate_stages():
            yield Stage(stage, plans_name, is_final=stage is member)


def _write_stage(export: Export, stage: Stage, directory: Path) -> None:
    member, plan, reader_config = stage.member, stage.member.plan, export.reader_config
    for fold, weights in enumerate(member.folds):
        write_checkpoint(
            directory / f"fold_{fold}" / FINAL_CHECKPOINT_FILE,
            to_nnunet_weights(export.relabelling.remap_output_weights(weights), plan.network),
            plan.configuration,
            fold,
            plan.training.mirror_axes,
        )
    # A model does not store its scans' median size, and prediction does not need it.
    entries: dict[str, Document] = {
        stage_member.plan.configuration: describe_configuration(
            stage_member.plan, stage.plans_name, stage_member.plan.patch
        )
        for stage_member in member.iterate_stages()
    }
    if member.previous:
        link_cascade(entries, member.previous.plan.configuration)
    transpose = reader_config.compute_transpose(plan.preprocessing)
    plans = build_plans_document(
        entries, plan, transpose, DATASET_NAME, stage.plans_name, reader_config.reader
    )
    case_count = len(export.model.history[0].trained)
    contents = DatasetContents(export.model.channels, export.relabelling.nnunet_labels, case_count)
    write_atomically(
        directory / DATASET_FILE,
        json.dumps(describe_contents(contents, reader_config.file_suffix), indent=2),
    )
    write_atomically(directory / PLANS_FILE, json.dumps(plans, indent=2))
