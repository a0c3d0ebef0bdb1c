"""Averaging the probabilities of several members."""

from collections.abc import Sequence

import numpy as np
import torch

from siteadapt.planner.inference.segmenter import Segmenter
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.preprocessing.resample import zip_slabs
from siteadapt.planner.tasks.decode import compute_probabilities, decode_classes


def has_common_slice_order(segmenters: Sequence[Segmenter]) -> bool:
    """Return whether all members stream a scan's slices in the same order."""
    configs = (segmenter.plan.preprocessing for segmenter in segmenters)
    return len({(config.orientation, config.frame, config.transpose) for config in configs}) == 1


def predict_ensemble_classes(
    segmenters: Sequence[Segmenter],
    images: Sequence[Scan],
    weight_sets: Sequence[Sequence[float]],
    name: str,
) -> list[Array]:
    """Return a mask of class indices for each of `weight_sets`, which have a weight per member.

    The members need a common slice order, so that no whole volume of probabilities is stored.
    """
    labels = segmenters[0].labels
    transforms, streams = zip(
        *(
            member.predict_logits(image, name)
            for member, image in zip(segmenters, images, strict=True)
        ),
        strict=True,
    )
    masks = [
        images[0].replace_array(np.zeros((1, *images[0].shape), np.uint8)) for _ in weight_sets
    ]
    views = [transforms[0].get_streaming_view(mask)[0] for mask in masks]
    offset = 0
    for slabs in zip_slabs(streams):
        probabilities = torch.stack([compute_probabilities(slab, labels) for slab in slabs])
        rows = slice(offset, offset + slabs[0].shape[1])
        for view, weights in zip(views, weight_sets, strict=True):
            mean = torch.tensordot(torch.tensor(weights, dtype=torch.float32), probabilities, 1)
            view[rows] = decode_classes(mean, labels, threshold=0.5).numpy()
        offset = rows.stop
    return [mask.array[0] for mask in masks]
