"""Group the DICOM series of a listing into one case for each study."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from siteadapt.planner.data.filenames import (
    IMAGE_DIRECTORIES,
    compute_label_key,
    has_channel_numbers,
    split_channel,
)
from siteadapt.planner.data.listing import Listing
from siteadapt.planner.io.dicom_index import (
    Header,
    Series,
    get_common_directory,
    group_series,
    list_candidates,
    make_study_path,
    read_headers,
)
from siteadapt.planner.io.formats import DICOM, detect_format, get_stem


def group_studies(directory: Path, images: Listing, labels: Listing) -> Listing:
    """Return `images` with one entry for each DICOM study, and none for its auxiliary files.

    A series keeps its own entry if its name has a label or a channel number.
    """
    headers = {
        name: read_headers(paths[0])
        for name, paths in images.items()
        if len(paths) == 1
        and paths[0].is_relative_to(directory)
        and detect_format(paths[0]) == DICOM
    }
    if not any(header.kind == "image" for group in headers.values() for header in group):
        return _drop_auxiliary_entries(images, headers)
    label_keys = set(map(compute_label_key, labels))
    is_numbered = has_channel_numbers(images, labels)
    is_image_directory = directory.name.lower() in (*IMAGE_DIRECTORIES, "imagests")
    volume_studies = {
        series.first.study_key
        for group in headers.values()
        for series in group_series(group)
        if series.is_volume and series.first.study_uid
    }
    volume_patients = {patient_id for patient_id, _ in volume_studies if patient_id}
    result = _drop_auxiliary_entries(images, headers, has_scans=True)
    named_studies = {
        header.study_key
        for name, group in headers.items()
        if compute_label_key(name) in label_keys or (is_numbered and _has_channel_number(name))
        for header in group
    }
    pooled: dict[tuple[str, ...], dict[Path, Header]] = defaultdict(dict)
    for name, group in headers.items():
        path, candidates = images[name][0], list_candidates(group)
        if name not in result or compute_label_key(name) in label_keys or not candidates:
            continue
        keys = {series.first.study_key for series in candidates}
        top_level = path.relative_to(directory).parts[:1]
        if not any(series.is_volume for series in candidates):
            # Localizers and screen captures, or a radiograph in a patient's directory.
            is_in_patient_directory = len(path.relative_to(directory).parts) > 1 and all(
                not s.first.has_position and s.first.patient_id in volume_patients
                for s in candidates
            )
            if keys <= volume_studies or is_in_patient_directory:
                del result[name]
        elif keys <= volume_studies and not (
            (len(keys) == 1 and keys <= named_studies)
            or (path.is_file() and path.parent == directory)
        ):
            del result[name]
            # In images/, each entry is at least one case.
            scope = top_level if is_image_directory else ()
            for header in group:
                if header.kind == "image" and header.study_key in volume_studies:
                    pooled[*header.study_key, *scope][header.path] = header
    studies = [
        study
        for group in pooled.values()
        for study in _split_placeholder_study(list_candidates(group.values()))
        if study[0].is_volume
    ]
    others = [path for paths in result.values() for path in paths]
    study_directories = set()
    for name, path in _locate_studies(directory, studies, others, label_keys):
        if path not in result.get(name, []):
            result[name] = [*result.get(name, []), path]
            study_directories.add(path)
    study_directories.discard(directory)
    return {
        name: paths
        for name, paths in result.items()
        if not (_is_thumbnail(paths[0]) and study_directories.intersection(paths[0].parents))
    }


def _is_thumbnail(path: Path) -> bool:
    return (detect_format(path) or DICOM).family == "raster"


def _has_channel_number(name: str) -> bool:
    return split_channel(name)[1] is not None


def _drop_auxiliary_entries(
    images: Listing, headers: dict[str, list[Header]], *, has_scans: bool = False
) -> Listing:
    """Remove index files and reports, and also SEG and RTSTRUCT files if there are DICOM scans."""
    auxiliary = {"other", "label"} if has_scans else {"other"}
    return {
        name: paths
        for name, paths in images.items()
        if not (headers.get(name) and {header.kind for header in headers[name]} <= auxiliary)
    }


def _split_placeholder_study(study: list[Series]) -> list[list[Series]]:
    """Separate directories of equally named series, whose study UID must be a placeholder."""
    names = {(series.first.series_number, series.first.description) for series in study}
    directories = {get_common_directory(series.files) for series in study}
    is_placeholder = len(names) == 1 and len(directories) == len(study)
    return [[series] for series in study] if is_placeholder else [study] if study else []


def _locate_studies(
    root: Path, studies: Sequence[list[Series]], other_paths: Sequence[Path], label_keys: set[str]
) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of each study: its outermost own directory, if it has one."""
    owners: dict[Path, set[int]] = defaultdict(set)
    for index, study in enumerate(studies):
        for directory in {file.parent for series in study for file in series.files}:
            for path in (directory, *directory.parents):
                owners[path].add(index)
    for other in other_paths:
        if other.is_dir() or detect_format(other) == DICOM:
            for path in (other, *other.parents):
                owners[path].add(-1)
    for index, study in enumerate(studies):
        files = [file for series in study for file in series.files]
        parts = get_common_directory(files).relative_to(root).parts
        directories = [root.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
        for directory in directories or [root]:
            name = _name_path(directory, root)
            # A label that is named after a patient chooses among that patient's studies.
            if owners[directory] == {index} or compute_label_key(name) in label_keys:
                yield name, directory
                break
        else:
            first = study[0].first
            name = _name_path(first.path.with_name(get_stem(first.path)), root)
            if first.patient_id and compute_label_key(first.patient_id) in label_keys:
                name = first.patient_id
            yield name, make_study_path(first, root.joinpath(*parts))


def _name_path(path: Path, root: Path) -> str:
    """Join the parts of `path` below `root`, except one that its child's name repeats."""
    name = ""
    for part in reversed(path.relative_to(root).parts):
        name = name if name.startswith(part) else f"{part}_{name}" if name else part
    return name or root.resolve().name
