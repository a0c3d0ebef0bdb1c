"""Matching cases and other models with a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from siteadapt.planner.data.case import Dataset, ModelInput
from siteadapt.planner.data.dicom_series import choose_by_channels
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.matching import inherit_declarations, match_channels, match_labels
from siteadapt.planner.data.name_matching import count_specific_names, is_generic_name
from siteadapt.planner.data.structure_matching import StructureMatch, match_structures
from siteadapt.planner.model.model import Model
from siteadapt.planner.planning.intensity_units import is_ct_name
from siteadapt.planner.runtime.errors import InputError


def get_channel_names(models: Sequence[Model]) -> tuple[str, ...] | None:
    """Return the channel names of an ensemble: those of its first model that has any."""
    return next((model.channels for model in models if model.channels_named), None)


def match_to_model(dataset: Dataset, *models: Model, labels: Labels | None = None) -> Dataset:
    """Return the cases in the channel order of a model or an ensemble.

    With `labels`, the label headers are opened, and the values are mapped to those labels.
    """
    channels = get_channel_names(models) or models[0].channels
    dataset = inherit_declarations(
        choose_by_channels(dataset, channels, find_ct_channels(models[0]))
    )
    if names := get_channel_names(models):
        dataset = match_channels(dataset, names, "the model takes")
    source = models[0].source
    model_input = ModelInput(
        len(models[0].channels),
        is_volumetric(models[0]),
        source.mask_like if source else None,
        source.colour if source else None,
    )
    cases = tuple(
        replace(case, model_input=model_input, channel_order=case.channel_order if names else None)
        for case in dataset.cases
    )
    dataset = replace(dataset, cases=cases, channel_names=None, labels=None, is_matched=True)
    dataset = replace(dataset, task=models[0].labels.task)
    return match_labels(dataset, labels) if labels else dataset


def choose_common_labels(labels: Sequence[Labels]) -> Labels:
    """Return the labels with the most real names, which the others are matched with."""
    return max(labels, key=lambda item: count_specific_names(item.names))


def match_model_labels(by_model: Mapping[str, Labels], remedy: str) -> dict[str, StructureMatch]:
    """Match each model's labels with `choose_common_labels`, or refuse models of other tasks."""
    common = choose_common_labels(list(by_model.values()))
    common_name = next(name for name, labels in by_model.items() if labels is common)
    matches = {name: match_structures(labels, common) for name, labels in by_model.items()}
    for name, labels in by_model.items():
        if not matches[name].is_complete:
            cause = (
                f"segments other structures than {common_name}: the models have different labels, "
                f"{labels.describe()} and {common.describe()}"
            )
            raise InputError(name, cause, remedy)
    return matches


def find_ct_channels(model: Model) -> list[bool]:
    """Return whether each channel is CT: by its name, or else by its normalisation."""
    normalisation = model.members[0].plan.preprocessing.normalisation
    return [
        is_ct_name(name) or (is_generic_name(name) and channel.scheme == "ct")
        for name, channel in zip(model.channels, normalisation, strict=True)
    ]


def is_volumetric(model: Model) -> bool:
    """Return whether the model takes volumes. A 2D network may have been trained on slices."""
    is_3d = any(member.plan.ndim == 3 for member in model.members)
    return is_3d or any(event.details.get("flat") is False for event in model.history)
