"""Modality dropout, which imitates a site that replaces a missing MR sequence."""

from collections.abc import Sequence

from numpy.random import Generator
from torch import Tensor

from siteadapt.planner.planning.plan import Plan

_DROPOUT_PROBABILITY = 0.25
_ZERO_FILL_PROBABILITY = 0.2


def find_dropout_channels(plan: Plan) -> list[int]:
    """Return the channels that may replace each other, which excludes CT and colour channels."""
    schemes = plan.preprocessing.normalisation
    channels = [index for index, scheme in enumerate(schemes) if scheme.scheme == "zscore"]
    return channels if plan.preprocessing.orientation and len(channels) > 1 else []


def apply_modality_dropout(patch: Tensor, channels: Sequence[int], rng: Generator) -> Tensor:
    """With `_DROPOUT_PROBABILITY`, replace some of `channels` by zeros or by one that is kept.

    `patch` is (channel, *spatial), and is not modified.
    """
    if rng.random() >= _DROPOUT_PROBABILITY:
        return patch
    kept, *candidates = rng.permutation(channels).tolist()
    replacement = 0.0 if rng.random() < _ZERO_FILL_PROBABILITY else patch[kept]
    result = patch.clone()
    # Indexing with a list would synchronise with a GPU.
    for channel in candidates[: rng.integers(len(candidates)) + 1]:
        result[channel] = replacement
    return result
