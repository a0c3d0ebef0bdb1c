"""Detect masks among the scans, by name, location or content."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.filenames import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    compute_label_key,
    find_mask_words,
    has_mask_word_suffix,
)
from siteadapt.planner.data.labels import BINARY_FOREGROUNDS
from siteadapt.planner.io.formats import get_format_suffix, get_stem
from siteadapt.planner.io.scan import Array
from siteadapt.planner.runtime.errors import Problem
from siteadapt.planner.runtime.limits import MAX_CLASSES

MASK_REMEDY = (
    "Put scans in images/ and masks in labels/ under the same names, or list the scans in a "
    "manifest's image column"
)
_MASK_DIRECTORIES = {*LABEL_DIRECTORIES, "labelsts", "ground_truth", "groundtruth", "annotations"}
_SAMPLE_LINE_COUNT = 2048
_MAX_EDGE_FRACTION = 0.2
_MAX_TYPICAL_LABEL_VALUE = 16


def flag_masks(dataset: Dataset) -> Dataset:
    """Add a problem to each unlabelled case whose image is named or located like a mask."""
    by_site: dict[str, list[Case]] = defaultdict(list)
    for case in dataset.cases:
        by_site[case.site].append(case)
    scan_keys = {
        compute_label_key(c.name) for c in dataset.cases if not has_mask_word_suffix(c.site)
    }
    has_bids_subjects = any(site.startswith("sub-") for site in by_site)
    problems: dict[Case, Problem] = {}
    for site, cases in by_site.items():
        directory = _find_site_directory(cases[0], dataset.root)
        mirrors_scans = has_mask_word_suffix(site) and compute_label_key(cases[0].name) in scan_keys
        if directory and (
            directory.absolute().name.lower() in _MASK_DIRECTORIES
            or mirrors_scans
            or (site == "derivatives" and has_bids_subjects)
        ):
            cause = "holds masks or other derived images, to judge by its name, and not scans"
            problems |= dict.fromkeys(cases, Problem(str(directory), cause, MASK_REMEDY))
        else:
            problems |= _find_named_masks(
                cases, dataset.root, is_unstructured=directory is not None
            )
    flagged = (
        replace(case, problems=(problems[case], *case.problems))
        if case in problems and not (case.label or case.is_listed)
        else case
        for case in dataset.cases
    )
    return replace(dataset, cases=tuple(flagged))


def describe_mask_image(case: Case, context: str) -> Problem:
    """Return the problem of a case whose image has a mask's content. `context` ends its cause."""
    return Problem(
        str(case.images[0]),
        f"looks like a mask (a few integer values in constant regions), {context}",
        MASK_REMEDY,
    )


def is_probable_mask(case: Case, array: Array) -> bool:
    """Return whether the mask-like image `array` of `case` is a mask rather than a phantom.

    A mask's lowest value is 0 or 1. An image that has a label or is in an image directory is
    declared to be a scan, so it must also have typical label values: small, consecutive or 255.
    """
    values = np.unique(array)
    if values[0] > 1:
        return False
    if not case.label and case.images[0].parent.name.lower() not in IMAGE_DIRECTORIES:
        return True
    max_value = int(values[-1])
    return max_value in BINARY_FOREGROUNDS or max_value <= _MAX_TYPICAL_LABEL_VALUE + len(values)


def is_mask_like(array: Array, max_value_count: int = MAX_CLASSES + 1) -> bool:
    """Return whether `array` holds a few non-negative integers in piecewise-constant regions.

    Noise-free phantoms and binary images also pass, so the result is evidence and not proof.
    """
    array = np.atleast_2d(np.squeeze(array))
    lines = np.moveaxis(array, int(np.argmax(array.shape)), -1)
    line_count = lines.size // lines.shape[-1]
    indices = np.random.default_rng(0).permutation(line_count)[:_SAMPLE_LINE_COUNT]
    sample = lines[np.unravel_index(indices, lines.shape[:-1])]
    values, counts = np.unique(sample, return_counts=True)
    if not 2 <= len(values) <= max_value_count or values[0] < 0 or np.any(values % 1):
        return False
    # The background is excluded, since padding and air are constant in scans too. So are
    # edges with the background, so that thin vessels pass.
    foreground = sample != values[np.argmax(counts)]
    adjacent = foreground[:, 1:] & foreground[:, :-1]
    edge_count = np.count_nonzero(adjacent & (sample[:, 1:] != sample[:, :-1]))
    return bool(edge_count < _MAX_EDGE_FRACTION * np.count_nonzero(adjacent))


def _find_site_directory(case: Case, root: Path) -> Path | None:
    """Return an unstructured site's directory, or None if the case is in an image directory."""
    parts = _get_relative_parts(case, root)[:-1]
    if any(part.lower() in (*IMAGE_DIRECTORIES, "imagests") for part in (root.name, *parts)):
        return None
    return root / parts[0] if parts and parts[0] == case.site else root


def _find_named_masks(
    cases: Sequence[Case], root: Path, *, is_unstructured: bool
) -> dict[Case, Problem]:
    words = {
        case: set().union(*map(find_mask_words, _get_relative_parts(case, root))) for case in cases
    }
    # A word in every path of a site names the collection, as in `liver_seg_001`.
    common_words = set.intersection(*words.values())
    all_masks = is_unstructured and all(
        has_mask_word_suffix(get_stem(case.images[0])) for case in cases
    )
    cause = "is a mask, to judge by its name or directory, but was found among the scans"
    return {
        case: Problem(str(case.images[0]), cause, MASK_REMEDY)
        for case in cases
        if all_masks
        or words[case] - common_words
        or get_format_suffix(case.images[0]) == ".seg.nrrd"
    }


def _get_relative_parts(case: Case, root: Path) -> tuple[str, ...]:
    path = case.images[0].parent / get_stem(case.images[0])
    return path.relative_to(root).parts if path.is_relative_to(root) else ()
