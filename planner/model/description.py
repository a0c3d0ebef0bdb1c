"""What a model expects and segments, and where it came from, as plain data."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from siteadapt.planner.model.history import MERGE_COMMAND, HistoryEvent, SiteRecord
from siteadapt.planner.model.matching import find_ct_channels, is_volumetric
from siteadapt.planner.model.model import Model


@dataclass(frozen=True)
class ExpectedInputs:
    """`spacing_mm` is the training scans' median, if known.

    Without `is_reoriented`, scans must be stored with the axes of the training files.
    """

    dimensions: int
    channels: tuple[str, ...]
    ct_channels: tuple[str, ...]
    spacing_mm: tuple[float, ...] | None
    is_reoriented: bool


@dataclass(frozen=True)
class NetworkSummary:
    network: str
    configuration: str
    fold_count: int


@dataclass(frozen=True)
class LineageStep:
    """A command and the model that it made. What an older release did not record is None.

    `number` counts from 1, and `parent_steps` are the numbers of the steps that it continued.
    """

    number: int
    checksum: str | None
    parent_steps: tuple[int, ...]
    parents: tuple[str, ...]
    command: str
    siteadapt_version: str
    date: datetime.date | None
    note: str | None
    labelled_scan_count: int
    unlabelled_scan_count: int
    sites: tuple[SiteRecord, ...]
    details: dict[str, str | int | float | bool | None]


@dataclass(frozen=True)
class ModelDescription:
    """`structures` has each structure's mask values. The last step of `lineage` is this model."""

    checksum: str
    inputs: ExpectedInputs
    task: str
    structures: dict[str, tuple[int, ...]]
    networks: tuple[NetworkSummary, ...]
    reference_encoder: str | None
    blend_weight: float | None
    lineage: tuple[LineageStep, ...]

    @classmethod
    def from_model(cls, model: Model, checksum: str) -> Self:
        labels, reference = model.labels, model.reference
        return cls(
            checksum,
            _describe_inputs(model),
            labels.task,
            {s.name: tuple(map(labels.swap_background, s.members)) for s in labels.structures},
            tuple(
                NetworkSummary(s.plan.network.builder or "unet", s.plan.configuration, len(s.folds))
                for s in model.stages
            ),
            reference.encoder if reference else None,
            reference.blend.weight if reference and reference.blend else None,
            _trace_lineage(model.history, checksum),
        )


def _describe_inputs(model: Model) -> ExpectedInputs:
    source, is_3d = model.source, is_volumetric(model)
    is_ct = find_ct_channels(model)
    return ExpectedInputs(
        3 if is_3d else 2,
        model.channels,
        tuple(name for index, name in enumerate(model.channels) if is_ct[index]),
        (source.spacing if is_3d else source.pixel_size) if source else None,
        model.members[0].plan.preprocessing.orientation is not None,
    )


def _trace_lineage(history: Sequence[HistoryEvent], checksum: str) -> tuple[LineageStep, ...]:
    """Return a step for each event. A step's checksum is stored in the event that continued it."""
    parent_steps: dict[int, tuple[int, ...]] = {1: ()}
    parent_steps |= {number: (number - 1,) for number in range(2, len(history) + 1)}
    for number, event in enumerate(history, 1):
        if event.command == MERGE_COMMAND:
            branches = range(number - len(event.parents), number)
            parent_steps |= dict.fromkeys(branches, (branches.start - 1,))
            parent_steps[number] = tuple(branches)
    checksums = {len(history): checksum}
    for number, event in enumerate(history, 1):
        checksums.update(zip(parent_steps[number], event.parents, strict=False))
    return tuple(
        LineageStep(
            number,
            checksums.get(number),
            parent_steps[number],
            event.parents,
            event.command,
            event.siteadapt_version,
            event.date,
            event.note,
            len(event.trained),
            len(event.adapted),
            event.sites,
            event.details,
        )
        for number, event in enumerate(history, 1)
    )
