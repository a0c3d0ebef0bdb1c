"""The private record of a model's subjects, which is stored beside the model directory."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from siteadapt.planner.data.case import Case
from siteadapt.planner.data.filenames import casefold_name
from siteadapt.planner.data.records import CaseRecord
from siteadapt.planner.data.signature import Signature
from siteadapt.planner.model.storage import compute_model_digest, list_lineage_checksums
from siteadapt.planner.runtime.atomic import stage_atomic_write
from siteadapt.planner.runtime.documents import parse_document, read_json, to_json
from siteadapt.planner.runtime.errors import InputError

logger = logging.getLogger(__name__)

_REMEDY = "Move it away, and repeat the command that made the model"


@dataclass(frozen=True)
class CaseIdentity:
    """The normalised names of a case. `is_stated` is true for a subject id from a manifest."""

    site: str
    directory: str
    name: str
    subject: str
    is_stated: bool


@dataclass(frozen=True)
class RecordedScan:
    identity: CaseIdentity
    content_hash: str
    signature: Signature | None


@dataclass(frozen=True)
class _StoredRecord:
    format_version: Literal[1]
    model_checksum: str
    scans: tuple[RecordedScan, ...]


def identify_case(case: Case) -> CaseIdentity:
    is_stated = case.has_stated_subject
    # An inferred id has a site prefix only where the data has several sites.
    subject = case.subject if is_stated else case.subject.rpartition("/")[2]
    directory = str(case.images[0].absolute().parent.resolve())
    return CaseIdentity(
        casefold_name(case.site),
        directory,
        casefold_name(case.name),
        casefold_name(subject),
        is_stated,
    )


def get_record_path(model_directory: Path) -> Path:
    directory = model_directory.resolve()
    return directory.with_name(f"{directory.name}-subjects.json")


def read_subject_record(model_directory: Path) -> tuple[RecordedScan, ...]:
    """Return the recorded scans, or none if the record is missing, invalid or unrelated.

    An ancestor's record is valid too, so a site can use its own for a model that others continued.
    """
    with suppress(InputError):
        stored = _read_stored_record(get_record_path(model_directory))
        if stored.model_checksum in list_lineage_checksums(model_directory):
            return stored.scans
    return ()


def write_subject_record(
    model_directory: Path, records: Iterable[CaseRecord], *parent_directories: Path | None
) -> None:
    """Add `records`, and the records of `parent_directories`, to a finished model's record.

    A failure is only logged, since the model is usable and `evaluate` reports a missing record.
    """
    path = get_record_path(model_directory)
    scans = (
        *read_subject_record(model_directory),
        *(scan for parent in parent_directories if parent for scan in read_subject_record(parent)),
        *(RecordedScan(identify_case(r.case), r.content_hash, r.signature) for r in records),
    )
    if not scans:
        return
    stored = _StoredRecord(1, compute_model_digest(model_directory), tuple(dict.fromkeys(scans)))
    try:
        if path.exists() and _read_stored_record(path) == stored:  # raises for a user's file
            return
        with stage_atomic_write(path) as partial:
            partial.touch(mode=0o600)
            partial.write_text(to_json(stored), encoding="utf-8")
    except InputError as error:
        logger.warning("The record of the model's subjects was not written: %s", error.problems[0])


def _read_stored_record(path: Path) -> _StoredRecord:
    return parse_document(_StoredRecord, read_json(path, _REMEDY), path, _REMEDY)
