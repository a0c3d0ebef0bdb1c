"""The cache of preprocessed scans, in a directory that only the user can read."""

import logging
import os
import re
import secrets
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open

from siteadapt.planner.runtime.atomic import PARTIAL_PREFIX, explain_write_errors, write_tensors
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_digest

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

Tensors = dict[str, "Tensor"]

_CACHE_VERSION = 7  # increment it whenever preprocessing changes its output
_DEFAULT_GIGABYTES = 20
_ENTRY_PATTERN = re.compile(rf"(?:{re.escape(PARTIAL_PREFIX)}\w+-)?([0-9a-f]{{32}}\.safetensors)")
_CLEAR_MARKER = "clear"  # in a lease: delete its entries when it ends


def get_cache_directory() -> Path:
    # A subdirectory, so that the user's directory keeps its permissions and its other files.
    return Path(os.environ.get("SITEADAPT_CACHE") or user_cache_path("siteadapt")) / "prepared"


def clear_cache() -> int:
    """Delete every preprocessed scan, and return the bytes freed.

    The entries that a running command uses are deleted when that command ends.
    """
    if not get_cache_directory().is_dir():
        return 0
    with _lock_cache():
        leases = _read_live_leases()
        for lease_path in leases:
            _append_line(lease_path, _CLEAR_MARKER)
        if leases:
            log.info("The entries of %d running commands are deleted when they end.", len(leases))
        return _evict_entries(capacity=0)


class Cache:
    """One command's access to the cache, which any number of commands share.

    The command's lease is a file that lists the entries it uses, and no process evicts those. A
    lease is live while its lock is held, so that of a killed process expires at once.
    """

    def __init__(self) -> None:
        gigabytes = os.environ.get("SITEADAPT_CACHE_GB") or str(_DEFAULT_GIGABYTES)
        if not re.fullmatch(r"\d+(\.\d*)?", gigabytes):
            raise InputError("SITEADAPT_CACHE_GB", f"is {gigabytes!r}", "Set it to a number")
        self.capacity = int(float(gigabytes) * 2**30)
        self._lease_path = _get_lease_directory() / f"{secrets.token_hex(8)}.lease"
        self._lease_lock = _make_lease_lock(self._lease_path)
        self._bytes_since_eviction = 0

    def get_or_create(self, key: object, create_tensors: Callable[[], Tensors]) -> Path:
        """Return the valid safetensors file for `key`, calling `create_tensors` on a miss."""
        path = get_cache_directory() / f"{compute_digest([_CACHE_VERSION, key])}.safetensors"
        with _lock_cache():
            self._lease_lock.acquire()
            _append_line(self._lease_path, path.name)
        with explain_write_errors(path):
            if has_valid_checksum(path):
                path.touch()
                return path
        tensors = create_tensors()
        metadata = {"checksum": _compute_checksum(path, tensors)}
        try:
            write_tensors(path, tensors, metadata, private=True)
        except InputError:
            # Windows cannot replace the same entry if another command has written and mapped it.
            if not has_valid_checksum(path):
                raise
        self._bytes_since_eviction += path.stat().st_size
        if self._bytes_since_eviction > self.capacity / 20:
            with _lock_cache():
                _evict_entries(self.capacity)
            self._bytes_since_eviction = 0
        return path

    def close(self) -> None:
        """End the lease, and bring the cache under its capacity."""
        get_open_entry.cache_clear()  # Windows cannot delete a mapped file
        with _lock_cache():
            lines = _read_live_leases().get(self._lease_path, set())
            self._lease_lock.release(force=True)
            if _CLEAR_MARKER in lines:
                _evict_entries(capacity=0, candidates=lines)
            _evict_entries(self.capacity)


def open_cache() -> AbstractContextManager[Cache]:
    return closing(Cache())


@lru_cache(maxsize=2)
def get_open_entry(open_entry: Callable[[], Any]) -> Any:
    """Return the file that `open_entry` opens, and keep it open until a `Cache` is closed.

    One patch reads a case and its prior several times. Keeping more files open costs memory.
    """
    return open_entry()


def _get_lease_directory() -> Path:
    return get_cache_directory() / ".leases"


@contextmanager
def _lock_cache() -> Iterator[None]:
    """Exclude other processes from changing leases or evicting entries."""
    with explain_write_errors(get_cache_directory()):
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        get_cache_directory().chmod(0o700)
        _get_lease_directory().mkdir(exist_ok=True)
        with FileLock(_get_lease_directory() / "cache.lock"):
            yield


def _make_lease_lock(lease_path: Path) -> BaseFileLock:
    return FileLock(lease_path.with_suffix(".lock"), timeout=0, thread_local=False)


def _append_line(path: Path, line: str) -> None:
    with path.open("a", encoding="ascii") as file:
        file.write(f"{line}\n")


def _read_live_leases() -> dict[Path, set[str]]:
    """Return the lines of each live lease, and delete the expired ones. Needs `_lock_cache`."""
    leases = {}
    for path in _get_lease_directory().glob("*.lease"):
        try:
            with _make_lease_lock(path):
                path.unlink()
            path.with_suffix(".lock").unlink(missing_ok=True)
        except Timeout:
            leases[path] = set(path.read_text("ascii").split())
    return leases


def _evict_entries(capacity: int, candidates: Container[str] | None = None) -> int:
    """Delete unleased entries, least recently used first, until at most `capacity` bytes remain.

    Return the bytes freed. `candidates` limits the entry names to delete. Needs `_lock_cache`.
    """
    leased = set[str]().union(*_read_live_leases().values())
    total_size, evictable = 0, []
    for path in get_cache_directory().iterdir():
        if match := _ENTRY_PATTERN.fullmatch(path.name):
            with suppress(FileNotFoundError):  # a partial file was renamed meanwhile
                file_status = path.stat()
                total_size += file_status.st_size
                if match[1] not in leased and (candidates is None or match[1] in candidates):
                    evictable.append((file_status.st_mtime, file_status.st_size, path))
    freed_size = 0
    for _, size, path in sorted(evictable):
        if capacity and total_size - freed_size <= capacity:
            break
        with suppress(FileNotFoundError, PermissionError):  # Windows keeps a mapped file
            path.unlink()
            freed_size += size
    return freed_size


def _compute_checksum(path: Path, tensors: Tensors) -> str:
    checksum = zlib.crc32(path.name.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tensor.shape}{tensor.dtype}".encode(), checksum)
        checksum = zlib.crc32(tensor.contiguous().numpy().reshape(-1).data, checksum)
    return str(checksum)


def has_valid_checksum(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            return (file.metadata() or {}).get("checksum") == _compute_checksum(path, tensors)
    except (FileNotFoundError, SafetensorError):
        return False
