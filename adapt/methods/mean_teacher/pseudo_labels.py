"""Turning the predictions of the U-Net and of the reference model into a pseudo-label."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from siteadapt.adaptation.methods.adaptation_data import AdaptationData, ReferenceScan
from siteadapt.planner.data.labels import IGNORE_INDEX
from siteadapt.planner.io.scan import Array
from siteadapt.planner.reference.agreement import blend_logits
from siteadapt.planner.reference.cleaning import find_spurious_components
from siteadapt.planner.reference.settings import SETTINGS
from siteadapt.planner.tasks.decode import compute_foreground_logits, compute_logit_margins


@dataclass(frozen=True)
class PseudoLabel:
    """`corrected_indices` are the flat indices of the voxels at which the U-Net was overruled."""

    classes: Tensor
    corrected_indices: Array


def make_pseudo_label(
    slabs: Iterable[Tensor],
    scan: ReferenceScan,
    weight: float,
    data: AdaptationData,
    zoom: float = 1.0,
    use_filtering: bool = True,
) -> PseudoLabel | None:
    """Blend the U-Net's `slabs` of logits with the reference's, which count with `weight`.

    Return None if the result lacks the structures that every source scan has.
    """
    labels, volume = data.labels, scan.volume
    network_margins, network_foreground, margins = list[Tensor](), list[Tensor](), list[Tensor]()

    def record_network(slab: Tensor) -> Tensor:
        network_margins.append(compute_logit_margins(slab, labels))
        network_foreground.append(compute_foreground_logits(slab, labels) > 0)
        return slab

    def record_blend(blended: Iterable[Tensor]) -> Iterator[Tensor]:
        for slab in blended:
            margins.append(compute_logit_margins(slab, labels))
            yield slab

    blended = blend_logits(map(record_network, slabs), scan.logits, volume.shape, weight)
    spacing = volume.spacing * (1, zoom, zoom)
    classes = data.task.decode_to_classes(record_blend(blended), volume.shape, spacing).numpy()
    margin = torch.cat(margins).numpy()
    # A confident U-Net that the reference overrules is an error to learn from, not a doubt.
    is_uncertain = np.maximum(margin, torch.cat(network_margins).numpy()) < SETTINGS.min_margin
    is_ignored = data.task.select_ignored_voxels(is_uncertain, classes)
    if use_filtering and data.profile:
        is_spurious = find_spurious_components(classes, margin, spacing, labels, data.profile)
        classes[is_spurious], is_ignored[is_spurious] = 0, False
        if max(data.profile.presence) >= SETTINGS.min_required_presence and not classes.any():
            return None
    corrected = np.flatnonzero(
        ((classes > 0) != torch.cat(network_foreground).numpy()) & ~is_ignored
    )
    classes[is_ignored] = IGNORE_INDEX
    return PseudoLabel(torch.from_numpy(classes), corrected)
