"""Read a label that consists of named masks, of several raters' files, or of both."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from siteadapt.planner.data.case import Case, LabelPart
from siteadapt.planner.data.labels import BINARY_FOREGROUNDS
from siteadapt.planner.data.name_matching import is_generic_name
from siteadapt.planner.io.formats import DICOM, detect_format, get_format_suffix
from siteadapt.planner.io.grids import align_to_grid, pad_to_grid
from siteadapt.planner.io.reading import read_label
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.io.segments import ImageReader, Segment, list_segments
from siteadapt.planner.runtime.errors import InputError

_MAX_GREY_FRACTION = 0.01


class NonBinaryMaskError(InputError):
    """A file that stands for one structure holds several values."""


@dataclass(frozen=True, eq=False)
class Overlay:
    """Masks in one array: a voxel of `codes` indexes the `combinations` of keys that cover it."""

    codes: Scan
    combinations: tuple[frozenset[int], ...]

    def count_voxels(self) -> dict[frozenset[int], int]:
        counts = np.zeros(len(self.combinations), int)
        for plane in self.codes.array[0]:
            counts += np.bincount(plane[plane > 0], minlength=len(counts))
        return {keys: int(n) for keys, n in zip(self.combinations, counts, strict=True) if n}


def group_by_rater(case: Case) -> list[list[LabelPart]]:
    """Return the label files of each rater of a labelled case."""
    groups = defaultdict(list)
    for part in case.label_parts or [LabelPart(case.label or case.images[0])]:
        groups[part.rater].append(part)
    return list(groups.values())


def list_part_segments(parts: Sequence[LabelPart]) -> list[tuple[Path, Segment]]:
    """Return the named masks of `parts`. The names in a header precede those of files."""
    read_file = lru_cache(maxsize=1)(read_label)

    def read_values(part: LabelPart, _: ImageReader) -> Scan:
        label = read_file(part.path)
        return label.replace_array(np.isin(label.array, part.values))

    segments = []
    for part in parts:
        found = list_segments(part.path)
        if part.structure and part.values:
            found = [Segment(part.structure, partial(read_values, part))]
        elif part.structure and not found:
            found = [Segment(part.structure, partial(read_binary_mask, part.path))]
        elif part.structure and len(found) == 1 and is_generic_name(found[0].name):
            found = [Segment(part.structure, found[0].read_mask)]
        segments += [(part.path, segment) for segment in found]
    return segments


def pad_label(label: Scan, image: Scan, path: Path) -> Scan:
    """Pad a cropped label. The origins of Slicer's files and of DICOM objects are reliable."""
    is_reliable = get_format_suffix(path) == ".seg.nrrd" or detect_format(path) == DICOM
    return pad_to_grid(label, image, trust_origin=is_reliable)


def overlay_masks(
    masks: Iterable[tuple[int, Path, Scan]], read_image: ImageReader
) -> Overlay | None:
    """Combine boolean masks, each with its key and path. Only one is in memory at a time."""
    codes, indices = None, {frozenset[int](): 0}
    is_unedited = True
    for key, mask in _align_masks(masks, read_image):
        if codes is None:
            codes = mask.replace_array(np.zeros(mask.array.shape, np.uint32))
        is_unedited &= mask.is_unedited_output
        covered, combinations = codes.array[mask.array], list(indices)
        table = np.zeros(len(combinations), np.uint32)
        for code in np.flatnonzero(np.bincount(covered)):
            table[code] = indices.setdefault(combinations[code] | {key}, len(indices))
        codes.array[mask.array] = table[covered]
    if codes is None:
        return None
    return Overlay(replace(codes, is_unedited_output=is_unedited), tuple(indices))


def read_label_parts(case: Case, read_image: ImageReader) -> Scan:
    """Return the label map of `case`: its raters' majority, with `case.segment_values` applied."""
    groups = group_by_rater(case)
    labels = (
        (index, parts[0].path, _read_rater_label(case, parts, read_image))
        for index, parts in enumerate(groups)
    )
    if len(groups) == 1:
        return next(labels)[2]
    aligned = [label for _, label in _align_masks(labels, read_image)]
    majority = aligned[0].replace_array(_compute_majority([label.array for label in aligned]))
    return replace(majority, is_unedited_output=any(item.is_unedited_output for item in aligned))


def _read_rater_label(case: Case, parts: Sequence[LabelPart], read_image: ImageReader) -> Scan:
    if case.segment_values is None:
        return read_label(parts[0].path)
    ranks = {name: rank for rank, (name, _) in enumerate(case.segment_values)}
    segments = list_part_segments(parts)
    # A label without any selected segment is empty, and another segment provides its grid.
    selected = [item for item in segments if item[1].name in ranks] or segments[:1]
    overlay = overlay_masks(
        ((ranks.get(item.name, -1), path, item.read_mask(read_image)) for path, item in selected),
        read_image,
    )
    if overlay is None:
        return read_label(parts[0].path)
    values = [*(value for _, value in case.segment_values), 0]
    table = [values[max(keys, default=-1)] for keys in overlay.combinations]
    return overlay.codes.replace_array(
        np.array(table, np.min_scalar_type(max(table)))[overlay.codes.array]
    )


def read_binary_mask(path: Path, _: ImageReader | None = None) -> Scan:
    label = read_label(path)
    values = label.array[label.array > 0]
    max_value = int(values.max(initial=1))
    # An image editor's brush leaves a few grey pixels in a white mask.
    tolerance = _MAX_GREY_FRACTION * values.size if max_value == 255 else 0
    if np.count_nonzero(values != max_value) > tolerance:
        raise NonBinaryMaskError(
            path,
            f"holds values from {values.min()} to {values.max()}, but is the mask of one structure",
            "Pick the other masks with --structures. If the files are by several raters, pass "
            "--rater with one of their names, or --rater majority",
        )
    return label.replace_array(label.array > max_value // 2)


def _align_masks(
    masks: Iterable[tuple[int, Path, Scan]], read_image: ImageReader
) -> Iterator[tuple[int, Scan]]:
    """Yield the masks on the scan's grid if they have a position, and else on the first's."""
    grid, grid_name = None, "its scan"
    for key, path, mask in masks:
        if grid is None and mask.has_position:
            grid = read_image()
        if grid is None:
            grid, grid_name = mask, path.name
        yield key, align_to_grid(pad_label(mask, grid, path), grid, path, grid_name)


def _compute_majority(arrays: Sequence[Array]) -> Array:
    """Return each voxel's most frequent value. The earlier array wins a tie."""
    foregrounds = [int(array.max()) for array in arrays]
    if set(foregrounds) <= {0, *BINARY_FOREGROUNDS} and all(
        np.count_nonzero(array) == np.count_nonzero(array == (value or 1))
        for array, value in zip(arrays, foregrounds, strict=True)
    ):  # one rater's tool may save 1, and another's 255
        value = next(filter(None, foregrounds), 0)
        arrays = [(array > 0) * np.min_scalar_type(value).type(value) for array in arrays]
    majority = np.zeros(arrays[0].shape, np.result_type(*arrays))
    max_votes = np.zeros(majority.shape, np.uint16)
    for array in arrays:
        votes = sum((array == other for other in arrays), np.zeros_like(max_votes))
        np.copyto(majority, array, where=votes > max_votes)
        np.maximum(max_votes, votes, out=max_votes)
    return majority
