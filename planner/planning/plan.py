"""A plan: the configuration of one network, as validated data. Axes are in the transposed order."""

import math
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic.dataclasses import dataclass

from siteadapt.planner.runtime.limits import MAX_VOXELS

STRICT_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False)
UNET_NAME = "unet"
BUILDER_NAME_PATTERN = r"^[A-Za-z0-9_-]+$"

Configuration = Literal["2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres"]
NormalisationScheme = Literal["zscore", "ct", "none", "rescale", "rgb"]
Sizes = tuple[PositiveInt, ...]


def _check_orientation(orientation: str) -> str:
    if len({"RLAPSI".index(end) // 2 for end in orientation}) < 3:
        raise ValueError(
            f"orientation is {orientation!r}; it needs one of R and L, of A and P, and of S and I"
        )
    return orientation


Orientation = Annotated[str, Field(pattern="^[RLAPSI]{3}$"), AfterValidator(_check_orientation)]


@dataclass(frozen=True, config=STRICT_CONFIG)
class Normalisation:
    """The intensity normalisation of one channel.

    `masked` excludes the zero background. `clip`, `mean` and `std` apply to the scheme "ct".
    """

    scheme: NormalisationScheme
    masked: bool = False
    clip: tuple[float, float] = (0.0, 0.0)
    mean: float = 0.0
    std: NonNegativeFloat = 1.0

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.scheme == "ct" and self.clip[0] >= self.clip[1]:
            raise ValueError(f'clip is {self.clip}; the scheme "ct" needs [minimum, maximum]')
        return self


@dataclass(frozen=True, config=STRICT_CONFIG)
class ReferenceFrame:
    """The mean axes of the training scans, relative to a plan's orientation.

    `rotation` is a rotation vector in degrees, in RAS coordinates. `slice_axis` is an index before
    the transposition, or None for isotropic scans. A scan that states no orientation is taken to
    have `stored_orientation`.
    """

    rotation: tuple[float, float, float]
    slice_axis: Annotated[int, Field(ge=0, le=2)] | None
    stored_orientation: Orientation


@dataclass(frozen=True, config=STRICT_CONFIG)
class PreprocessingConfig:
    """How a scan is reoriented, transposed, cropped, normalised and resampled.

    An `orientation` of None keeps the stored one. With two values in `spacing`, the first axis is
    not resampled.

    With a `frame`, an oblique stack keeps its slice axis. `spacing_in_pixels` marks an imported
    model whose reader gave every scan a spacing of 1. With `image_side`, a 2D image is first
    scaled as a whole, so that the geometric mean of its sides has that length.
    """

    orientation: Orientation | None
    transpose: tuple[int, int, int]
    spacing: tuple[PositiveFloat, ...]
    normalisation: tuple[Normalisation, ...]
    interpolation: Literal["linear", "cubic"]
    frame: ReferenceFrame | None = None
    spacing_in_pixels: bool = False
    image_side: PositiveFloat | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if sorted(self.transpose) != [0, 1, 2]:
            raise ValueError(f"transpose is {self.transpose}; it must be a permutation of 0, 1, 2")
        return self


@dataclass(frozen=True, config=STRICT_CONFIG)
class Architecture:
    """The layout of a U-Net, with one entry per stage, finest first.

    The decoder has one stage fewer.
    `encoder_depths` counts convolutions, or blocks in a residual encoder.
    `builder` names a registered network that replaces this U-Net. `relative_cost` and
    `relative_memory` are its operations and activations per voxel, divided by the U-Net's.
    The U-Net also scores `background_classes` hidden classes, which count as background.
    """

    features: Sizes
    kernels: tuple[Sizes, ...]
    strides: tuple[Sizes, ...]
    encoder_depths: Sizes
    decoder_depths: Sizes
    residual: bool = False
    builder: Annotated[str, Field(pattern=BUILDER_NAME_PATTERN)] | None = None
    relative_cost: PositiveFloat = 1.0
    relative_memory: PositiveFloat = 1.0
    background_classes: Annotated[int, Field(ge=0)] = 0

    @property
    def divisor(self) -> tuple[int, ...]:
        return tuple(math.prod(axis) for axis in zip(*self.strides, strict=True))

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        stage_count = len(self.features)
        if stage_count < 2:
            raise ValueError(f"network.features is {self.features}; it needs at least two stages")
        for name in ("kernels", "strides", "encoder_depths", "decoder_depths"):
            expected = stage_count - 1 if name == "decoder_depths" else stage_count
            if (actual := len(getattr(self, name))) != expected:
                raise ValueError(
                    f"network.{name} has {actual} entries; "
                    f"expected {expected}, since network.features has {stage_count}"
                )
        for index, kernel in enumerate(self.kernels):
            if any(size % 2 == 0 for size in kernel):
                raise ValueError(f"network.kernels[{index}] is {kernel}; every size must be odd")
        if any(step != 1 for step in self.strides[0]):
            raise ValueError(f"network.strides[0] is {self.strides[0]}; every stride must be 1")
        return self


@dataclass(frozen=True, config=STRICT_CONFIG)
class TrainingConfig:
    """Training hyperparameters. `steps` applies unless the command has its own budget.

    The "scanner" augmentation is nnU-Net's plus transforms that simulate a change of scanner.
    `foreground_share` is the fraction of patches centred on foreground, and `convolved_share` the
    probability of a random convolution.
    """

    batch: PositiveInt
    steps: PositiveInt
    optimiser: Literal["muon", "adamw", "sgd", "adam"]
    learning_rate: PositiveFloat
    batch_dice: bool
    augmentation: Literal["scanner", "nnunet"]
    mirror_axes: tuple[int, ...]
    foreground_share: Annotated[float, Field(ge=0, le=1)] = 0.33
    convolved_share: Annotated[float, Field(ge=0, le=1)] = 0.0


@dataclass(frozen=True, config=STRICT_CONFIG)
class InferenceConfig:
    """Sliding-window settings. `mirror` averages flips along `training.mirror_axes`.

    With `alternate_flips`, tiles that mostly overlap share two passes instead of each running both.
    """

    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.5
    mirror: bool = False
    alternate_flips: bool = False


@dataclass(frozen=True, config=STRICT_CONFIG)
class InstanceConfig:
    """How instances are represented and separated. Lengths are in the spacing's unit.

    `length` is that of the longest objects, and `smallest` the minimum area or volume that is kept.
    An object is also dropped if its mean probability is under `least_sureness`.
    """

    representation: Literal["boundary", "flows"]
    length: PositiveFloat
    boundary_width: PositiveFloat
    smallest: NonNegativeFloat
    object_threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    marker_threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    least_sureness: Annotated[float, Field(ge=0, lt=1)] = 0.8


@dataclass(frozen=True, config=STRICT_CONFIG)
class Plan:
    """Everything that defines one network and its training. `reasons` explains each choice."""

    configuration: Configuration
    preprocessing: PreprocessingConfig
    patch: Sizes
    network: Architecture
    training: TrainingConfig
    inference: InferenceConfig
    reasons: dict[str, str] = field(default_factory=dict, compare=False)
    objects: InstanceConfig | None = None

    @property
    def ndim(self) -> int:
        return 2 if self.configuration == "2d" else 3

    def fill_orientation(self, orientation: str | None, frame: ReferenceFrame | None) -> Self:
        """Return the plan with `orientation` and `frame`, unless it has an orientation."""
        if self.preprocessing.orientation:
            return self
        preprocessing = replace(self.preprocessing, orientation=orientation, frame=frame)
        return replace(self, preprocessing=preprocessing)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        per_axis: dict[str, Sequence[Sequence[float]]] = {
            "patch": [self.patch],
            "preprocessing.spacing": [self.preprocessing.spacing],
            "network.kernels": self.network.kernels,
            "network.strides": self.network.strides,
        }
        for name, entries in per_axis.items():
            for entry in entries:
                if len(entry) != self.ndim:
                    raise ValueError(
                        f"{name} needs {self.ndim} values for {self.configuration}, but has {entry}"
                    )
        divisor = self.network.divisor
        if any(size % step for size, step in zip(self.patch, divisor, strict=True)):
            raise ValueError(
                f"patch must be a multiple of {list(divisor)}, the product of network.strides, "
                f"but is {list(self.patch)}"
            )
        if (voxel_count := self.training.batch * math.prod(self.patch)) > MAX_VOXELS:
            raise ValueError(
                f"patch times training.batch is {voxel_count:,} voxels, "
                f"over the limit of {MAX_VOXELS:,}"
            )
        if self.objects and self.configuration == "3d_cascade_fullres":
            raise ValueError("objects is set, but 3d_cascade_fullres cannot separate instances")
        if self.patch == divisor:
            raise ValueError(
                f"patch is {list(self.patch)}, which leaves a single voxel for the last stage; "
                "enlarge it"
            )
        if not set(self.training.mirror_axes) <= set(range(self.ndim)):
            raise ValueError(
                f"training.mirror_axes is {list(self.training.mirror_axes)}; "
                f"each axis must be between 0 and {self.ndim - 1}"
            )
        return self
