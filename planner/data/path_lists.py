"""Combine a list of image files, DICOM directories, sites and manifests into one dataset."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.dataset_json import attach_declarations
from siteadapt.planner.data.directories import (
    DATASET_JSON,
    find_label_directory,
    get_site_directory,
    get_site_name,
    is_site,
    merge_datasets,
    read_files,
)
from siteadapt.planner.data.filenames import IMAGE_DIRECTORIES
from siteadapt.planner.data.listing import is_series, is_slice_stack
from siteadapt.planner.data.masks import flag_masks
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.spreadsheets import TABLE_SUFFIXES
from siteadapt.planner.io.formats import DICOM, detect_format, is_ignored_name
from siteadapt.planner.io.validation import check_file_present, explain_read_errors
from siteadapt.planner.runtime.errors import InputError, Problem, collect_problems, raise_problems

_MAX_NESTING_DEPTH = 3  # below images/, as in patient/study/series


def read_path_list(
    paths: Sequence[Path], read_dataset: Callable[[Path], Dataset], selection: Selection
) -> tuple[Dataset, dict[str, Path]]:
    """Return the cases of absolute `paths`, and the root directory of each site.

    `read_dataset` reads a directory or a manifest. The order of `paths` has no effect.
    """
    manifests, parts, scans = _classify_paths(paths, read_dataset)
    nested_parts = _read_nested_scans(scans, read_dataset)
    nested = {image for part in nested_parts for case in part.cases for image in case.images}
    groups = _group_by_parent([path for path in scans if path not in nested])
    parts += nested_parts + _merge_case_directories(
        [_read_scans(group, selection) for group in groups]
    )
    unique_parts = _drop_repeated_cases([*manifests, *parts])
    # A manifest states its site names, so equal names in two manifests are one site.
    parts = unique_parts[: len(manifests)] + _rename_equal_sites(unique_parts[len(manifests) :])
    site_roots = {site: part.root for part in parts for site in part.sites}
    if len(parts) == 1:
        return parts[0], site_roots
    dataset = merge_datasets(find_common_directory(part.root for part in parts), parts)
    return replace(dataset, cases=_rename_equal_cases(dataset.cases)), site_roots


def find_common_directory(directories: Iterable[Path]) -> Path:
    """Return the deepest directory that contains all `directories`, or "." if there is none."""
    try:
        return Path(os.path.commonpath(list(directories)))
    except ValueError:  # no paths, or paths on several Windows drives
        return Path()


def _classify_paths(
    paths: Sequence[Path], read_dataset: Callable[[Path], Dataset]
) -> tuple[list[Dataset], list[Dataset], list[Path]]:
    """Return the manifests' datasets, the directories' datasets, and the paths of single scans."""
    manifests, directories, scans = [], [], []
    problems: list[Problem] = []
    for path in paths:
        with collect_problems(problems), explain_read_errors(path):
            if path.is_dir() or path.name.lower() == DATASET_JSON:
                dataset = read_dataset(path)
                if len(dataset.cases) == 1 and _is_scan_directory(path, dataset.cases[0]):
                    scans.append(path)
                else:
                    directories.append(dataset)
            elif is_ignored_name(path.name):  # as `Path.iterdir` returns them
                continue
            elif path.exists() and detect_format(path):
                scans.append(path)
            elif path.suffix.lower() in TABLE_SUFFIXES:
                manifests.append(read_dataset(path))
            else:
                check_file_present(path)
                raise InputError(path, "is neither a scan nor a manifest", "Drop it from the list")
    raise_problems(problems)
    return manifests, directories, scans


def _is_scan_directory(path: Path, case: Case) -> bool:
    """Whether `path` is the series or the DICOM study of its only `case`, and not a site."""
    if not path.is_dir() or path.name.lower() in IMAGE_DIRECTORIES or is_site(path):
        return False
    return is_series(path) or (not case.label and len(case.images) == 1 and case.images[0].is_dir())


def _read_nested_scans(
    scans: Sequence[Path], read_dataset: Callable[[Path], Dataset]
) -> list[Dataset]:
    """Return the cases of `scans` in subdirectories of a labelled site's image directory.

    Their names, labels and subjects depend on the site's layout, so the whole site is listed.
    """
    is_image_directory = cache(find_label_directory)
    scans_by_site = defaultdict(set)
    for path in scans:
        for directory in filter(is_image_directory, path.parents[1 : 1 + _MAX_NESTING_DEPTH]):
            scans_by_site[directory.parent].add(path)
    parts = []
    for site_directory, listed in scans_by_site.items():
        site = read_dataset(site_directory)
        cases = tuple(case for case in site.cases if listed.intersection(case.images))
        parts.append(Dataset(site.root, cases))
    return parts


def _group_by_parent(scans: Sequence[Path]) -> list[list[Path]]:
    """Group `scans` by directory. The DICOM slices of a volume are replaced by their directory."""
    dicom_files = defaultdict(list)
    for path in scans:
        if path.is_file() and detect_format(path) == DICOM:
            dicom_files[path.parent].append(path)
    slices = {path for files in dicom_files.values() if is_slice_stack(files) for path in files}
    groups = defaultdict(list)
    for path in sorted({path.parent if path in slices else path for path in scans}):
        groups[path.parent.resolve()].append(path)
    # A directory may also be listed through a link to it.
    return [sorted({group[0].with_name(path.name) for path in group}) for group in groups.values()]


def _read_scans(paths: Sequence[Path], selection: Selection) -> Dataset:
    return attach_declarations(flag_masks(read_files(paths, selection, with_labels=True)))


def _merge_case_directories(parts: Sequence[Dataset]) -> list[Dataset]:
    """Merge directories that contribute one case each into one site, as for `*/t2.nii.gz`."""
    sites = [part for part in parts if get_site_directory(part.root) != part.root]
    unstructured = [part for part in parts if get_site_directory(part.root) == part.root]
    if len(unstructured) < 2 or any(len(part.cases) != 1 for part in unstructured):
        return list(parts)
    dataset = merge_datasets(
        find_common_directory(part.root for part in unstructured), unstructured
    )
    cases = [replace(case, site=get_site_name(dataset.root)) for case in dataset.cases]
    return [*sites, replace(dataset, cases=_rename_equal_cases(cases))]


def _drop_repeated_cases(parts: Sequence[Dataset]) -> list[Dataset]:
    """Keep each scan in the first part that has it with a label, or else in the first."""
    keys = [
        [tuple(image.resolve() for image in case.images) for case in part.cases] for part in parts
    ]
    owners: dict[tuple[Path, ...], tuple[bool, int]] = {}
    for index, part in enumerate(parts):
        for key, case in zip(keys[index], part.cases, strict=True):
            rank = (case.label is None, index)
            owners[key] = min(owners.get(key, rank), rank)
    unique_parts = []
    for index, part in enumerate(parts):
        pairs = zip(keys[index], part.cases, strict=True)
        cases = tuple(case for key, case in pairs if owners[key][1] == index)
        unique_parts.append(replace(part, cases=cases))
    return unique_parts


def _rename_equal_sites(parts: Sequence[Dataset]) -> list[Dataset]:
    """Prefix the sites of different directories that share a name, as in `north_mri`."""
    directories: dict[str, set[Path]] = defaultdict(set)
    for part in parts:
        for site in part.sites:
            directories[site].add(get_site_directory(part.root))
    common = {site: find_common_directory(paths) for site, paths in directories.items()}

    def rename_site(case: Case, directory: Path) -> Case:
        names = list(_get_relative_parts(directory, common[case.site]))
        if names and case.site.startswith(names[-1]):
            names.pop()
        return replace(case, site="_".join([*names, case.site]))

    return [
        replace(
            part, cases=tuple(rename_site(c, get_site_directory(part.root)) for c in part.cases)
        )
        for part in parts
    ]


def _rename_equal_cases(cases: Sequence[Case]) -> tuple[Case, ...]:
    """Prefix the cases of a site that share a name with their directories, as in `p01_t2`."""
    counts = Counter((case.site, case.name) for case in cases)
    repeated = [case for case in cases if counts[case.site, case.name] > 1]
    common = find_common_directory(case.images[0].parent for case in repeated)
    return tuple(
        replace(c, name="_".join([*_get_relative_parts(c.images[0].parent, common), c.name]))
        if counts[c.site, c.name] > 1
        else c
        for c in cases
    )


def _get_relative_parts(path: Path, directory: Path) -> tuple[str, ...]:
    if path.is_relative_to(directory):
        return path.relative_to(directory).parts
    return (path.drive.strip(":\\"), *path.parts[1:])
