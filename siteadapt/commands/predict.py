"""`predict`: a mask for each scan."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from siteadapt.adaptation.quality.assessment import UNCALIBRATED_WARNING, Assessment
from siteadapt.adaptation.quality.assessor import Assessor
from siteadapt.adaptation.quality.review_table import (
    TABLE_NAME,
    update_review_table,
)
from siteadapt.adaptation.review.page import PAGE_NAME
from siteadapt.commands.predict_file import (
    choose_file_format,
    get_companion_path,
    is_mask_file,
    stage_mask_file,
)
from siteadapt.commands.predict_masks import select_segments
from siteadapt.commands.predict_outputs import OutputOptions, PredictionWriter
from siteadapt.commands.predict_queue import write_predictions
from siteadapt.commands.predict_review import MaskReview
from siteadapt.commands.predict_volumes import VolumeTable
from siteadapt.planner.data.discovery import DataSource, find_cases
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.mask_formats import FORMAT_SUFFIXES, PER_STRUCTURE, find_format_problems
from siteadapt.planner.data.mask_labels import write_mask_labels
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.model.matching import match_to_model
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.planning.plan import InferenceConfig
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.runtime.device import find_device
from siteadapt.planner.runtime.errors import InputError, raise_problems
from siteadapt.planner.runtime.workspace import Workspace, lock_output_directory

log = logging.getLogger(__name__)


def predict(
    model: str | Path,
    data: DataSource,
    out: str | Path,
    *,
    format: str | None = None,
    keep_largest: bool = False,
    with_models: Sequence[str | Path] = (),
    folds: Sequence[int] | None = None,
    mirror: bool | None = None,
    probabilities: bool = False,
    quality: bool = False,
    uncertainty: bool = False,
    like_nnunet: bool = False,
    sites: Sequence[str] | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    device: str = "auto",
) -> tuple[Path, ...]:
    """Write a mask on each scan's own grid, and return the paths of the masks.

    A scan that fails does not stop the others; its error is raised at the end. Another call with
    the same models and options writes only the missing files. `quality` adds quality.csv and
    review.html, and `uncertainty` adds those and a map per scan. volumes.csv is always written.

    `out` is a directory, or for one scan the name of its mask file. `format` is "dicom-seg",
    "rtstruct", "seg-nrrd" or "per-structure". `structures` selects among the model's.
    """
    model_directories = [model, *with_models]
    compute_device = replace(find_device(device), exact=like_nnunet)
    models = [
        _apply_inference_options(load_model(directory), folds, mirror, like_nnunet)
        for directory in model_directories
    ]
    predictor = Predictor(models, compute_device)
    assessor = Assessor(models[0], predictor) if quality or uncertainty else None
    selection = Selection.from_options(series, structures)
    dataset = match_to_model(find_cases(data, sites, selection=selection), *models)
    for warning in dataset.warnings:
        log.warning("%s", warning)

    is_named_file = is_mask_file(Path(out))
    if is_named_file:
        format = choose_file_format(Path(out), format, dataset)
    segments = select_segments(predictor.labels, selection.structures)
    options = OutputOptions(segments, format, keep_largest, probabilities, uncertainty)
    _check_options(options, predictor.labels)
    format_problems = [find_format_problems(format, case) for case in dataset.cases]
    if all(format_problems):  # before `out` is bound to this format
        raise_problems(problem for (problem,) in format_problems)
    request = {
        "models": [compute_model_digest(directory) for directory in model_directories],
        "options": [folds, mirror, probabilities, like_nnunet, bool(assessor), uncertainty],
    }
    # Defaults are left out, so that a directory of an earlier version resumes.
    is_subset = len(segments) < len(predictor.labels.structures)
    later_options = {
        "--format": format,
        "--keep-largest": keep_largest,
        "--structures": is_subset and [segment.name for segment in segments],
    }
    request |= {flag: [value] for flag, value in later_options.items() if value}

    problems = list(dataset.problems)
    with stage_mask_file(Path(out)) if is_named_file else nullcontext(Path(out)) as directory:
        workspace = Workspace(directory, "predict")
        lengths = InputSpec.from_plan(models[0].members[0].plan, models[0].source).lengths
        volumes = VolumeTable(workspace, lengths)
        review = None
        if assessor:
            final_directory = Path(out).parent if is_named_file else directory
            # As a label, a mask of only some structures would mark the others as background.
            review = MaskReview(
                workspace, models[0], predictor, None if is_subset else final_directory
            )
        writer = PredictionWriter(workspace, predictor, assessor, volumes, options, review)
        mask_paths = writer.assign_mask_paths(dataset)
        if is_named_file:
            mask_paths = dict.fromkeys(mask_paths, directory / Path(out).name)
        output_paths = [path for item in mask_paths.items() for path in writer.list_paths(*item)]
        if assessor:
            output_paths += [directory / TABLE_NAME, directory / PAGE_NAME]
        with lock_output_directory(directory, workspace.command, request, output_paths):
            write_mask_labels(directory, mask_paths.values(), predictor.labels)
            worker_count = _count_workers(predictor, len(dataset.cases), bool(assessor))
            mask_files = write_predictions(writer, mask_paths, worker_count, problems)
            volumes.write_table(dataset.cases)
            if review:
                review.write_page()
            if assessor and (assessments := update_review_table(workspace, dataset.cases)):
                page_path = get_companion_path(Path(out), PAGE_NAME) if is_named_file else None
                _log_quality(page_path or directory / PAGE_NAME, assessments, models[0])
        raise_problems(problems, None if is_named_file else tuple(mask_files.values()) or None)
    if is_named_file:
        return tuple(Path(out).with_name(path.name) for path in mask_files.values())
    return tuple(mask_files.values())


def _count_workers(predictor: Predictor, case_count: int, is_assessed: bool) -> int:
    """Return the number of threads that predict beside the one that reads, assesses and writes."""
    count = min(predictor.count_workers(), case_count)
    # An assessment runs the network too.
    return 0 if count == 1 and (is_assessed or case_count == 1) else count


def _check_options(options: OutputOptions, labels: Labels) -> None:
    if options.mask_format not in (None, *FORMAT_SUFFIXES):
        remedy = f"Choose one of {', '.join(FORMAT_SUFFIXES)}, or omit it for the scan's own format"
        raise InputError("--format", f"is {options.mask_format!r}", remedy)
    if labels.instances and options.keep_largest:
        raise InputError("--keep-largest", "would keep one of the model's instances", "Omit it")
    if labels.instances and options.mask_format == PER_STRUCTURE:
        cause = f"is {PER_STRUCTURE}, which would merge the model's instances"
        raise InputError("--format", cause, "Omit it, or choose a format with a segment per object")


def _log_quality(path: Path, assessments: Sequence[Assessment], model: Model) -> None:
    if not model.has_estimates:
        log.warning("%s", UNCALIBRATED_WARNING)
    flagged_count = sum(assessment.is_flagged for assessment in assessments)
    log.info("%d of %d masks need a review; see %s", flagged_count, len(assessments), path)


def _apply_inference_options(
    model: Model, folds: Sequence[int] | None, mirror: bool | None, like_nnunet: bool
) -> Model:
    """Return `model` with only `folds`, and with the options in the plan of every stage."""

    def apply_to_member(member: EnsembleMember) -> EnsembleMember:
        inference = (
            InferenceConfig(overlap=0.5, mirror=True) if like_nnunet else member.plan.inference
        )
        if mirror is not None:
            inference = replace(inference, mirror=mirror)
        fold_count = len(member.folds)
        if folds is not None and not (folds and set(folds) <= set(range(fold_count))):
            remedy = f"Give fold indices from 0 to {fold_count - 1}"
            raise InputError("--folds", f"is {list(folds)}", remedy)
        return EnsembleMember(
            replace(member.plan, inference=inference),
            member.folds if folds is None else tuple(member.folds[fold] for fold in folds),
            member.previous and apply_to_member(member.previous),
        )

    calibration = model.calibration
    if calibration and folds and folds[0]:  # the feature statistics are those of fold 0
        calibration = replace(calibration, familiar=None)
    members = tuple(map(apply_to_member, model.members))
    return replace(model, members=members, calibration=calibration)
