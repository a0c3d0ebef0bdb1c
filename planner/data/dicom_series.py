"""Choose the series of each DICOM case: by `--series`, by its label, or by a model's channels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.name_matching import is_generic_name
from siteadapt.planner.io.dicom import SERIES_REMEDY, read_source_slices
from siteadapt.planner.io.dicom_frames import read_frames
from siteadapt.planner.io.dicom_index import (
    Series,
    describe_candidates,
    group_series,
    list_candidates,
    make_series_path,
    read_headers,
)
from siteadapt.planner.io.formats import DICOM, detect_format
from siteadapt.planner.io.grids import align_to_grid, pad_to_grid
from siteadapt.planner.io.reading import read_label_layers
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.runtime.errors import InputError, Problem

# Sequences whose descriptions also name the weighting that they derive from.
_DERIVED_SEQUENCES = {"flair", "stir", "star", "map", "adc", "sub"}


def list_case_candidates(case: Case) -> list[Series]:
    """Return the series among which the scan of `case` is still to be chosen, or its only one."""
    paths = case.series_candidates or case.images
    with suppress(InputError, OSError):  # reported when the case is loaded
        return [
            series
            for path in paths
            if detect_format(path) == DICOM
            for series in list_candidates(read_headers(path))
        ]
    return []


def apply_series_option(dataset: Dataset, pattern: re.Pattern[str] | None) -> Dataset:
    """Restrict each case to the series that `pattern` matches, and report those with several.

    A study without a match is skipped if another study of its patient has one.
    """
    cases, unmatched, matched_patients = [], {}, set()
    for case in dataset.cases:
        candidates = list_case_candidates(case) if len(case.images) == 1 else []
        matches = _match_pattern(case, candidates, pattern) if pattern else candidates
        if matches:
            matched_patients.add((case.site, matches[0].first.patient_id))
            is_unchanged = matches == candidates and len(matches) == 1
            case = case if is_unchanged else restrict_candidates(case, matches)
        elif candidates and pattern:
            problem = Problem(
                str(case.images[0]),
                f"has no series that matches {pattern.pattern!r}, but holds "
                + describe_candidates(candidates),
                "Extend --series, as in 'first|second', or pass only the cases that have one",
            )
            case = replace(case, problems=(*case.problems, problem))
            unmatched[case] = candidates[0].first.patient_id
        cases.append(case)
    skipped = {
        case: replace(case.problems[-1], remedy="It is skipped, as its patient has another study")
        for case, patient_id in unmatched.items()
        if patient_id and (case.site, patient_id) in matched_patients and not case.label
    }
    return replace(
        dataset,
        cases=tuple(case for case in cases if case not in skipped),
        warnings=(*dataset.warnings, *skipped.values()),
    )


def restrict_candidates(case: Case, matches: Sequence[Series]) -> Case:
    """Return `case` with the only series of `matches`, or with a problem that lists several."""
    paths = tuple(map(make_series_path, matches))
    problems = tuple(problem for problem in case.problems if problem.remedy != SERIES_REMEDY)
    case = replace(case, series_candidates=case.series_candidates or paths)
    if len(matches) == 1:
        return replace(case, images=paths, problems=problems)
    problem = Problem(str(case.images[0]), f"holds {describe_candidates(matches)}", SERIES_REMEDY)
    return replace(case, problems=(*problems, problem))


def is_undecided(case: Case) -> bool:
    return any(problem.remedy == SERIES_REMEDY for problem in case.problems)


def choose_by_label_grid(case: Case) -> Case:
    """Restrict an undecided case to the series on whose grid its label lies."""
    if not (is_undecided(case) and case.label):
        return case
    try:
        label = read_label_layers(case.label_parts[0].path if case.label_parts else case.label)
    except InputError:  # reported when the case is loaded
        return case
    candidates = list_case_candidates(case)
    fits = [_compute_fit(label, series) for series in candidates]
    best = [series for series, fit in zip(candidates, fits, strict=True) if fit == max(fits)]
    return restrict_candidates(case, best)


def choose_by_channels(dataset: Dataset, channels: Sequence[str], is_ct: Sequence[bool]) -> Dataset:
    """Give each case with several series one for each of a model's `channels`, if names decide.

    `is_ct` says for each channel whether the model takes it to be CT.
    """
    cases = []
    for case in dataset.cases:
        if len(case.series_candidates) > 1 and (is_undecided(case) or len(channels) > 1):
            candidates = list_case_candidates(case)
            matches = [
                _match_channel(candidates, *channel)
                for channel in zip(channels, is_ct, strict=True)
            ]
            paths = tuple(make_series_path(items[0]) for items in matches if len(items) == 1)
            if len(set(paths)) == len(channels):
                case = replace(restrict_candidates(case, matches[0]), images=paths)
        cases.append(case)
    return replace(dataset, cases=tuple(cases))


def _match_pattern(case: Case, candidates: list[Series], pattern: re.Pattern[str]) -> list[Series]:
    def is_match(series: Series) -> bool:
        first = series.first
        identifiers = (
            first.series_number,
            first.series_uid,
            first.modality,
            first.path.parent.name,
        )
        is_described = not pattern.pattern.isdigit() and pattern.search(first.description)
        return bool(is_described) or any(map(pattern.fullmatch, identifiers))

    if len(candidates) == 1 and not candidates[0].first.description:
        return candidates
    if matches := list(filter(is_match, candidates)):
        return matches
    # The option may also name a series that was taken for a localizer or for a screen capture.
    others = group_series(read_headers(case.images[0])) if candidates else []
    return [series for series in others if is_match(series) and series.frame_count > 1]


def _compute_fit(label: Scan, series: Series) -> int:
    """Return 2 if `label` has the grid of `series`, 1 if it is a crop of it, and else 0."""
    path = make_series_path(series)
    try:
        grid = read_source_slices(path).grid
    except InputError:
        # The label may belong to a series that lacks a slice. No other one may then replace it.
        with suppress(InputError):
            return 2 * (set(read_frames(series.first.path)[0].shape[1:]) <= set(label.shape))
        return 2
    for fit, scan in ((2, label), (1, None)):
        with suppress(InputError):
            align_to_grid(scan or pad_to_grid(label, grid), grid, path, "")
            return fit
    return 0


def _match_channel(candidates: Sequence[Series], name: str, is_ct: bool) -> list[Series]:
    """Return the series of the channel's modality, or those whose description has its name."""
    words = _split_words(name)
    modality = "CT" if is_ct else "PT" if words & {"pet", "pt", "suv"} else None
    if modality:
        candidates = [series for series in candidates if series.first.modality == modality]
        if len(candidates) < 2:
            return list(candidates)
    if is_generic_name(name):
        return []
    return [
        series
        for series in candidates
        if words <= (described := _split_words(series.first.description))
        and (words & _DERIVED_SEQUENCES or not described & _DERIVED_SEQUENCES)
    ]


def _split_words(text: str) -> set[str]:
    """Return the words of a description, such as `t2` and `tse` for `T2W_TSE`."""
    text = re.sub(r"(?<![a-z])(t[12]|pd)wi?(?![a-z])", r"\1", text.lower().replace("*", " star "))
    return set(re.findall(r"[^\W_]+", text))
