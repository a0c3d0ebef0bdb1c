"""Converting a plan to and from an entry of `configurations` in nnU-Net's plans."""

from collections.abc import Sequence
from typing import Literal

from siteadapt.planner.interop.nnunet.architecture import describe_architecture, parse_architecture
from siteadapt.planner.interop.nnunet.documents import (
    Document,
    get_intensity_properties,
    make_unsupported_error,
)
from siteadapt.planner.planning.nnunet_plans import NNUNET_STEP_COUNT
from siteadapt.planner.planning.plan import (
    Configuration,
    InferenceConfig,
    Normalisation,
    NormalisationScheme,
    Plan,
    PreprocessingConfig,
    TrainingConfig,
)

_SCHEMES: dict[str, NormalisationScheme] = {
    "ZScoreNormalization": "zscore",
    "CTNormalization": "ct",
    "NoNormalization": "none",
    "RescaleTo01Normalization": "rescale",
    "RGBTo01Normalization": "rgb",
}
_SCHEME_NAMES = {scheme: name for name, scheme in _SCHEMES.items()}
_PREPROCESSOR = "DefaultPreprocessor"


def describe_configuration(plan: Plan, plans_name: str, median_size: Sequence[float]) -> Document:
    channels = plan.preprocessing.normalisation
    return {
        "data_identifier": f"{plans_name}_{plan.configuration}",
        "preprocessor_name": _PREPROCESSOR,
        "batch_size": plan.training.batch,
        "patch_size": list(plan.patch),
        "median_image_size_in_voxels": list(median_size),
        "spacing": list(plan.preprocessing.spacing),
        "normalization_schemes": [_SCHEME_NAMES[channel.scheme] for channel in channels],
        "use_mask_for_norm": [channel.masked for channel in channels],
        **_describe_resampling(plan.preprocessing.interpolation),
        "architecture": describe_architecture(plan.network),
        "batch_dice": plan.training.batch_dice,
    }


def describe_intensities(channel: Normalisation) -> Document:
    """Return the statistics that nnU-Net normalises this channel with; only CT has any."""
    if channel.scheme != "ct":
        return {}
    low, high = channel.clip
    return {
        "mean": channel.mean,
        "std": channel.std,
        "percentile_00_5": low,
        "percentile_99_5": high,
    }


def parse_configuration(entry: Document, name: str, document: Document, file_name: str) -> Plan:
    """Return the plan for `entry`, whose inheritance is resolved. `document` is the whole file."""
    if entry["preprocessor_name"] != _PREPROCESSOR:
        raise make_unsupported_error(
            file_name, f"the preprocessor {entry['preprocessor_name']}", _PREPROCESSOR
        )
    axes = tuple(range(len(entry["patch_size"])))
    batch_size, batch_dice = entry["batch_size"], entry["batch_dice"]
    return Plan(
        configuration=_infer_configuration(entry, name),
        preprocessing=PreprocessingConfig(
            orientation=None,
            transpose=tuple(document["transpose_forward"]),
            spacing=tuple(entry["spacing"]),
            normalisation=tuple(
                _parse_normalisation(entry, document, channel, file_name)
                for channel in range(len(entry["normalization_schemes"]))
            ),
            interpolation=_parse_interpolation(entry, file_name),
        ),
        patch=tuple(entry["patch_size"]),
        network=parse_architecture(entry, file_name),
        training=TrainingConfig(
            batch_size, NNUNET_STEP_COUNT, "sgd", 0.01, batch_dice, "nnunet", axes
        ),
        inference=InferenceConfig(overlap=0.5, mirror=True),
    )


def _infer_configuration(entry: Document, name: str) -> Configuration:
    """Return the configuration type, also for a custom `name` such as 3d_fullres_bs8."""
    if len(entry["patch_size"]) == 2:
        return "2d"
    if entry.get("previous_stage"):
        return "3d_cascade_fullres"
    return "3d_lowres" if "lowres" in name else "3d_fullres"


def _parse_normalisation(
    entry: Document, document: Document, channel: int, file_name: str
) -> Normalisation:
    name = entry["normalization_schemes"][channel]
    if name not in _SCHEMES:
        raise make_unsupported_error(
            file_name, f"the normalisation {name}", f"one of {', '.join(_SCHEMES)}"
        )
    scheme = _SCHEMES[name]
    if scheme != "ct":
        return Normalisation(
            scheme, masked=scheme == "zscore" and entry["use_mask_for_norm"][channel]
        )
    statistics = get_intensity_properties(document)[str(channel)]
    clip = (statistics["percentile_00_5"], statistics["percentile_99_5"])
    return Normalisation(scheme, clip=clip, mean=statistics["mean"], std=statistics["std"])


def _describe_resampling(interpolation: str) -> Document:
    orders = {"data": 3 if interpolation == "cubic" else 1, "seg": 1, "probabilities": 1}
    entries: Document = {}
    for kind, order in orders.items():
        entries[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        entries[f"resampling_fn_{kind}_kwargs"] = {
            "is_seg": kind == "seg",
            "order": order,
            "order_z": 0,
            "force_separate_z": None,
        }
    return entries


def _parse_interpolation(entry: Document, file_name: str) -> Literal["linear", "cubic"]:
    is_linear = entry["resampling_fn_data_kwargs"].get("order") == 1
    interpolation: Literal["linear", "cubic"] = "linear" if is_linear else "cubic"
    for key, expected in _describe_resampling(interpolation).items():
        if entry[key] != expected:
            raise make_unsupported_error(
                file_name, f"{key} = {entry[key]}", "nnU-Net's default resampling"
            )
    return interpolation
