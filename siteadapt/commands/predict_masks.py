"""What `predict` does to a mask before it writes it: --keep-largest and --structures."""

from collections.abc import Sequence

import numpy as np

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.mask_formats import list_mask_segments
from siteadapt.planner.data.name_matching import count_specific_names
from siteadapt.planner.data.selection import StructureRequest
from siteadapt.planner.io.mask_segments import MaskSegment
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.ops.components import find_nonzero_box, label_connected_components
from siteadapt.planner.runtime.errors import InputError


def remove_smaller_components(mask: Scan, labels: Labels) -> Scan:
    """Keep each structure's largest component. The rest falls to the region around it, if any."""
    array = mask.array.copy()
    by_size = sorted(labels.structures, key=lambda structure: -len(structure.members))
    for structure in by_size:
        is_member = np.isin(array, structure.members)
        box = find_nonzero_box(is_member)
        components = label_connected_components(is_member[0][box])
        largest = np.bincount(components[components > 0], minlength=1).argmax()
        outer_values = [
            other.value
            for other in by_size
            if set(structure.members) < set(other.members) and other.value not in structure.members
        ]
        array[0][box][(components > 0) & (components != largest)] = [0, *outer_values][-1]
    return mask.replace_array(array)


def select_segments(labels: Labels, requests: Sequence[StructureRequest]) -> list[MaskSegment]:
    """Return the model's structures that `requests` name, or all if there is no request.

    A model whose structures have no real names ignores requests, unless they match.
    """
    segments = list_mask_segments(labels)
    unknown = [r.name for r in requests if not any(map(r.matches_name, labels.names))]
    if unknown and count_specific_names(labels.names):
        cause = f"names {unknown[0]}, which the model does not segment"
        raise InputError("--structures", cause, f"Choose among {', '.join(labels.names)}")
    if unknown or not requests:
        return segments
    return [s for s in segments if any(request.matches_name(s.name) for request in requests)]


def clear_other_values(mask: Scan, segments: Sequence[MaskSegment]) -> Scan:
    values = [value for segment in segments for value in segment.values]
    return mask.replace_array(mask.array * np.isin(mask.array, values))
