"""The output directory of a command: locking, resuming, and protection against overwriting."""

import json
import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from siteadapt.planner.runtime.atomic import (
    PARTIAL_PREFIX,
    explain_write_errors,
    make_partial_path,
    replace_file,
    write_atomically,
)
from siteadapt.planner.runtime.documents import read_json
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import (
    compute_checksum,
    compute_digest,
    compute_format_1_digest,
)
from siteadapt.planner.runtime.migration import Document, add_program_version, migrate_document
from siteadapt.planner.runtime.version import VERSION

log = logging.getLogger(__name__)

STATE_DIRECTORY = ".siteadapt"
_OUTPUT_CONFLICT_REMEDY = "Choose another --out, or move the existing files elsewhere"


@dataclass(frozen=True)
class Workspace:
    """A command's output directory. `scratch_directory` holds the state for resuming."""

    directory: Path
    command: str

    @property
    def scratch_directory(self) -> Path:
        return self.directory / STATE_DIRECTORY / self.command

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch_directory, ignore_errors=True)

    def write_output(
        self, path: Path, write: Callable[[Path], object], *, keep_previous: bool = False
    ) -> None:
        """Make `path` the file that `write` creates at a temporary path, and lose no user's edit.

        An edited file stays as it is if the output has not changed since it was last written.
        Otherwise it is renamed first, as is any differing file with `keep_previous`.
        """
        record = (
            self.directory
            / STATE_DIRECTORY
            / "checksums"
            / compute_digest(path.relative_to(self.directory))
        )
        temporary_path = make_partial_path(path)
        with explain_write_errors(path):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write(temporary_path)
                new_checksum = compute_checksum(temporary_path)
                last_checksum = record.read_text("ascii") if record.exists() else None
                if path.exists() and (checksum := compute_checksum(path)) != new_checksum:
                    if new_checksum == last_checksum:
                        return
                    if last_checksum not in (None, checksum):
                        _rename_as_backup(path, "edited")
                    elif keep_previous or last_checksum is None:
                        _rename_as_backup(path, "previous")
                replace_file(temporary_path, path)
                write_atomically(record, new_checksum)
            finally:
                temporary_path.unlink(missing_ok=True)


def _rename_as_backup(path: Path, kind: str) -> None:
    candidates = (path.with_stem(f"{path.stem}.{kind}-{index}") for index in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    replace_file(path, backup_path)
    log.warning("%s is written again, so the %s file is now %s.", path, kind, backup_path.name)


@contextmanager
def lock_output_directory(
    directory: Path,
    command: str,
    request: Mapping[str, object],
    output_paths: Collection[Path] | None = None,
) -> Iterator[Workspace]:
    """Lock `directory` for `command`. Refuse it if it holds another request or foreign files.

    `request` holds everything that determines the result; only its hashes are stored. None of
    `output_paths` may exist before the first run. If it is None, the directory must be empty.
    """
    state_directory = directory / STATE_DIRECTORY
    record = state_directory / f"{command}.json"
    check_output_conflicts(directory, command, output_paths)
    with explain_write_errors(directory):
        state_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(state_directory / "lock", timeout=0).acquire()
        except Timeout:
            raise InputError(
                directory,
                "another process is writing there",
                "Wait for it to end, or choose another --out",
            ) from None
    with lock:
        if record.exists():
            _check_same_request(record, request)
        else:
            _write_request(record, request)
        _remove_partial_files(directory, output_paths)
        workspace = Workspace(directory, command)
        try:
            yield workspace
        except InputError:
            # With nothing to resume, the corrected command may use the same directory.
            written = (
                [*directory.glob("[!.]*")]
                if output_paths is None
                else [p for p in output_paths if p.exists()]
            )
            if not written and not any(workspace.scratch_directory.glob("*")):
                record.unlink()
            raise


def check_output_conflicts(
    directory: Path, command: str, output_paths: Collection[Path] | None = None
) -> None:
    """Refuse a directory with files that `command` did not write. Call it before slow reads."""
    if (directory / STATE_DIRECTORY / f"{command}.json").exists():
        return
    if directory.exists() and not directory.is_dir():
        raise InputError(directory, "is a file, but must be a directory", _OUTPUT_CONFLICT_REMEDY)
    if output_paths is None:
        foreign_paths = [path for path in directory.glob("*") if not path.name.startswith(".")]
        foreign_paths += (directory / STATE_DIRECTORY).glob("[!.]*.json")
        if foreign_paths:
            raise InputError(
                directory, "is not empty, and nothing is ever overwritten", _OUTPUT_CONFLICT_REMEDY
            )
        return
    for path in output_paths:
        if path.exists() or path.is_symlink():
            raise InputError(
                path, "exists already, and nothing is ever overwritten", _OUTPUT_CONFLICT_REMEDY
            )


def _remove_partial_files(directory: Path, output_paths: Collection[Path] | None) -> None:
    """Delete partial files. A shared directory may be huge, so search only near the outputs."""
    pattern = f"{PARTIAL_PREFIX}*"
    partial_paths = list(
        (directory if output_paths is None else directory / STATE_DIRECTORY).rglob(pattern)
    )
    for parent in {path.parent for path in output_paths or ()}:
        partial_paths += parent.glob(pattern)
    for partial_path in partial_paths:
        with suppress(FileNotFoundError, PermissionError):  # Windows keeps an open file
            partial_path.unlink()


def _write_request(path: Path, request: Mapping[str, object]) -> None:
    record = {
        "format_version": len(_RECORD_MIGRATIONS) + 1,
        "siteadapt_version": VERSION,
        "hash_format": 2,
        "request": {name: compute_digest(value) for name, value in request.items()},
    }
    write_atomically(path, json.dumps(record))


def _check_same_request(path: Path, request: Mapping[str, object]) -> None:
    """Raise unless the record at `path` holds the hashes of `request`."""
    record = migrate_document(
        read_json(path, _OUTPUT_CONFLICT_REMEDY), _RECORD_MIGRATIONS, path, _OUTPUT_CONFLICT_REMEDY
    )
    compute_hash = compute_format_1_digest if record["hash_format"] == 1 else compute_digest
    stored, actual = record["request"], {n: compute_hash(value) for n, value in request.items()}
    changed = sorted(name for name in stored | actual if stored.get(name) != actual.get(name))
    if changed:
        version = record["siteadapt_version"]
        origin = "" if version == VERSION else f" by siteadapt {version}"
        raise InputError(
            path.parents[1],
            f"holds a run that was started{origin} with other {', '.join(changed)}",
            "Repeat the first command to resume it, or choose another --out",
        )


def _migrate_record_format_1(hashes: Document) -> Document:
    return add_program_version({"hash_format": 1, "request": hashes})


_RECORD_MIGRATIONS = (_migrate_record_format_1,)
