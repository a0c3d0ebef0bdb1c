"""Random pseudonyms, and their key, which stays beside the results that hold the real names."""

import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from siteadapt.adaptation.evaluation.case_table import read_result_table
from siteadapt.adaptation.evaluation.score_table import CaseKey
from siteadapt.adaptation.pooling.export_file import PSEUDONYM_PATTERN
from siteadapt.adaptation.pooling.local_results import LocalResults
from siteadapt.planner.runtime.atomic import explain_write_errors
from siteadapt.planner.runtime.csv_files import write_csv
from siteadapt.planner.runtime.errors import InputError

_KEY_STEM = "pseudonym-key"
_KEY_COLUMNS = ("site", "case", "subject", "case_pseudonym", "subject_pseudonym")

_KeyRow = tuple[str, ...]


class PseudonymKey:
    """Gives each case and subject of `results` a pseudonym, the same as in earlier exports.

    Each directory has key files for its own cases. No key file is ever changed: `save` writes the
    rows that a directory lacks to a new file.
    """

    def __init__(self, results: Sequence[LocalResults]) -> None:
        self._stored = {item.path: list(_read_key_rows(item.path)) for item in results}
        self._cases: dict[CaseKey, str] = {}
        subjects: dict[str, str] = {}
        for rows in self._stored.values():
            for site, case, subject, case_pseudonym, subject_pseudonym in rows:
                self._cases.setdefault((site, case), case_pseudonym)
                subjects.setdefault(subject, subject_pseudonym)
        subject_ids: dict[CaseKey, str] = {}
        self._subjects: dict[CaseKey, str] = {}
        self._rows: dict[Path, list[_KeyRow]] = {item.path: [] for item in results}
        for item in results:
            for key, own_id in qualify_subjects(item).items():
                subject = subject_ids.setdefault(key, own_id)
                self._cases.setdefault(key, _make_pseudonym("c"))
                self._subjects[key] = subjects.setdefault(subject, _make_pseudonym("s"))
                self._rows[item.path].append((*key, subject, *self.get_pseudonyms(*key)))

    def get_pseudonyms(self, site: str, case: str) -> tuple[str, str]:
        """Return the pseudonyms of a case and of its subject."""
        return self._cases[site, case], self._subjects[site, case]

    def save(self) -> list[Path]:
        """Write the new rows, and return all key files."""
        for directory, rows in self._rows.items():
            stored = set(self._stored[directory])
            if new_rows := [row for row in rows if row not in stored]:
                path = _create_key_file(directory)
                write_csv(path, _KEY_COLUMNS, new_rows)
                path.chmod(0o600)
        return [path for directory in self._rows for path in _list_key_files(directory)]


def qualify_subjects(results: LocalResults) -> dict[CaseKey, str]:
    """Return each case's subject as `site/id`, with the first site that has the subject.

    An inferred id has this prefix only in data of several sites, and a manifest's id never.
    """
    subjects = {(row.site, row.case): row.subject for row in results.case_rows}
    first_sites: dict[str, str] = {}
    for (site, _), subject in sorted(subjects.items()):
        first_sites.setdefault(subject, f"{site}/")
    return {
        key: first_sites[subject] + subject.removeprefix(first_sites[subject])
        for key, subject in subjects.items()
    }


def _make_pseudonym(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(8)}"  # the prefix keeps it text in a spreadsheet


def _list_key_files(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"{_KEY_STEM}*.csv"), key=lambda path: (len(path.name), path))


def _read_key_rows(directory: Path) -> Iterable[_KeyRow]:
    """Yield the valid rows. The cases of a damaged row or file get new pseudonyms."""
    for path in _list_key_files(directory):
        with suppress(InputError):
            for _, cells in read_result_table(path, _KEY_COLUMNS, ""):
                row = tuple(cells[column] or "" for column in _KEY_COLUMNS)
                if all(re.fullmatch(PSEUDONYM_PATTERN, cell) for cell in row[-2:]):
                    yield row


def _create_key_file(directory: Path) -> Path:
    """Create an empty file under a new name, which no concurrent export can take."""
    for number in count(1):
        path = directory / f"{_KEY_STEM}{f'-{number}' * (number > 1)}.csv"
        with explain_write_errors(path), suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
            break
    return path
