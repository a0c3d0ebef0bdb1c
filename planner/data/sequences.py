"""Choose among the sequences of a case, such as `t1.nii.gz` and `t2.nii.gz`, by their names."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from siteadapt.planner.data.case import Case
from siteadapt.planner.data.filenames import find_sequence_name
from siteadapt.planner.data.name_matching import pair_equal_names
from siteadapt.planner.runtime.errors import Problem

SERIES_REMEDY = (
    "Pick the sequences with --series, or list them in order under channel_names in a dataset.json"
)

Sequences = Mapping[str, Path]  # the scans of one case, by name


def attach_sequences(
    candidates: Sequence[tuple[Case, Sequences]], series: re.Pattern[str] | None
) -> tuple[list[Case], list[Problem]]:
    """Return the cases of a site with their sequences as channels, and warnings.

    Without `series`, a sequence that most cases lack is skipped. `series` has no effect on a site
    where no case has a choice and none matches.
    """
    warnings = []
    if series and any(len(scans) > 1 or filter_names(scans, series) for _, scans in candidates):
        chosen = [filter_names(scans, series) for _, scans in candidates]
    else:
        counts = Counter(key for _, scans in candidates for key in set(map(_get_key, scans)))
        rare = {key for key, count in counts.items() if 2 * count < len(candidates)}
        chosen = [
            [name for name in scans if _get_key(name) not in rare] or list(scans)
            for _, scans in candidates
        ]
        skipped = {
            _get_key(name): path
            for (_, scans), names in zip(candidates, chosen, strict=True)
            for name, path in scans.items()
            if name not in names
        }
        cause = "is skipped, since most cases lack that sequence"
        warnings = [Problem(str(path), cause, SERIES_REMEDY) for path in skipped.values()]
    has_channels = any(len(names) > 1 for names in chosen)
    cases = [
        _set_channels(case, scans, names, has_channels)
        for (case, scans), names in zip(candidates, chosen, strict=True)
    ]
    return cases, warnings


def filter_names(names: Collection[str], series: re.Pattern[str]) -> list[str]:
    """Return the names that match `series`. `t1` does not match `t1ce` if a scan is named `t1`."""
    exact = {name.casefold() for name in names if series.fullmatch(name)}
    return [
        name
        for name in names
        if name.casefold() in exact
        or ((match := series.search(name)) and match[0].casefold() not in exact)
    ]


def select_sequences(case: Case, expected: Sequence[str]) -> Case:
    """Return `case` with only the `expected` sequences, in that order, if it has all of them."""
    names = case.channel_names or ()
    indices = {new: stored for stored, new in pair_equal_names(names, expected).items()}
    if not case.has_inferred_channels or len(indices) < len(expected):
        return case
    return replace(
        case,
        images=tuple(case.images[indices[index]] for index in range(len(expected))),
        channel_names=tuple(expected),
        has_inferred_channels=False,
    )


def describe_sequences(case: Case, context: str) -> Problem:
    """Return the problem of a case whose sequences are not the expected channels."""
    cause = f"has the sequences [{', '.join(case.channel_names or ())}], but {context}"
    return Problem(f"{case.images[0].parent}, case {case.name}", cause, SERIES_REMEDY)


def _get_key(name: str) -> str:
    return find_sequence_name(name) or name.casefold()


def _set_channels(case: Case, scans: Sequences, names: Sequence[str], has_channels: bool) -> Case:
    if not names:
        cause = f"has no sequence that matches --series, only {', '.join(scans)}"
        problem = Problem(f"{case.images[0].parent}, case {case.name}", cause, "Correct --series")
        return replace(case, problems=(*case.problems, problem))
    names = sorted(names, key=lambda name: (_get_key(name), name))
    case = replace(case, images=tuple(scans[name] for name in names))
    if not has_channels:
        return case
    # Series numbers and remarks, as in `4 t2_tra`, differ between cases.
    keys = [_get_key(name) for name in names]
    channel_names = tuple(
        name if name.isalnum() or keys.count(key) > 1 else key
        for name, key in zip(names, keys, strict=True)
    )
    return replace(case, channel_names=channel_names, has_inferred_channels=True)
