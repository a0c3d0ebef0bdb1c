"""The user's choice among the series, structures and raters that DATA holds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from siteadapt.planner.data.filenames import casefold_name
from siteadapt.planner.data.name_matching import compute_structure_key
from siteadapt.planner.runtime.errors import InputError

STRUCTURES_SYNTAX = '--structures "liver=Leber|Foie,spleen"'


@dataclass(frozen=True)
class StructureRequest:
    """A structure, and the other names of its masks. An alias may have the wildcard `*`."""

    name: str
    aliases: tuple[str, ...] = ()

    def matches_name(self, name: str) -> bool:
        key = compute_structure_key(name)
        return key == compute_structure_key(self.name) or any(
            fnmatchcase(casefold_name(name), casefold_name(alias).replace("[", "[[]"))
            or key == compute_structure_key(alias)
            for alias in self.aliases
        )


@dataclass(frozen=True)
class Selection:
    """The values of `--series`, `--structures` and `--rater`.

    `series` ignores letter case, and is to be searched for in a series' description or name.
    """

    series: re.Pattern[str] | None = None
    structures: tuple[StructureRequest, ...] = ()
    rater: str | None = None

    @classmethod
    def from_options(
        cls,
        series: str | None = None,
        structures: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
        rater: str | None = None,
    ) -> Self:
        return cls(_compile_series(series), _parse_structures(structures or ()), rater or None)


def _compile_series(series: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(series, re.IGNORECASE) if series else None
    except re.error as error:
        cause = f"is {series!r}, which is not a regular expression ({error})"
        raise InputError("--series", cause, "Escape special characters with \\") from None


def _parse_structures(
    structures: Sequence[str] | Mapping[str, Sequence[str]],
) -> tuple[StructureRequest, ...]:
    if isinstance(structures, Mapping):
        entries = [
            [name, *([aliases] if isinstance(aliases, str) else aliases)]
            for name, aliases in structures.items()
        ]
    else:
        texts = structures.split(",") if isinstance(structures, str) else structures
        entries = [re.split("[=|]", text) for text in texts if text.strip()]
    requests: list[StructureRequest] = []
    for entry in entries:
        name, *aliases = names = [text.strip() for text in entry]
        if not all(names):
            cause = f"has an empty name in {'='.join(names)!r}"
            raise InputError("--structures", cause, f"Write it as in {STRUCTURES_SYNTAX}")
        if repeated := [text for text in names if any(r.matches_name(text) for r in requests)]:
            cause = f"names {repeated[0]} twice"
            raise InputError("--structures", cause, "Give each name to one structure")
        requests.append(StructureRequest(name, tuple(aliases)))
    return tuple(requests)
