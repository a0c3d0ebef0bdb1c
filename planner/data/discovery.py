"""Find the cases of any form of DATA. Only labels of DICOM cases, or in DICOM, are opened."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.dataset_json import attach_declarations
from siteadapt.planner.data.dicom_references import attach_dicom_labels
from siteadapt.planner.data.dicom_series import apply_series_option, choose_by_label_grid
from siteadapt.planner.data.directories import read_files
from siteadapt.planner.data.filenames import casefold_name
from siteadapt.planner.data.layouts.declared import read_declared_dataset
from siteadapt.planner.data.layouts.detector import LayoutReader
from siteadapt.planner.data.layouts.registry import DETECTORS
from siteadapt.planner.data.manifest import read_manifest
from siteadapt.planner.data.masks import flag_masks
from siteadapt.planner.data.path_lists import find_common_directory, read_path_list
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.spreadsheets import is_table
from siteadapt.planner.data.subjects import assign_subjects
from siteadapt.planner.io.formats import detect_format
from siteadapt.planner.io.validation import check_file_present, explain_read_errors
from siteadapt.planner.runtime.errors import InputError, Problem, raise_problems

_DATA_LAYOUT_REMEDY = (
    "Pass a directory with images/ and labels/, a directory of such sites, a directory of images, "
    "an nnU-Net dataset, a .csv or .xlsx manifest, or a NIfTI, NRRD, MHA, DICOM, PNG, JPEG or TIFF"
)
_PATH_LIST_REMEDY = "Pass a path, or a list of paths such as sorted(directory.glob(...))"

Data = str | Path | Sequence[str | Path]
DataSource = Data | Dataset


def find_cases(
    data: DataSource,
    sites: Sequence[str] | None = None,
    accept_predictions: bool = False,
    selection: Selection | None = None,
    *,
    with_labels: bool = True,
) -> Dataset:
    """Return the cases of `data`, a path or a list of paths, or only those of `sites`.

    With `accept_predictions`, siteadapt's unedited masks may be labels. An `InputError` is raised
    only for a path without cases; other problems are stored in the dataset or in its cases.
    With `with_labels`, DICOM labels are attached by reference, and a label chooses among series.
    """
    if isinstance(data, Dataset):
        dataset = data
    else:
        dataset = _discover_cases(data, selection or Selection())
        dataset = apply_series_option(dataset, dataset.selection.series)
        if with_labels:
            directories = [path for path in list_data_paths(data) if path.is_dir()]
            dataset = attach_dicom_labels(dataset, directories, dataset.selection.rater)
            dataset = replace(dataset, cases=tuple(map(choose_by_label_grid, dataset.cases)))
    if sites:
        site_names = [sites] if isinstance(sites, str) else sites
        dataset = _select_sites(dataset, site_names, describe_data(data))
    if accept_predictions:
        cases = tuple(replace(case, accepts_predictions=True) for case in dataset.cases)
        return replace(dataset, cases=cases)
    return dataset


def list_data_paths(data: DataSource) -> list[Path]:
    """Return the paths that `data` names. Those of a list are absolute, distinct and sorted.

    The result is stable, so it can be part of a request hash.
    """
    if isinstance(data, Dataset):
        return [data.root]
    if isinstance(data, str | os.PathLike):
        return [Path(data)]
    # An iterator would be empty when a command reads DATA for the second time.
    if not isinstance(data, Collection) or isinstance(data, Mapping):
        raise InputError("DATA", f"has the type {type(data).__name__}", _PATH_LIST_REMEDY)
    if len(data) == 0:
        raise InputError("DATA", "is an empty list", _PATH_LIST_REMEDY)
    for index, item in enumerate(data):
        if not isinstance(item, str | os.PathLike) or item == "":
            cause = "is an empty string" if isinstance(item, str) else f"is a {type(item).__name__}"
            raise InputError(f"DATA[{index}]", f"{cause}, not a path", _PATH_LIST_REMEDY)
    paths = map(Path, data)
    return sorted({path.resolve() if ".." in path.parts else path.absolute() for path in paths})


def describe_data(data: DataSource) -> str:
    """Return a short name of `data` for messages: its path, or a list's length and directory."""
    paths = list_data_paths(data)
    if len(paths) == 1:
        return str(paths[0])
    return f"{len(paths)} paths in {find_common_directory(paths)}"


def _discover_cases(data: Data, selection: Selection) -> Dataset:
    read_dataset = partial(_read_dataset, reader=LayoutReader(DETECTORS, selection))
    paths, name = list_data_paths(data), describe_data(data)
    site_roots: dict[str, Path] = {}
    if isinstance(data, str | os.PathLike):
        dataset = read_dataset(paths[0])
    else:
        dataset, site_roots = read_path_list(paths, read_dataset, selection)
        _check_not_empty(dataset, name)
    ordered = tuple(sorted(dataset.cases, key=lambda case: (case.site, case.name)))
    cases = assign_subjects(replace(dataset, cases=ordered), site_roots).cases
    duplicates = [
        Problem(name, f"has {count} cases named {case_name} at {site}", "Give each its own name")
        for (site, case_name), count in Counter((case.site, case.name) for case in cases).items()
        if count > 1
    ]
    return replace(
        dataset,
        cases=tuple(replace(case, structures=selection.structures) for case in cases),
        problems=(*dataset.problems, *duplicates),
        selection=selection,
    )


def _read_dataset(path: Path, reader: LayoutReader) -> Dataset:
    with explain_read_errors(path):
        dataset = attach_declarations(_read_layout(path, reader))
    _check_not_empty(dataset, str(path))
    return dataset


def _check_not_empty(dataset: Dataset, name: str) -> None:
    if not dataset.cases:
        problem = Problem(name, "holds no scans", _DATA_LAYOUT_REMEDY)
        raise_problems([*dataset.problems, *dataset.warnings, problem])


def _read_layout(path: Path, reader: LayoutReader) -> Dataset:
    if path.is_dir():
        return flag_masks(reader.read_directory(path))
    if detect_format(path) and path.exists():
        return flag_masks(read_files([path], reader.selection))
    check_file_present(path)
    if is_table(path):
        return read_manifest(path, reader.selection)
    if path.suffix.lower() == ".json":
        return flag_masks(read_declared_dataset(path, reader))
    raise InputError(path, "is neither a scan nor a manifest", _DATA_LAYOUT_REMEDY)


def _select_sites(dataset: Dataset, sites: Sequence[str], data_name: str) -> Dataset:
    available, selected = dataset.sites, set()
    for name in sites:
        key = casefold_name(name.strip())
        matches = [name] if name in available else [s for s in available if casefold_name(s) == key]
        if not matches:
            remedy = f"Choose from {', '.join(available)}"
            raise InputError(data_name, f"has no site named {name}", remedy)
        selected.update(matches)
    excluded = {dataset.root / site for site in available if site not in selected}

    def filter_problems(problems: tuple[Problem, ...]) -> tuple[Problem, ...]:
        paths = [Path(problem.subject) for problem in problems]
        pairs = zip(problems, paths, strict=True)
        return tuple(item for item, path in pairs if excluded.isdisjoint((path, *path.parents)))

    return replace(
        dataset,
        cases=tuple(case for case in dataset.cases if case.site in selected),
        label_problems=filter_problems(dataset.label_problems),
        warnings=filter_problems(dataset.warnings),
    )
