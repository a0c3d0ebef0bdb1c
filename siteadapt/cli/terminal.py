"""Messages on standard error, and results on standard output. Users' text is never markup."""

import io
import json
import logging
import math
import os
import sys
import traceback
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any

from rich.console import Console

from siteadapt.planner.runtime.progress import console as progress_console
from siteadapt.planner.runtime.text import escape_unprintable

result_console = Console(markup=False, highlight=False, emoji=False)
_message_console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_LEVEL_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}


class _ConsoleLogHandler(logging.Handler):
    """Prints a record as one line, with a timestamp if standard error is redirected."""

    def emit(self, record: logging.LogRecord) -> None:
        text = _LEVEL_PREFIXES.get(record.levelno, "") + escape_unprintable(record.getMessage())
        if not _message_console.is_terminal:
            timestamp = datetime.fromtimestamp(record.created).astimezone()
            text = f"{timestamp.isoformat(timespec='seconds')} {text}"
        if record.exc_info:
            lines = "".join(traceback.format_exception(record.exc_info[1])).splitlines()
            text = "\n".join([text, *map(escape_unprintable, lines)])
        # The progress console prints above its bar, but --quiet silences it.
        console = _message_console if progress_console.quiet else progress_console
        style = "red" if record.levelno >= logging.ERROR else None
        console.print(text, style=style, soft_wrap=True)


def configure_terminal(is_quiet: bool = False) -> None:
    """Set up logging and the consoles. With `is_quiet`, progress and info messages are off."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as Python does for stderr
    # Under torchrun, rank zero prints for all processes.
    result_console.quiet = "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"
    progress_console.quiet = is_quiet or result_console.quiet
    logger = logging.getLogger("siteadapt")
    logger.handlers = [_ConsoleLogHandler()]
    logger.setLevel(logging.WARNING if is_quiet else logging.INFO)


def log_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    """Log a library's warning like any other message. It replaces `warnings.showwarning`."""
    logging.getLogger(__name__).warning("%s: %s", category.__name__, message)


def reserve_stdout() -> None:
    """Send to standard error what C libraries and subprocesses write to standard output."""
    descriptor = sys.stdout.fileno()
    sys.stdout = os.fdopen(os.dup(descriptor), "w", encoding=sys.stdout.encoding)
    os.dup2(sys.stderr.fileno(), descriptor)


def print_result(text: str) -> None:
    result_console.print(escape_unprintable(text), soft_wrap=True)


def print_json(document: Mapping[str, object]) -> None:
    """Print `document` as one line of strict JSON in ASCII."""
    if not result_console.quiet:
        sys.stdout.write(json.dumps(to_json_data(document), allow_nan=False, default=str) + "\n")
        sys.stdout.flush()


def to_json_data(value: Any) -> Any:
    """Convert dataclasses to objects, arrays to lists and non-finite numbers to None, recursively.

    Pydantic's encoder would refuse the surrogates of a file name in another encoding.
    """
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and scalars
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_data(item) for key, item in value.items()}
    if isinstance(value, Set):
        value = sorted(value)
    if isinstance(value, list | tuple):
        return list(map(to_json_data, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
