"""The checks that all readers share, and the errors for unreadable files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from siteadapt.planner.io.formats import is_virtual_path
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.limits import MAX_VOXELS

COPY_AGAIN_REMEDY = "Copy or export it again"
CHUNK_BYTES = 2**22


def format_shape(shape: Sequence[int]) -> str:
    """Format an array's shape in the order that viewers show: width first."""
    return " × ".join(map(str, reversed(shape)))


def check_size(path: Path, shape: Sequence[int]) -> None:
    """Refuse a `shape` that is empty or exceeds `MAX_VOXELS`, before memory is allocated for it."""
    if not shape or min(shape) < 1:
        raise InputError(
            path, f"declares the impossible size {format_shape(shape)}", COPY_AGAIN_REMEDY
        )
    if math.prod(map(int, shape)) > MAX_VOXELS:
        raise InputError(
            path,
            f"declares {format_shape(shape)} voxels, more than the limit of {MAX_VOXELS:,}",
            "Crop it or cut it into tiles; if that size is wrong, export it again",
        )


def check_non_spatial_axes(path: Path, shape: Sequence[int]) -> None:
    """Refuse a (..., slice, row, column) `shape` with both channels and time points."""
    if sum(size > 1 for size in shape[:-3]) > 1:
        raise InputError(
            path,
            f"has the shape {format_shape(shape)}, with more than one non-spatial axis",
            "Save each time point as a case of its own",
        )


def make_truncation_error(path: Path) -> InputError:
    return InputError(
        path, "is truncated: it holds less data than its header declares", COPY_AGAIN_REMEDY
    )


def make_lossy_label_error(path: Path) -> InputError:
    return InputError(
        path,
        "is a label with JPEG compression, which creates spurious values at every edge",
        "Export the label again as PNG",
    )


def check_file_present(path: Path) -> None:
    """Refuse a missing or empty file, a broken link or a Git LFS pointer."""
    if path.is_dir() or is_virtual_path(path):
        return
    if not path.is_file():
        cause = "is a link to a file that is missing" if path.is_symlink() else "does not exist"
        raise InputError(path, cause, "Restore the file or correct the path")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InputError(path, "is empty (0 bytes)", COPY_AGAIN_REMEDY)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(path, "is a Git LFS pointer, not the file itself", "Run `git lfs pull`")


@contextmanager
def explain_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception into an `InputError` that names `path`; decoders raise many types."""
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(path, "may not be read by this user", "Change its permissions") from error
    except MemoryError as error:
        raise InputError(
            path, "does not fit in the free memory", "Crop it, or use a machine with more memory"
        ) from error
    except EOFError as error:
        raise make_truncation_error(path) from error
    except Exception as error:
        detail = (str(error).strip() or type(error).__name__).splitlines()[-1][:160].rstrip(".")
        raise InputError(
            path, f"is damaged, or is not in the format of its suffix ({detail})", COPY_AGAIN_REMEDY
        ) from error
