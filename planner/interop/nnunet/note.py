"""The README of an export: the warnings and commands for reproducing its masks in nnU-Net."""

from collections.abc import Iterator

from siteadapt.planner.interop.nnunet.exporting import DATASET_NAME, Export, Stage
from siteadapt.planner.interop.nnunet.layout import PLANS_FILE
from siteadapt.planner.interop.nnunet.postprocessing import POSTPROCESSING_PICKLE_FILE
from siteadapt.planner.interop.nnunet.readers import (
    NATURAL_IMAGE_READER,
    REORIENTING_READERS,
    STACK_READER,
)
from siteadapt.planner.io.colours import format_label_value
from siteadapt.planner.planning.length_units import format_sizes

EXPORT_README_FILE = "README.md"
_PREDICT_COMMAND = "nnUNetv2_predict_from_modelfolder"


def list_export_warnings(export: Export) -> Iterator[str]:
    """Yield a warning for each way in which nnU-Net's default prediction would differ."""
    model, reader_config = export.model, export.reader_config
    yield from model.list_export_losses()
    if reader_config.required_orientation:
        code = reader_config.required_orientation[::-1]
        yield (
            f"nnU-Net gives this model's masks only for scans stored in the orientation {code}, "
            "and WRONG masks without any error for others. Reorient those first, with "
            f'SimpleITK.DICOMOrient(image, "{code}").'
        )
    if model.history[0].details.get("oblique") and reader_config.reader in REORIENTING_READERS:
        yield (
            "The model was trained on oblique stacks, which keep their slice axis in siteadapt. "
            "nnU-Net maps each axis to the nearest patient axis, so it gives WRONG masks "
            "without any error for stacks that are tilted by about 45° or more. Predict those "
            "with siteadapt."
        )
    if model.source and model.source.pixel_size and not model.source.spacing:
        size = format_sizes([1000 * side for side in model.source.pixel_size])
        yield f"nnU-Net ignores a 2D image's pixel size. Resample the images to {size} µm first."
    if reader_config.reader == STACK_READER and model.source and model.source.spacing:
        yield (
            "nnU-Net ignores the spacing inside a TIFF file. Put it in millimetres beside each "
            'stack, in CASE.json, as {"spacing": [z, y, x]}.'
        )
    if changed := export.relabelling.changed_values:
        pairs = ", ".join(
            f"{nnunet_value} for {format_label_value(model_value)}"
            for model_value, nnunet_value in changed.items()
        )
        yield f"nnU-Net cannot write this model's label values. It writes {pairs}."
    if any(not stage.is_final for stage in export.stages):
        yield "The model is a cascade: nnU-Net has to run its stages one after the other."
    if len(model.members) > 1:
        yield "The model is an ensemble: nnU-Net has to run each member, then nnUNetv2_ensemble."
    if model.keep_largest:
        yield (
            "The model keeps only the largest components. nnU-Net does so in a step of its own, "
            "nnUNetv2_apply_postprocessing."
        )


def format_export_readme(export: Export) -> str:
    warnings = [f"- {warning}" for warning in list_export_warnings(export)]
    lines = [
        "# A model exported by siteadapt for nnU-Net v2",
        "",
        *(["## Read this first", "", *warnings, ""] if warnings else []),
        "## Predicting",
        "",
        "In this directory, these commands give the masks of `siteadapt predict --like-nnunet`.",
        "Add `-device cpu` where there is no GPU, and `--disable_tta` to leave out mirroring.",
        "",
        *(f"    {command}" for command in list_predict_commands(export)),
        "",
        _describe_inputs(export),
        "",
        "For `nnUNetv2_predict`, copy:",
        "",
        *(
            f"- `{export.get_stage_directory(stage)}` to "
            f"`$nnUNet_results/{DATASET_NAME}/{stage.name}`"
            for stage in export.stages
        ),
    ]
    return "\n".join(lines) + "\n"


def list_predict_commands(export: Export) -> Iterator[str]:
    """Yield the commands that lead from the directory IMAGES to the directory MASKS."""
    is_ensemble, has_postprocessing = len(export.model.members) > 1, bool(export.model.keep_largest)
    prediction_directory = "UNCLEANED" if has_postprocessing else "MASKS"
    member_directories = []
    for number, stage in enumerate(export.stages, 1):
        output_directory = (
            prediction_directory if stage.is_final and not is_ensemble else f"STEP{number}"
        )
        options = _format_fold_option(stage)
        if stage.member.previous:
            options += f" -prev_stage_predictions STEP{number - 1}"
        if stage.is_final and is_ensemble:
            options += " --save_probabilities"
            member_directories.append(output_directory)
        directory = export.get_stage_directory(stage)
        yield f"{_PREDICT_COMMAND} -m {directory} -i IMAGES -o {output_directory} {options}"
    if is_ensemble:
        yield f"nnUNetv2_ensemble -i {' '.join(member_directories)} -o {prediction_directory}"
    if has_postprocessing:
        last_directory = export.get_stage_directory(export.stages[-1])
        yield (
            f"nnUNetv2_apply_postprocessing -i {prediction_directory} -o MASKS -pp_pkl_file "
            f"{POSTPROCESSING_PICKLE_FILE} "
            f"-plans_json {last_directory / PLANS_FILE} "
            f"-dataset_json {last_directory / 'dataset.json'}"
        )


def _format_fold_option(stage: Stage) -> str:
    return "-f " + " ".join(map(str, range(len(stage.member.folds))))


def _describe_inputs(export: Export) -> str:
    suffix = export.reader_config.file_suffix
    text = (
        f"nnU-Net sees only files named `CASE_0000{suffix}`, with `_0001` and so on for further "
        "channels."
    )
    if export.reader_config.reader == NATURAL_IMAGE_READER:
        return f"{text} An RGB image is one file, without alpha. Convert JPEG files first."
    return (
        f"{text} Convert DICOM and other formats first. nnU-Net checks no units, and a stack that "
        "is tilted by 45° or more loses its slice axis there."
    )
