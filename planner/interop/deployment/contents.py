"""What both kinds of export hold: the networks, the pipeline's settings and its scripts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from siteadapt.planner.inference.sliding_window import list_flip_axes
from siteadapt.planner.interop.deployment import scripts
from siteadapt.planner.interop.deployment.scripts.unet import UNet
from siteadapt.planner.io.grids import make_unpositioned_scan
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.networks.build import Weights, load_network
from siteadapt.planner.planning.intensity_units import SOFT_TISSUE_WINDOW
from siteadapt.planner.planning.orientation import Axes, AxisMap, map_scan_axes
from siteadapt.planner.planning.plan import Plan, PreprocessingConfig
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.version import VERSION

Document = dict[str, Any]

SETTINGS_FILE = "pipeline.json"
_COMMON_SCRIPTS = ("__init__", "geometry", "image_files", "intensities", "modality", "pipeline")
COMMON_REQUIREMENTS = ("nibabel", "numpy", "pillow", "scipy", "SimpleITK")


class _FinestOutput(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)[0]


@dataclass(frozen=True, eq=False)
class NetworkExport:
    """One fold of one stage of `model`. `name` is the stem of its file."""

    name: str
    model: Model
    plan: Plan
    weights: Weights

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one patch, as (channel, *patch)."""
        is_cascade = self.plan.configuration == "3d_cascade_fullres"
        prior_count = len(self.model.labels.values) - 1 if is_cascade else 0
        return (len(self.model.channels) + prior_count, *self.plan.patch)

    def get_unet_arguments(self) -> Document:
        names = ("features", "kernels", "strides", "encoder_depths", "decoder_depths", "residual")
        return {
            "in_channels": self.input_shape[0],
            "out_channels": self.model.labels.output_channel_count,
            "background_classes": self.plan.network.background_classes,
        } | {name: getattr(self.plan.network, name) for name in names}

    def build_module(self) -> nn.Module:
        """Return a module in eval mode that maps patches to one tensor of logits."""
        if self.plan.network.builder:
            return _FinestOutput(load_network(self.plan, self.model.labels, self.weights)).eval()
        module = UNet(**self.get_unet_arguments())
        module.load_state_dict(self.weights)
        return module.eval()

    def make_example_input(self) -> tuple[Tensor, tuple[dict[int, Any]] | None]:
        """Return an input to trace with, and its dynamic axes. Only the U-Net takes any batch."""
        if self.plan.network.builder:
            return torch.zeros(1, *self.input_shape), None
        return torch.zeros(2, *self.input_shape), ({0: torch.export.Dim("sample")},)

    @contextmanager
    def explain_export_errors(self) -> Iterator[None]:
        """Convert the error of tracing a registered network to an InputError."""
        try:
            yield
        except Exception as error:  # tracing runs the network's own code
            if not self.plan.network.builder:
                raise
            raise InputError(
                f"network {self.plan.network.builder!r}",
                f"cannot be exported ({str(error).strip().partition(chr(10))[0]})",
                "Make it traceable with torch.export, or use it with siteadapt predict",
            ) from error


def describe_model(model: Model) -> tuple[Document, list[NetworkExport]]:
    """Return the settings of `scripts.pipeline`, and the networks that they refer to by index."""
    networks: list[NetworkExport] = []
    is_single = sum(len(s.folds) for m in model.members for s in m.iterate_stages()) == 1

    def describe_stage(stage: EnsembleMember) -> Document:
        previous = stage.previous and describe_stage(stage.previous)
        plan, first_index = stage.plan, len(networks)
        networks.extend(
            NetworkExport("model" if is_single else f"model-{index}", model, plan, weights)
            for index, weights in enumerate(stage.folds, first_index)
        )
        return {
            "orientation": _describe_orientation(plan.preprocessing),
            "normalisation": list(map(asdict, plan.preprocessing.normalisation)),
            "spacing": plan.preprocessing.spacing,
            "interpolation": plan.preprocessing.interpolation,
            "patch": plan.patch,
            "overlap": plan.inference.overlap,
            "flips": list_flip_axes(plan),
            "alternate_flips": plan.inference.alternate_flips,
            "networks": list(range(first_index, len(networks))),
            "previous": previous,
        }

    members = list(map(describe_stage, model.members))
    labels, spec = model.labels, InputSpec.from_plan(model.members[0].plan, model.source)
    region_values = [item.value for item in labels.structures if labels.regions]
    settings = {
        "siteadapt_version": VERSION,
        "channels": model.channels,
        "8_bit_channels": [index for index, unit in enumerate(spec.units) if unit.is_8_bit],
        "modality_windows": _describe_modality_windows(spec),
        "is_volumetric": spec.is_volumetric,
        "source_spacing": spec.lengths.spacing,
        "source_pixel_size": spec.lengths.pixel_size,
        "default_spacing": spec.default_spacing or spec.lengths.spacing or (1.0, 1.0, 1.0),
        "networks": [network.name for network in networks],
        "members": members,
        "outputs": labels.names if labels.regions else ("background", *labels.names),
        "region_classes": list(map(labels.values.index, region_values)),
        "keep_largest": [list(map(labels.values.index, group)) for group in model.keep_largest],
        "class_values": list(map(labels.swap_background, labels.values)),
    }
    return settings, networks


def copy_scripts(directory: Path, names: Iterable[str]) -> None:
    """Copy the pipeline's modules, and the modules `names`, to `directory/scripts`."""
    for name in (*_COMMON_SCRIPTS, *names):
        source = resources.files(scripts).joinpath(f"{name}.py").read_bytes()
        write_atomically(directory / "scripts" / f"{name}.py", source)


def _describe_modality_windows(spec: InputSpec) -> Document:
    """Return the windows of `ChannelUnit.convert_modality`, where `spec` applies it."""
    unit, *other_units = spec.units
    if other_units or not spec.is_volumetric:
        return {}
    if unit.scheme == "zscore" and unit.is_known_as_non_ct:
        return {"for_ct": SOFT_TISSUE_WINDOW}
    return {"for_non_ct": unit.clip} if unit.clip and unit.hounsfield else {}


def _describe_orientation(preprocessing: PreprocessingConfig) -> Document:
    orientation, frame = preprocessing.orientation, preprocessing.frame
    unpositioned_map = map_scan_axes(make_unpositioned_scan(np.empty(0)), orientation, frame)
    axes = None
    if orientation and frame:
        axes = Axes.from_frame(orientation, frame)
    elif orientation:
        axes = Axes(AxisMap.from_orientations("RAS", orientation).matrix)
    return {
        "directions": axes and axes.directions.tolist(),
        "is_nearest_axis": frame is None,
        "slice_axis": axes and axes.slice_axis,
        "plane": axes and axes.plane,
        "axis_map_without_position": unpositioned_map.matrix.tolist(),
        "transpose": preprocessing.transpose,
    }
