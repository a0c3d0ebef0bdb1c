"""Importing users' code, which registers networks and methods.

Only files that the user names and installed entry points are imported, never code that a model
directory refers to.
"""

import sys
from collections.abc import Iterable
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_checksum, compute_digest

ENTRY_POINT_GROUP = "siteadapt.plugins"

_loaded_checksums: dict[Path, str] = {}
_loaded_entry_points: list[object] = []


def load_plugins(paths: Iterable[str | Path] | str | Path) -> None:
    """Import each Python file, unless this process has imported its current content already."""
    for given_path in [paths] if isinstance(paths, str | Path) else paths:
        path = Path(given_path).resolve()
        if path.suffix != ".py" or not path.is_file():
            raise InputError(given_path, "is not a Python file", "Give --plugin a .py file")
        if _loaded_checksums.get(path) != (checksum := compute_checksum(path)):
            _import_file(path)
            _loaded_checksums[path] = checksum


def get_plugin_paths() -> tuple[Path, ...]:
    """Return the files that `load_plugins` has imported, which a worker process needs too."""
    return tuple(_loaded_checksums)


@cache
def load_entry_points() -> None:
    """Import the modules that installed packages declare under `ENTRY_POINT_GROUP`."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        _loaded_entry_points.append(entry_point.load())


def has_loaded_plugins() -> bool:
    return bool(_loaded_checksums or _loaded_entry_points)


def _import_file(path: Path) -> None:
    # The name is unique, so that a file called numpy.py shadows nothing.
    spec = spec_from_file_location(f"_siteadapt_plugin_{compute_digest(path)[:12]}", path)
    assert spec is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    # Compiled from source, since cached bytecode misses an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
