"""Preprocessed cases, from which training samples patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from siteadapt.planner.data.labels import IGNORE_INDEX, Labels
from siteadapt.planner.io.scan import Array
from siteadapt.planner.preprocessing.cache import Cache, Tensors, get_open_entry
from siteadapt.planner.tasks.task import get_task_type

_POSITIONS_PER_CLASS = 2000
_SLAB_VOXELS = 2**22


class CachedTensors:
    """A cache entry that is read by region, so that memory does not grow with the case count."""

    def __init__(self, cache: Cache, key: object, create_tensors: Callable[[], Tensors]) -> None:
        self._get_or_create_path = lambda: cache.get_or_create(key, create_tensors)
        self._path = self._get_or_create_path()

    def read_tensor(self, name: str, region: tuple[slice, ...] = (slice(None),)) -> Tensor:
        return get_open_entry(self.open_file).get_slice(name)[region]

    def get_shape(self, name: str) -> tuple[int, ...]:
        return tuple(get_open_entry(self.open_file).get_slice(name).get_shape())

    def list_names(self) -> list[str]:
        return get_open_entry(self.open_file).keys()

    def open_file(self) -> Any:
        if not self._path.exists():  # the user deleted the cache directory during the run
            self._get_or_create_path()
        return safe_open(self._path, "pt")


@dataclass(frozen=True, eq=False)
class Volume:
    """A case on the network's grid.

    `tensors` holds "image" and "spacing", and for a labelled case "classes", "positions" and
    "component_counts". A cascade's `prior` holds the "classes" that its first stage predicted.
    `pseudo_labels` replaces the stored labels. `intensity_transform` is applied on each read.
    """

    tensors: CachedTensors
    prior: CachedTensors | None = None
    pseudo_labels: Tensors | None = None
    intensity_transform: Callable[[Tensor], Tensor] | None = None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.tensors.get_shape("image")[1:]

    @cached_property
    def is_labelled(self) -> bool:
        return self.pseudo_labels is not None or "classes" in self.tensors.list_names()

    @property
    def spacing(self) -> Array:
        return self.tensors.read_tensor("spacing").numpy()

    def read_image(self, box: tuple[slice, ...] = ()) -> Tensor:
        image = self.tensors.read_tensor("image", (slice(None), *box))
        return self.intensity_transform(image) if self.intensity_transform else image

    def read_prior_classes(self, box: tuple[slice, ...] = (slice(None),)) -> Tensor | None:
        return self.prior.read_tensor("classes", box) if self.prior else None

    def read_classes(self, box: tuple[slice, ...] = (slice(None),)) -> Tensor:
        if not self.is_labelled:
            return torch.tensor(IGNORE_INDEX, dtype=torch.uint8).expand(self.shape)[box]
        return (
            self.pseudo_labels["classes"][box]
            if self.pseudo_labels
            else self.tensors.read_tensor("classes", box)
        )

    def read_positions(self) -> Tensor:
        return (
            self.pseudo_labels["positions"]
            if self.pseudo_labels
            else self.tensors.read_tensor("positions")
        )


def select_evenly_spaced[T](items: Sequence[T], count: int) -> list[T]:
    """Return up to `count` of `items`, at evenly spaced indices."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def make_label_tensors(
    classes: Tensor, labels: Labels, extra_positions: Array | None = None
) -> Tensors:
    """Return `classes` and the candidate patch centres: a row of flat indices per structure.

    A row sampled from `extra_positions` is prepended if there are any. The last row samples all
    annotated voxels. A row holds -1 if it has no candidate.
    """
    flat_classes = get_task_type(labels).select_patch_centres(classes.numpy()).reshape(-1)
    rng = np.random.default_rng(0)
    counts = torch.bincount(torch.from_numpy(flat_classes), minlength=IGNORE_INDEX + 1).numpy()
    keep_probabilities = np.minimum(1, _POSITIONS_PER_CLASS / np.maximum(counts, 1)).astype(
        np.float32
    )
    slabs = (
        (offset, flat_classes[offset : offset + _SLAB_VOXELS])
        for offset in range(0, len(flat_classes), _SLAB_VOXELS)
    )
    sampled_indices = np.concatenate(
        [
            offset + np.flatnonzero(rng.random(len(slab), np.float32) < keep_probabilities[slab])
            for offset, slab in slabs
        ]
    )
    groups = [*map(labels.get_class_indices, labels.structures), range(len(labels.values))]
    positions = np.full((len(groups), _POSITIONS_PER_CLASS), -1, np.int32)
    for row, group in zip(positions, groups, strict=True):
        candidates = sampled_indices[np.isin(flat_classes[sampled_indices], group)]
        if candidates.size:
            weights = 1 / keep_probabilities[flat_classes[candidates]].astype(float)
            row[:] = rng.choice(candidates, len(row), p=weights / weights.sum())
    if extra_positions is not None and extra_positions.size:
        positions = np.vstack(
            [rng.choice(extra_positions, _POSITIONS_PER_CLASS).astype(np.int32), positions]
        )
    return {"classes": classes, "positions": torch.from_numpy(positions)}
