"""Removing the components that the shape of the source's labels rules out."""

import numpy as np
import torch
from torch import Tensor

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.io.scan import Array
from siteadapt.planner.ops.components import label_connected_components, split_by_erosion
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.reference.settings import SETTINGS
from siteadapt.planner.tasks.decode import compute_logit_margins, decode_classes

_BACKGROUND_LOGIT = 20.0


def clean_logits(logits: Tensor, extents: Array, labels: Labels, profile: SourceProfile) -> Tensor:
    """Return `logits` of a box with `extents`, with background in their spurious components."""
    classes, margins = decode_classes(logits, labels, 0), compute_logit_margins(logits, labels)
    is_spurious = find_spurious_components(
        classes.numpy(), margins.numpy(), extents / classes.shape, labels, profile
    )
    background = torch.full((len(logits), 1, 1, 1), -_BACKGROUND_LOGIT)
    background[0] *= 1 if labels.regions else -1
    return torch.where(torch.from_numpy(is_spurious), background, logits)


def find_spurious_components(
    classes: Array, support: Array, spacing: Array, labels: Labels, profile: SourceProfile
) -> Array:
    """Return the weaker components of the structures that are one component at the source.

    A component's strength is the summed `support` of its best voxels. Size is misleading: a false
    positive in the bladder is often larger than the prostate, but rarely as well supported.
    """
    is_spurious = np.zeros(classes.shape, bool)
    for index, structure in enumerate(labels.structures):
        mask = np.isin(classes, labels.get_class_indices(structure))
        # A spurious part of a nested region still belongs to the region around it.
        is_nested = any(set(structure.members) < set(each.members) for each in labels.structures)
        if labels.instances or is_nested or not (profile.single_piece[index] and mask.any()):
            continue
        volume = min(profile.volumes[index], mask.sum() * spacing.prod())
        components = (
            split_by_erosion(mask, spacing, volume)
            if profile.single_lobe[index]
            else label_connected_components(mask)
        )
        order = np.lexsort((-support[mask], components[mask]))
        ids, values = components[mask][order], support[mask][order]
        is_core = np.arange(len(ids)) - np.searchsorted(ids, ids) <= (
            SETTINGS.core_fraction * volume / spacing.prod()
        )
        strengths = np.bincount(ids, weights=values * is_core)
        is_spurious |= mask & (strengths < SETTINGS.tie_ratio * strengths.max())[components]
    return is_spurious
