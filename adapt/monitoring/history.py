"""The stored batches and tests of each site. It holds hashes, but no case name, path or image."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from siteadapt.adaptation.monitoring.change_point import Observation
from siteadapt.adaptation.monitoring.measurement import Measurement
from siteadapt.adaptation.monitoring.sequential import Alert, DriftTest, run_due_test
from siteadapt.planner.data.signature import Signature
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.documents import parse_document
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.migration import migrate_document

HISTORY_NAME = "history.json"

_REMEDY = "Restore it from a backup, or start again with another --state"


@dataclass(frozen=True)
class CountedScan:
    """A scan's identity. Only a subject's first scan in a batch has a `measurement`."""

    content_hash: str
    signature: Signature
    name_hash: str
    subject_hash: str
    measurement: Measurement | None


@dataclass(frozen=True)
class Batch:
    """The new scans of a site in one call, on the ISO `date`."""

    date: str
    scans: tuple[CountedScan, ...]


@dataclass
class SiteHistory:
    """Batches are numbered from 1. `file_hashes` are those of the counted scans and copies."""

    batches: list[Batch] = field(default_factory=list)
    tests: list[DriftTest] = field(default_factory=list)
    file_hashes: list[str] = field(default_factory=list)
    baseline_batch: int = 1

    @property
    def last_test(self) -> DriftTest | None:
        """The latest test against the current baseline. No test follows one with an alert."""
        is_current = self.tests and self.tests[-1].batch >= self.baseline_batch
        return self.tests[-1] if is_current else None

    @property
    def alert(self) -> Alert | None:
        return self.last_test.alert if self.last_test else None

    def list_observations(self, first_batch: int | None = None) -> list[Observation]:
        """Return the measured scans from `first_batch` onwards, by default the baseline's."""
        first_batch = first_batch or self.baseline_batch
        return [
            Observation(number, scan.subject_hash, scan.measurement)
            for number, batch in enumerate(self.batches[first_batch - 1 :], first_batch)
            for scan in batch.scans
            if scan.measurement
        ]

    def add_batch(self, batch: Batch) -> None:
        """Append `batch`, and test it unless an alert is open."""
        self.batches.append(batch)
        if not self.alert and (test := run_due_test(self.list_observations(), self.last_test)):
            self.tests.append(test)

    def accept_drift(self) -> None:
        """Close an open alert. The next batch is the new baseline.

        The batches that raised the alert were selected by it, so they would bias a new baseline.
        """
        if self.alert:
            self.baseline_batch = len(self.batches) + 1


@dataclass
class History:
    """The sites that one model monitors. `uses_reference` tells how its Dice was estimated."""

    model_digest: str
    uses_reference: bool
    sites: dict[str, SiteHistory] = field(default_factory=dict)
    format_version: int = 1


def read_history(directory: Path) -> History | None:
    """Return the history in `directory`, or None if it has none."""
    path = directory / HISTORY_NAME
    if not path.exists():
        return None
    try:
        document = json.loads(path.read_bytes())  # years of scans exceed the limit of `read_json`
    except (OSError, ValueError) as error:
        raise InputError(path, f"cannot be read ({error})", _REMEDY) from error
    return parse_document(History, migrate_document(document, (), path, _REMEDY), path, _REMEDY)


def write_history(directory: Path, history: History) -> None:
    write_atomically(directory / HISTORY_NAME, json.dumps(history, default=vars))
