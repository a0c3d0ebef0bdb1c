"""Reading nnU-Net's JSON files, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from siteadapt.planner.runtime.documents import read_json
from siteadapt.planner.runtime.errors import InputError

Document = dict[str, Any]

_RESTORE_REMEDY = "Restore the file as nnU-Net v2 wrote it"


def read_document(path: Path) -> Document:
    document = read_json(path, _RESTORE_REMEDY)
    if not isinstance(document, dict):
        raise InputError(path, "holds no JSON object", _RESTORE_REMEDY)
    return document


def get_intensity_properties(document: Document) -> Document:
    """Return the statistics of each channel, whose key had another name in early versions."""
    legacy = document.get("foreground_intensity_properties_by_modality")
    key = "foreground_intensity_properties_per_channel"
    return legacy if legacy and key not in document else document[key]


@contextmanager
def explain_parse_errors(path: str | Path) -> Iterator[None]:
    """Convert the exceptions of parsing a document into an InputError that names `path`."""
    try:
        yield
    except KeyError as error:
        raise InputError(path, f"lacks the entry {error}", _RESTORE_REMEDY) from error
    except ValidationError as error:
        details = "; ".join(
            " ".join([*map(str, detail["loc"]), detail["msg"]]) for detail in error.errors()
        )
        raise InputError(path, f"holds a wrong value ({details})", _RESTORE_REMEDY) from error
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(path, f"holds a wrong value ({error})", _RESTORE_REMEDY) from error


def make_unsupported_error(path: str | Path, feature: str, supported: str) -> InputError:
    return InputError(
        path,
        f"uses {feature}, which siteadapt cannot reproduce",
        f"Give a model that was trained with {supported}",
    )
