"""ASCII aliases of paths, for SimpleITK.

It cannot open a non-ASCII path on Windows, nor a path that is not valid UTF-8 on any system.
"""

import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from siteadapt.planner.io.formats import get_format_suffix
from siteadapt.planner.io.itk_header import TextHeader

_UNSAFE_CHARACTERS = re.compile(rb"[\x80-\xff/\\:]+")


@contextmanager
def alias_input_path(path: Path, header: TextHeader | None = None) -> Iterator[str]:
    """Yield an ASCII path with the content of `path`, and of the data files of its `header`."""
    data_files = header.list_data_files() if header else []
    if all(str(file).isascii() for file in (path, *data_files)):
        yield str(path)
        return
    with _make_ascii_directory() as directory:
        alias = directory / f"input{get_format_suffix(path)}"
        if header and data_files:
            _alias_detached_data(header, alias)
        else:
            _link_or_copy(path, alias)
        yield str(alias)


@contextmanager
def alias_output_path(path: Path) -> Iterator[str]:
    """Yield an ASCII path to write one file to, which then becomes `path`."""
    if str(path).isascii():
        yield str(path)
        return
    with _make_ascii_directory() as directory:
        alias = directory / f"output{get_format_suffix(path)}"
        yield str(alias)
        shutil.copyfile(alias, path)


@contextmanager
def _make_ascii_directory() -> Iterator[Path]:
    """Yield a private temporary directory. On Windows, the default has the user's name."""
    parents = (tempfile.gettempdir(), os.environ.get("PUBLIC", ""))
    parent = next((parent for parent in parents if parent and parent.isascii()), None)
    with tempfile.TemporaryDirectory(prefix="siteadapt-", dir=parent) as name:
        yield Path(name)


def _alias_detached_data(header: TextHeader, alias: Path) -> None:
    """Write the header to `alias` with ASCII names for its data files, and link those beside it."""
    content, field = header.path.read_bytes(), header.data_file.encode()
    fields = content[: header.end_offset].replace(field, _make_ascii_name(field))
    alias.write_bytes(fields + _make_ascii_name(content[header.end_offset :]))
    for name in set(header.list_data_names()):
        if (path := header.path.parent / name).exists():  # the reader reports a missing one
            _link_or_copy(path, alias.with_name(_make_ascii_name(os.fsencode(name)).decode()))


def _make_ascii_name(name: bytes) -> bytes:
    """Replace each run of separators and non-ASCII bytes by its CRC. A pattern's %d is kept."""
    return _UNSAFE_CHARACTERS.sub(lambda match: b"%08x" % zlib.crc32(match[0]), name)


def _link_or_copy(path: Path, alias: Path) -> None:
    try:
        alias.symlink_to(path.absolute())
    except OSError:  # Windows allows symbolic links only in developer mode
        shutil.copyfile(path, alias)
