"""Withholding the names of sites and structures that may identify a patient."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from siteadapt.adaptation.evaluation.score_table import CaseKey
from siteadapt.planner.data.filenames import casefold_name
from siteadapt.planner.data.name_matching import compute_structure_key, is_generic_name
from siteadapt.planner.data.subjects import is_person_name
from siteadapt.planner.runtime.hashing import compute_digest

MIN_NAMED_SITE_SUBJECTS = 3  # a directory with fewer may be one patient's

_WORD = re.compile(r"[^\W\d_]{3,}|\d{4,}")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
# A record number, a date, or the separator within a DICOM patient name
_IDENTIFIER = re.compile(r"\d{5,}|\d{4}([-_.])\d\d\1\d\d|\d\d([-_.])\d\d\2\d{4}|\w\^\w")
_STRUCTURE_ALIAS = re.compile(r"structure-[0-9a-f]{4}")


class NameScreen:
    """Judges names by their form, and by the words that only one subject's names have."""

    def __init__(self, subjects: Mapping[CaseKey, str]) -> None:
        """`subjects` has each case's subject as `site/id`."""
        words: dict[str, set[str]] = defaultdict(set)
        for (_, case), subject in subjects.items():
            words[subject] |= _find_words(f"{case} {subject.partition('/')[2]}")
        counts = Counter(word for own in words.values() for word in own)
        self._personal_words = {word for word, count in counts.items() if count == 1}

    def may_identify(self, name: str) -> bool:
        return bool(
            is_person_name(name)
            or _IDENTIFIER.search(name)
            or _find_words(name) & self._personal_words
        )

    def export_structure(self, name: str, is_personal: bool) -> str:
        """Return `name` or its alias. A name `is_personal` if only one subject's label has it."""
        is_safe = is_generic_name(name) or not (is_personal or self.may_identify(name))
        return name if is_safe else make_structure_alias(name)


def make_structure_alias(name: str) -> str:
    """Return a name that matches the structure at another site, but is too short to reveal it."""
    return f"structure-{compute_digest(compute_structure_key(name))[:4]}"


def is_structure_alias(name: str) -> bool:
    return bool(_STRUCTURE_ALIAS.fullmatch(name))


def _find_words(text: str) -> set[str]:
    return set(_WORD.findall(casefold_name(_CAMEL_CASE_BOUNDARY.sub(" ", text))))
