"""Running a model, or an ensemble of models, on scans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from siteadapt.planner.data.name_matching import find_channel_order
from siteadapt.planner.inference.ensemble import has_common_slice_order, predict_ensemble_classes
from siteadapt.planner.inference.postprocessing import keep_largest_components
from siteadapt.planner.inference.segmenter import Segmenter
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.model.matching import get_channel_names, match_model_labels
from siteadapt.planner.model.model import Model
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.runtime.device import Device, find_device
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.tasks.decode import decode_classes
from siteadapt.planner.tasks.task import get_task_type

_FEATURE_PATCH_COUNT = 32


@dataclass(frozen=True)
class _PredictorMember:
    """One member. `channel_order` indexes the input channels, and `output_order` its outputs."""

    segmenter: Segmenter
    input_spec: InputSpec
    weight: float
    channel_order: tuple[int, ...] | None
    output_order: list[int]

    def conform_scan(self, image: Scan, name: str) -> Scan:
        if self.channel_order and len(image.array) == len(self.channel_order):
            image = image.replace_array(image.array[list(self.channel_order)])
        return self.input_spec.conform_scan(image, name)


class Predictor:
    """Predicts with one model, or with the equally weighted average of several.

    Images have the channel order of `match_to_model`. `name` identifies the scan in error messages.
    """

    def __init__(self, models: Sequence[Model], device: str | Device = "auto") -> None:
        device = find_device(device) if isinstance(device, str) else device
        self.labels = models[0].labels
        member_count = sum(len(model.members) for model in models)
        if member_count > 1 and not get_task_type(self.labels).supports_ensembles:
            raise InputError("--with", "cannot average instances", "Predict with one model")
        model_names = ["MODEL", *(f"--with (model {index})" for index in range(1, len(models)))]
        by_name = dict(zip(model_names, (model.labels for model in models), strict=True))
        matches = match_model_labels(by_name, "Combine models of the same task")
        first_match = matches[model_names[0]]
        # Outputs follow the first model, whichever labels the models were matched with.
        to_first = {common: value for value, common in first_match.values.items()}
        self._members: list[_PredictorMember] = []
        groups = []
        for model, model_name in zip(models, model_names, strict=True):
            match = matches[model_name]
            indices_by_common = {common: index for index, common in match.pairs.items()}
            order = [
                indices_by_common[first_match.pairs[index]]
                for index in range(len(indices_by_common))
            ]
            output_order = order if self.labels.regions else [0, *(index + 1 for index in order)]
            self._members += [
                _PredictorMember(
                    Segmenter(member, model.labels, device, model.reference),
                    InputSpec.from_plan(member.plan, model.source),
                    1 / len(models) / len(model.members),
                    _find_member_channels(model, models, model_name),
                    output_order,
                )
                for member in model.members
            ]
            groups.append(
                [{to_first.get(match.values.get(v, 0)) for v in g} for g in model.keep_largest]
            )
        self._keep_largest = [
            group
            for group, values in zip(models[0].keep_largest, groups[0], strict=True)
            if all(values in model_groups for model_groups in groups)
        ]

    @property
    def first_segmenter(self) -> Segmenter:
        return self._members[0].segmenter

    @property
    def networks(self) -> tuple[nn.Module, ...]:
        return tuple(network for member in self._members for network in member.segmenter.networks)

    def count_workers(self) -> int:
        """Return the number of threads that may predict at once."""
        return min(member.segmenter.count_workers() for member in self._members)

    def predict_mask(self, image: Scan, name: str) -> Scan:
        """Return a mask with the values of `labels` (the background is 0), on the image's grid."""
        return self.prepare_prediction(image, name)()

    def prepare_prediction(self, image: Scan, name: str) -> Callable[[], Scan]:
        """Preprocess `image`, and return a function that completes `predict_mask`.

        With one member, that function holds no reference to `image`, so the caller can free it.
        """
        if len(self._members) > 1:
            return partial(self._predict_ensemble_mask, image, name)
        finish_prediction = self.first_segmenter.prepare_prediction(
            self._members[0].conform_scan(image, name), name
        )
        grid = image.replace_array(np.empty((0, *image.shape)))
        return lambda: grid.replace_array(self._postprocess_classes(finish_prediction().array[0]))

    def predict_probabilities(self, image: Scan, name: str) -> Array:
        """Return a (output channel, slice, row, column) array on the image's grid."""
        total = np.zeros((self.labels.output_channel_count, *image.shape), np.float32)
        for member in self._members:
            probabilities = member.segmenter.predict_probabilities(
                member.conform_scan(image, name), name
            )
            probabilities *= member.weight
            for channel, index in zip(total, member.output_order, strict=True):
                channel += probabilities[index]
        return total

    def decode_probabilities(self, probabilities: Scan) -> Scan:
        classes = decode_classes(torch.from_numpy(probabilities.array), self.labels, threshold=0.5)
        return probabilities.replace_array(self._postprocess_classes(classes.numpy()))

    def extract_features(self, image: Scan, name: str) -> Array:
        """Return the encoder's features, with a row for each sampled patch."""
        _, network_input, prior = self.first_segmenter.preprocess_scan(
            self._members[0].conform_scan(image, name), name
        )
        return self.first_segmenter.inferer.extract_features(
            network_input, prior, _FEATURE_PATCH_COUNT
        ).numpy()

    def _predict_ensemble_mask(self, image: Scan, name: str) -> Scan:
        segmenters = [member.segmenter for member in self._members]
        is_reordered = any(m.output_order != sorted(m.output_order) for m in self._members)
        if is_reordered or not has_common_slice_order(segmenters):
            return self.decode_probabilities(
                image.replace_array(self.predict_probabilities(image, name))
            )
        images = [member.conform_scan(image, name) for member in self._members]
        weights = [member.weight for member in self._members]
        (classes,) = predict_ensemble_classes(segmenters, images, [weights], name)
        return image.replace_array(self._postprocess_classes(classes))

    def _postprocess_classes(self, classes: Array) -> Array:
        return self.labels.decode_mask(
            keep_largest_components(classes, self._keep_largest, self.labels)
        )[None]


def _find_member_channels(
    model: Model, models: Sequence[Model], model_name: str
) -> tuple[int, ...] | None:
    """Return the ensemble's index of each channel of `model`, or None if they are the same."""
    ensemble_channels = get_channel_names(models)
    if not (ensemble_channels and model.channels_named) or len(ensemble_channels) != len(
        model.channels
    ):
        return None
    order = find_channel_order(ensemble_channels, model.channels)
    if order is None:
        actual, expected = ", ".join(model.channels), ", ".join(ensemble_channels)
        cause = f"takes the channels [{actual}], not [{expected}]"
        raise InputError(model_name, cause, "Combine models with the same channels")
    return None if order == tuple(sorted(order)) else order
