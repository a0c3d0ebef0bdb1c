"""Importing an nnU-Net results directory as a model."""

import logging
from dataclasses import replace
from pathlib import Path

from siteadapt.planner.interop.nnunet.checkpoint import DEFAULT_TRAINER, Checkpoint, read_checkpoint
from siteadapt.planner.interop.nnunet.description import DATASET_FILE, read_contents
from siteadapt.planner.interop.nnunet.documents import (
    explain_parse_errors,
    make_unsupported_error,
    read_document,
)
from siteadapt.planner.interop.nnunet.layout import (
    PLANS_FILE,
    find_checkpoints,
    find_previous_stage_directory,
)
from siteadapt.planner.interop.nnunet.plans import from_nnunet_plans, resolve_configuration
from siteadapt.planner.interop.nnunet.postprocessing import read_postprocessing
from siteadapt.planner.interop.nnunet.readers import get_reader_orientation
from siteadapt.planner.interop.nnunet.weights import from_nnunet_weights
from siteadapt.planner.model.history import HistoryEvent
from siteadapt.planner.model.migrations import is_spacing_in_pixels
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.planning.fingerprint import DatasetContents
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.runtime.errors import InputError

log = logging.getLogger(__name__)


def read_results(path: Path) -> Model:
    """Return the model in `path`, with the scan orientation that its nnU-Net reader produces."""
    checkpoints = find_checkpoints(path)
    directory = checkpoints[0].parents[1]
    contents = read_contents(directory)
    member = _read_member(checkpoints, contents)
    details = {
        "file_ending": str(read_document(directory / DATASET_FILE).get("file_ending", ".nii.gz")),
        "reader": read_document(directory / PLANS_FILE)["image_reader_writer"],
    }
    return Model(
        channels=contents.channel_names,
        labels=contents.labels,
        members=(member,),
        history=(HistoryEvent("import-nnunet", details),),
        keep_largest=read_postprocessing(directory, contents.labels),
    )


def _read_member(
    paths: list[Path], contents: DatasetContents, allow_cascade: bool = True
) -> EnsembleMember:
    directory = paths[0].parents[1]
    checkpoints = {path: read_checkpoint(path) for path in paths}
    first_checkpoint = checkpoints[paths[0]]
    for path, checkpoint in checkpoints.items():
        if checkpoint.configuration != first_checkpoint.configuration:
            raise InputError(
                path,
                f"was trained as {checkpoint.configuration}, but {paths[0].parent.name} as "
                f"{first_checkpoint.configuration}",
                "Keep the folds of one configuration in a directory",
            )
    plan, previous_stage = _read_plan(directory / PLANS_FILE, first_checkpoint)
    channel_count = len(contents.channel_names)
    if (
        channel_count != len(plan.preprocessing.normalisation)
        or contents.labels != read_contents(directory).labels
    ):
        raise InputError(
            directory,
            "its channels or labels disagree with the rest of the model",
            f"Give the {DATASET_FILE} and {PLANS_FILE} that it was trained with",
        )
    previous = None
    if previous_stage:
        if not allow_cascade or plan.ndim == 2:
            raise make_unsupported_error(directory, "a custom cascade", "nnU-Net's two 3D stages")
        previous_paths = find_checkpoints(find_previous_stage_directory(directory, previous_stage))
        previous = _read_member(previous_paths, contents, allow_cascade=False)
        channel_count += len(contents.labels.values) - 1
    folds = tuple(
        from_nnunet_weights(
            checkpoint.weights,
            plan.network,
            channel_count,
            contents.labels.output_channel_count,
            path,
            checkpoint.trainer,
        )
        for path, checkpoint in checkpoints.items()
    )
    if first_checkpoint.trainer != DEFAULT_TRAINER:
        log.info(
            "The tensors of %s fit the plans' network. A changed activation or kind of norm would "
            "not show in them, so compare one mask with nnU-Net's.",
            first_checkpoint.trainer,
        )
    return EnsembleMember(plan, folds, previous)


def _read_plan(path: Path, checkpoint: Checkpoint) -> tuple[Plan, str | None]:
    """Return the plan, and the name of the stage before it in a cascade."""
    document, file_name = read_document(path), str(path)
    plan = from_nnunet_plans(document, checkpoint.configuration, file_name)
    with explain_parse_errors(path):
        orientation = get_reader_orientation(document["image_reader_writer"], file_name)
        spacing = document.get("original_median_spacing_after_transp", plan.preprocessing.spacing)
        is_in_pixels = is_spacing_in_pixels(document["image_reader_writer"], spacing)
        plan = replace(
            plan,
            preprocessing=replace(
                plan.preprocessing, orientation=orientation, spacing_in_pixels=is_in_pixels
            ),
            training=replace(plan.training, mirror_axes=checkpoint.mirror_axes),
        )
        entry = resolve_configuration(document, checkpoint.configuration, file_name)
        return plan, entry.get("previous_stage")
