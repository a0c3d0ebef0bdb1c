"""List the scans in a directory by case name."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from siteadapt.planner.data.filenames import split_channel
from siteadapt.planner.io.dicom_frames import Frame, read_frames
from siteadapt.planner.io.formats import (
    DICOM,
    FORMATS,
    Format,
    detect_format,
    get_format_suffix,
    get_stem,
    is_ignored_name,
)
from siteadapt.planner.io.ome import find_first_file
from siteadapt.planner.io.validation import explain_read_errors
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.workspace import STATE_DIRECTORY

Listing = dict[str, list[Path]]  # more than one path for a name is a conflict

MAX_DEPTH = 8  # bounds the recursion into cyclic symbolic links


def list_entries(directory: Path) -> list[Path]:
    with explain_read_errors(directory):
        return sorted(path for path in directory.iterdir() if not is_ignored_name(path.name))


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_entries(directory) if path.is_dir()]


def is_output_directory(directory: Path) -> bool:
    """Whether a command wrote to `directory`, so that its masks must not be read as images."""
    return (directory / STATE_DIRECTORY).exists()


def is_raster_file(path: Path) -> bool:
    file_format = FORMATS.get(get_format_suffix(path))
    return file_format is not None and file_format.family in ("raster", "tiff")


def is_series(directory: Path, *, by_name: bool = False, depth: int = 0) -> bool:
    """Whether `directory` holds one multi-file OME-TIFF image, or DICOM files.

    The DICOM files may be nested in a single chain of subdirectories.
    """
    if files := [
        path for path in list_entries(directory) if _detect_file_format(path, by_name) == DICOM
    ]:
        return by_name or not _is_2d_image_collection(files)
    if not by_name and depth == 0 and _holds_ome_series(directory):
        return True
    subdirectories = list_subdirectories(directory)
    if depth == MAX_DEPTH or len(subdirectories) != 1:
        return False
    return is_series(subdirectories[0], by_name=by_name, depth=depth + 1)


def list_scans(directory: Path, *, nested: bool, by_name: bool = False, depth: int = 0) -> Listing:
    """Return the files and DICOM series in `directory`; with `nested`, also in its subdirectories.

    With `by_name`, no file is opened, so DICOM files without a suffix are not detected.
    """
    listing: Listing = defaultdict(list)
    files = {
        path: file_format
        for path in list_entries(directory)
        if (file_format := _detect_file_format(path, by_name))
    }
    if not by_name and is_slice_stack([path for path in files if files[path] == DICOM]):
        listing[directory.resolve().name].append(directory)
        files = {
            path: file_format
            for path, file_format in files.items()
            if file_format.family in ("nifti", "itk")
        }
    for path in files:
        listing[get_stem(path)].append(path)
    for subdirectory in list_subdirectories(directory):
        if is_series(subdirectory, by_name=by_name):
            listing[subdirectory.name].append(subdirectory)
        elif nested and depth < MAX_DEPTH and not is_output_directory(subdirectory):
            nested_listing = list_scans(subdirectory, nested=True, by_name=by_name, depth=depth + 1)
            for name, paths in _prefix_with_directory(subdirectory, nested_listing).items():
                listing[name] += paths
    return dict(listing)


def _holds_ome_series(directory: Path) -> bool:
    with suppress(InputError), explain_read_errors(directory):  # reported when the case is loaded
        return find_first_file(directory) is not None
    return False


def _detect_file_format(path: Path, by_name: bool) -> Format | None:
    if path.is_dir():
        return None
    return FORMATS.get(get_format_suffix(path)) if by_name else detect_format(path)


def _prefix_with_directory(directory: Path, nested_listing: Listing) -> Listing:
    bases = {split_channel(name)[0] for name in nested_listing}
    if len(bases) == 1:  # the directory is the case
        return {
            directory.name + name.removeprefix(*bases): paths
            for name, paths in nested_listing.items()
        }
    return {
        name if name.startswith(directory.name) else f"{directory.name}_{name}": paths
        for name, paths in nested_listing.items()
    }


def is_slice_stack(files: list[Path]) -> bool:
    """Whether DICOM `files` are slices of a volume, not radiographs or multi-frame files."""
    series_uids = set()
    for frames in _iterate_readable_frames(files):
        if len(frames) == 1 and frames[0].position:
            if frames[0].series_uid in series_uids:
                return True
            series_uids.add(frames[0].series_uid)
    return False


def _is_2d_image_collection(files: list[Path]) -> bool:
    """Whether the files come from several series and none has a position, as with radiographs."""
    series = set()
    for first, *_ in _iterate_readable_frames(files):
        if first.position:
            return False
        series.add(first.series_uid)
    return len(series) > 1


def _iterate_readable_frames(files: list[Path]) -> Iterator[list[Frame]]:
    for path in files if len(files) > 1 else ():
        with suppress(InputError, PermissionError):  # reported when the case is loaded
            if frames := read_frames(path):
                yield frames
