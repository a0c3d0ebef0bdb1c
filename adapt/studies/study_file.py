"""The schema of a study file."""

import tomllib
from collections import Counter
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from pydantic.dataclasses import dataclass

from siteadapt.adaptation.evaluation.metrics import METRICS, Metric
from siteadapt.adaptation.methods.registry import DEFAULT_METHOD, choose_method
from siteadapt.planner.networks.registry import get_registration
from siteadapt.planner.planning.plan import STRICT_CONFIG, UNET_NAME, Configuration
from siteadapt.planner.runtime.documents import parse_document, read_document
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.plugins import load_plugins

SOURCE_ARM, CONTROL_ARM, EMA_ONLY_ARM, TARGET_TRAINED_ARM, POOLED_ARM = CONTROL_ARMS = (
    "source",
    "source-only",
    "ema-only",
    "target-trained",
    "pooled",
)
NO_METHOD = "none"
BEFORE_ADAPTATION_SUFFIX = ", before adapting"  # ends the name of an arm's own source model
_REMEDY = "Correct it; docs/studies.md lists the fields"

OpenUnitFraction = Annotated[float, Field(gt=0, lt=1)]
SiteGroup = str | Annotated[tuple[str, ...], Field(min_length=1)]  # a site, or several at once


@dataclass(frozen=True, config=STRICT_CONFIG)
class BudgetConfig:
    """The budget for training on the source. Adaptation gets the same compute again."""

    minutes: PositiveFloat | None = None
    steps: PositiveInt | None = None

    @model_validator(mode="after")
    def _validate_budget(self) -> Self:
        if (self.minutes is None) == (self.steps is None):
            raise ValueError(
                f"minutes is {self.minutes} and steps is {self.steps}; set exactly one"
            )
        return self


@dataclass(frozen=True, config=STRICT_CONFIG)
class CollectionConfig:
    """A multi-site dataset. Without `sources` or `targets`, each site has that role in turn."""

    data: str
    name: str = ""
    protocol: Literal["pairs", "leave-one-out", "one-against-all"] = "pairs"
    sources: tuple[SiteGroup, ...] = ()
    targets: tuple[SiteGroup, ...] = ()
    budget: BudgetConfig | None = None

    @property
    def title(self) -> str:
        return self.name or Path(self.data).stem


@dataclass(frozen=True, config=STRICT_CONFIG)
class Arm:
    """One experimental condition.

    `settings` configure the method. `network`, `config`, `like_nnunet` and `plan` configure the
    source model.
    """

    name: Annotated[str, Field(min_length=1)]
    method: str = DEFAULT_METHOD
    settings: dict[str, Any] = field(default_factory=dict)
    source_free: bool = False
    labels: NonNegativeInt = 0
    config: Configuration | None = None
    like_nnunet: bool = False
    plan: dict[str, Any] = field(default_factory=dict)
    network: str = UNET_NAME

    @model_validator(mode="after")
    def _validate_arm(self) -> Self:
        if self.name in CONTROL_ARMS:
            raise ValueError(f"the name {self.name} belongs to a control, which every study has")
        if self.method == NO_METHOD and (self.settings or self.source_free or self.labels):
            raise ValueError(f'the method "{NO_METHOD}" takes no settings, source_free or labels')
        return self


@dataclass(frozen=True, config=STRICT_CONFIG)
class ClusterConfig:
    """The submitit executor, and the `parameters` of its AutoExecutor."""

    executor: Literal["slurm", "local"] = "slurm"
    parameters: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, config=STRICT_CONFIG)
class Study:
    """A study file. Without `task`, it is semantic, and labels like instance ids are refused."""

    collections: Annotated[tuple[CollectionConfig, ...], Field(min_length=1)]
    title: str = "Study"
    task: Literal["semantic", "instance"] | None = None
    budget: BudgetConfig = BudgetConfig(minutes=5)
    seeds: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = (0,)
    arms: tuple[Arm, ...] = (Arm(DEFAULT_METHOD),)
    target_held_out: OpenUnitFraction = 0.5
    source_held_out: OpenUnitFraction = 0.25
    folds: Annotated[int, Field(ge=2)] = 5
    cluster: ClusterConfig | None = None
    plugins: tuple[str, ...] = ()

    @property
    def primary_metric(self) -> Metric:
        return METRICS["ap50" if self.task == "instance" else "dice"]

    @model_validator(mode="after")
    def _validate_unique_entries(self) -> Self:
        names = {
            "collections": [collection.title for collection in self.collections],
            "arms": [arm.name for arm in self.arms],
            "seeds": [str(seed) for seed in self.seeds],
        }
        for field_name, entries in names.items():
            for name, count in Counter(entries).items():
                if count > 1:
                    raise ValueError(f"{field_name} has {name} {count} times")
        return self


def read_study(path: Path) -> Study:
    """Parse the study file, load its plugins, and validate the arms' methods and networks."""
    document = read_document(
        path, "TOML", lambda content: tomllib.loads(content.decode("utf-8-sig")), _REMEDY
    )
    study = parse_document(Study, document, path, _REMEDY)
    load_plugins([path.parent / plugin for plugin in study.plugins])
    for arm in study.arms:
        try:
            if arm.method != NO_METHOD:
                choose_method(arm.method, arm.settings, arm.source_free)
            if arm.network != UNET_NAME:
                get_registration(arm.network)
        except InputError as error:
            problem = error.problems[0]
            location = f"{path}, arm {arm.name}, {problem.subject.removeprefix('--')}"
            raise InputError(location, problem.cause, problem.remedy) from error
    return study
