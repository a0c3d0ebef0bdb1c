"""The signals that are monitored, measured on one scan without its label."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.planning.length_units import SpacingMetadata, find_unit_factor

if TYPE_CHECKING:
    from siteadapt.planner.inference.predictor import Predictor
    from siteadapt.planner.model.model import Model

GEOMETRY, INTENSITY = "geometry", "intensity"
FEATURES, VOLUMES, ESTIMATED_DICE = "features", "volumes", "estimated_dice"
INPUT_GROUPS = (GEOMETRY, INTENSITY)  # the groups that do not depend on the model's weights
GROUPS = (*INPUT_GROUPS, FEATURES, VOLUMES, ESTIMATED_DICE)

_MAX_SAMPLE_SIZE = 2**20  # voxels of a channel
_GEOMETRY_DIGITS = 3  # significant digits; a change of file format alters later ones


@dataclass(frozen=True)
class Measurement:
    """`signals` has the values by group and name. `features` are the mean encoder features.

    `is_unseen` is false if the model was trained on the scan or adapted to it. It would score such
    a scan too well, so that has only the signals of `INPUT_GROUPS`.
    """

    signals: dict[str, dict[str, float]]
    features: tuple[float, ...]
    is_unseen: bool = True


class ScanMeasurer:
    """Segments and assesses scans. The signal names depend only on the model."""

    def __init__(self, model: "Model", predictor: "Predictor") -> None:
        from siteadapt.adaptation.quality.assessor import Assessor
        from siteadapt.planner.preprocessing.input_spec import InputSpec

        self._model, self._predictor = model, predictor
        self._assessor = Assessor(model, predictor)
        self._input_spec = InputSpec.from_plan(model.members[0].plan, model.source)

    def measure_scan(self, image: Scan, name: str, is_unseen: bool) -> Measurement:
        conformed = self._input_spec.conform_scan(image, name)
        oriented = image.to_orientation("SAR")  # the storage order is no part of the acquisition
        spacing = _get_spacing(oriented, self._input_spec.lengths)
        signals = {
            GEOMETRY: _measure_geometry(oriented, spacing),
            INTENSITY: _measure_intensities(conformed.to_orientation("SAR"), self._model.channels),
        }
        if not is_unseen:
            return Measurement(signals, (), is_unseen)
        mask = self._predictor.predict_mask(image, name)
        assessment = self._assessor.assess_mask(image, mask, name)
        dice, novelty = assessment.dice, assessment.novelty
        signals |= {
            FEATURES: {} if novelty is None else {"novelty": novelty},
            VOLUMES: self._measure_volumes(mask, float(spacing.prod())),
            ESTIMATED_DICE: (
                {"uncalibrated quality": assessment.quality}
                if dice is None
                else {"estimated Dice": dice}
            ),
        }
        features = tuple(_round_significant(value, 5) for value in assessment.features)
        return Measurement(signals, features, is_unseen)

    def _measure_volumes(self, mask: Scan, voxel_volume: float) -> dict[str, float]:
        """Return each structure's volume in ml, or its area where the model takes 2D images."""
        labels = self._model.labels
        counts = dict(zip(*np.unique_counts(mask.array[mask.array > 0]), strict=True))
        if labels.instances:
            return {
                "object count": float(len(counts)),
                "total object size": voxel_volume * int(sum(counts.values())),
            }
        return {
            f"size of structure {structure.name}": voxel_volume
            * int(sum(counts.get(value, 0) for value in structure.members))
            for structure in labels.structures
        }


def _get_spacing(image: Scan, model_lengths: SpacingMetadata) -> Array:
    """Return the spacing in the model's unit. It is 1 where unstated, and across a 2D image."""
    lengths = SpacingMetadata.from_scan(image)
    if not lengths.spacing and not lengths.pixel_size:
        return np.ones(3)
    spacing = np.array(lengths.spacing or (1.0, *(lengths.pixel_size or ())))
    factor = find_unit_factor(lengths.resolution, model_lengths.resolution)
    return np.where(np.equal(image.shape, 1), 1.0, factor * spacing)


def _measure_geometry(image: Scan, spacing: Array) -> dict[str, float]:
    quantities = {"spacing": spacing, "field of view": spacing * image.shape}
    return {
        f"{quantity} along {axis}": _round_significant(value, _GEOMETRY_DIGITS)
        for quantity, values in quantities.items()
        for axis, value in zip("xyz", values[::-1], strict=True)
    }


def _measure_intensities(image: Scan, channel_names: tuple[str, ...]) -> dict[str, float]:
    """Return each channel's mean, standard deviation and noise, without its padding.

    Noise is the mean absolute second difference along x, relative to the standard deviation.
    """
    signals: dict[str, float] = {}
    axis = 2 if image.shape[2] > 2 else 1
    for channel_name, channel in zip(channel_names, image.array, strict=True):
        lines = np.moveaxis(channel, axis, -1)
        step = int(np.ceil(np.sqrt(channel.size / _MAX_SAMPLE_SIZE)))
        lines = lines[::step, ::step] if len(lines) > 1 else lines[:, :: step**2]
        lines = lines.astype(np.float64)
        is_content = lines > lines.min()
        values = lines[is_content] if is_content.any() else lines.ravel()
        differences = np.abs(np.diff(lines, 2))[is_content[..., 1:-1]]
        std = float(values.std())
        suffix = f" of {channel_name}" if len(channel_names) > 1 else ""
        signals |= {
            f"mean intensity{suffix}": float(values.mean()),
            f"contrast{suffix}": std,
            f"noise{suffix}": float(differences.mean()) / std if std and differences.size else 0.0,
        }
    return signals


def _round_significant(value: float, digit_count: int) -> float:
    return float(f"{value:.{digit_count}g}")
