"""Compute the output path of each case's mask."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.filenames import casefold_name
from siteadapt.planner.io.writing import get_mask_suffix

_IS_WINDOWS = os.name == "nt"
_FORBIDDEN_CHARACTERS = re.compile(r"^\.+|^~(?=\$)|[/\\\x00-\x1f\x7f]")
# Windows drops a trailing dot or space. The empty match prefixes a device's name, as in AUX.nii.
_FORBIDDEN_ON_WINDOWS = re.compile(
    r'[<>:"|?*]|[. ]\Z|^(?=(?:CON|PRN|AUX|NUL|CON(?:IN|OUT)\$|(?:COM|LPT)[0-9¹²³]) *(?:\.|\Z))',
    re.IGNORECASE,
)
_MAX_NAME_BYTES = 200  # of the usual 255, leaving room for a suffix and a temporary prefix


def build_output_paths(
    dataset: Dataset, output_directory: Path, suffix: str | None = None
) -> dict[Case, Path]:
    """Return each case's mask path. Several sites get a subdirectory each.

    Without `suffix`, a mask has the format of its scan.
    """
    cases_by_site: dict[str, list[Case]] = defaultdict(list)
    for case in dataset.cases:
        cases_by_site[case.site].append(case)
    directory_names = make_unique_file_names(list(cases_by_site))
    paths = {}
    for cases, directory_name in zip(cases_by_site.values(), directory_names, strict=True):
        directory = (
            output_directory / directory_name if len(cases_by_site) > 1 else output_directory
        )
        names = make_unique_file_names([case.name for case in cases])
        for case, name in zip(cases, names, strict=True):
            mask_suffix = get_mask_suffix(case.images[0]) if suffix is None else suffix
            paths[case] = directory / f"{name}{mask_suffix}"
    return paths


def make_unique_file_names(names: Sequence[str]) -> list[str]:
    """Return distinct, valid file names. Names that need no sanitising have priority."""
    file_names = [_sanitise_name(name) for name in names]
    used_names: set[str] = set()
    for index in sorted(range(len(names)), key=lambda index: file_names[index] != names[index]):
        base, number = file_names[index], 1
        while casefold_name(file_names[index]) in used_names:
            number += 1
            file_names[index] = f"{base}~{number}"
        used_names.add(casefold_name(file_names[index]))
    return file_names


def _sanitise_name(name: str) -> str:
    name = _FORBIDDEN_CHARACTERS.sub("_", name)[:_MAX_NAME_BYTES]
    while len(os.fsencode(name)) > _MAX_NAME_BYTES:
        name = name[:-1]
    if _IS_WINDOWS:
        name = _FORBIDDEN_ON_WINDOWS.sub("_", name)
    return name or "_"
