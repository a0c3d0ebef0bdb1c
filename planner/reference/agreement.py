"""The agreement of a mask with the reference model, and the blend of two predictions."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from siteadapt.planner.data.labels import IGNORE_INDEX, Labels
from siteadapt.planner.preprocessing.resample import Resizer, zip_slabs
from siteadapt.planner.tasks.decode import (
    compute_structure_probabilities,
    decode_classes,
)


def sample_nearest(classes: Tensor, shape: Sequence[int]) -> Tensor:
    return functional.interpolate(classes[None, None], tuple(shape), mode="nearest-exact")[0, 0]


def compute_agreement(classes: Tensor, logits: Tensor, labels: Labels) -> float | None:
    """Return the soft Dice of `classes` with the reference's `logits`, or None if both are empty.

    It is the mean over the structures that either one finds. Both cover the same box, on any grid.
    """
    indices = sample_nearest(classes, logits.shape[1:]).numpy()
    is_annotated = torch.from_numpy(indices != IGNORE_INDEX)
    scores = []
    for structure, probabilities in zip(
        labels.structures, compute_structure_probabilities(logits, labels), strict=True
    ):
        mask = torch.from_numpy(np.isin(indices, labels.get_class_indices(structure)))
        total = probabilities[is_annotated]
        if mask.any() or (total > 0.5).any():
            scores.append(float(2 * probabilities[mask].sum() / (mask.sum() + total.sum())))
    return float(np.mean(scores)) if scores else None


def compute_confidence(logits: Tensor, labels: Labels) -> float | None:
    """Return the reference's agreement with its own mask, or None if that is empty."""
    return compute_agreement(decode_classes(logits, labels, threshold=0), logits, labels)


def compute_mean_score(scores: Iterable[float | None]) -> float:
    """Return the mean of the `scores` that are defined, or 0 if none is."""
    return float(np.mean([score for score in scores if score is not None] or 0))


def resize_logits(logits: Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
    """Yield the reference's `logits` in slabs, on a grid of `shape`."""
    return Resizer(tuple(logits.shape[1:]), tuple(shape), None).resize_slabs([logits])


def blend_logits(
    slabs: Iterable[Tensor], logits: Tensor, shape: Sequence[int], weight: float
) -> Iterator[Tensor]:
    """Average the logits of the U-Net's `slabs` and, with `weight`, of the reference's.

    The result is slabs on the U-Net's grid of `shape`. In a mean of probabilities, the network with
    the larger weight would keep each of its confident errors.
    """
    if not weight:
        yield from slabs
        return
    for slab, other in zip_slabs([iter(slabs), resize_logits(logits, shape)]):
        yield torch.cat([slab[: len(other)].lerp(other, weight), slab[len(other) :]])
