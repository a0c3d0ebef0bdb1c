"""Atomic file writes."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from siteadapt.planner.runtime.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

PARTIAL_PREFIX = ".partial-"

_FILE_IN_USE_WINERRORS = (5, 32, 1224)  # access denied, sharing violation, mapped file
_RETRY_DELAYS_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


def make_partial_path(path: Path) -> Path:
    """Return a unique hidden path beside `path`, with the same suffix."""
    # Containers and hosts that share a disk may have equal process ids, so the name is random.
    return path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(8)}-{path.name}")


@contextmanager
def stage_atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same suffix to write to, and then rename it to `path`."""
    temporary_path = make_partial_path(path)
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            replace_file(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, and retry while Windows reports either file as in use.

    Virus scanners and search indexers open each new file briefly.
    """
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            source.replace(target)
            return
        except OSError as error:
            if not _is_file_in_use(error):
                raise
            time.sleep(delay)
    source.replace(target)


def _is_file_in_use(error: OSError) -> bool:
    return getattr(error, "winerror", None) in _FILE_IN_USE_WINERRORS


def write_atomically(path: Path, content: bytes | str) -> None:
    with stage_atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        action = "Free disk space"
        if _is_file_in_use(error) or (isinstance(error, PermissionError) and os.name == "nt"):
            action = "Close any program that has it open,"
        raise InputError(
            path,
            f"cannot be written ({error.strerror or error})",
            f"{action} or choose a writable directory, then run the command again",
        ) from error


def write_tensors(
    path: Path,
    tensors: dict[str, "Tensor"],
    metadata: dict[str, str] | None = None,
    *,
    private: bool = False,
) -> None:
    """Write a safetensors file atomically. With `private`, only its owner may read it."""
    from safetensors.torch import save

    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with stage_atomic_write(path) as temporary_path:
        temporary_path.touch(0o600 if private else 0o666)
        temporary_path.write_bytes(save(cpu_tensors, metadata))
