"""`predict --out FILE`: one scan's mask under a given name, with its tables beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.mask_formats import FORMAT_SUFFIXES, SEG_NRRD
from siteadapt.planner.io.formats import get_format_suffix, get_stem
from siteadapt.planner.io.writing import list_writable_suffixes
from siteadapt.planner.runtime.atomic import explain_write_errors, replace_file
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.workspace import Workspace, check_output_conflicts

_COMMAND = "predict-file"


def is_mask_file(path: Path) -> bool:
    return bool(get_format_suffix(path)) and not path.is_dir()


def choose_file_format(path: Path, mask_format: str | None, dataset: Dataset) -> str | None:
    """Return `mask_format`, or the one that the suffix of `path` implies. Refuse a mismatch."""
    if len(dataset.cases) != 1:
        cause = f"names one mask file, but there are {len(dataset.cases)} scans"
        raise InputError(path, cause, "Give a directory as --out")
    suffix = get_format_suffix(path)
    if not mask_format and suffix == FORMAT_SUFFIXES[SEG_NRRD]:
        return SEG_NRRD
    if mask_format:
        if FORMAT_SUFFIXES.get(mask_format, suffix) != suffix:
            ending = FORMAT_SUFFIXES[mask_format]
            remedy = f"Give a name that ends with {ending}" if ending else "Give a directory"
            raise InputError(path, f"does not fit --format {mask_format}", remedy)
    elif suffix not in (suffixes := list_writable_suffixes(dataset.cases[0].images[0])):
        remedy = f"Use {', '.join(suffixes)}, or .dcm with --format dicom-seg or rtstruct"
        raise InputError(path, "has a suffix in which this scan's mask cannot be written", remedy)
    return mask_format


def get_companion_path(mask_path: Path, name: str) -> Path:
    """Return the path beside `mask_path` for the file that a directory would have as `name`."""
    prefix = f"{get_stem(mask_path)}."
    return mask_path.with_name(name if name.startswith(prefix) else prefix + name)


@contextmanager
def stage_mask_file(path: Path) -> Iterator[Path]:
    """Yield a temporary output directory, and then move its files beside `path`."""
    check_output_conflicts(path.parent, _COMMAND, [path])
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        staging = TemporaryDirectory(prefix=".predict-", dir=path.parent)
    with staging as name:
        yield (directory := Path(name))
        # A file in a subdirectory is named after that: mask.uncertainty.nii.gz.
        names = {
            file: file.parent.name + file.name.removeprefix(get_stem(path))
            for file in directory.glob("[!.]*/*")
        } | {file: file.name for file in directory.glob("[!.]*") if file.is_file()}
        for file, file_name in names.items():
            target = get_companion_path(path, file_name)
            if target.exists():  # left by an earlier mask with this stem
                Workspace(path.parent, _COMMAND).write_output(
                    target, file.replace, keep_previous=True
                )
            else:
                with explain_write_errors(target):
                    replace_file(file, target)
