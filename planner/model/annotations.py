"""The text that a user attaches to a model: a note, and the names of sites."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from siteadapt.planner.model.storage import MODEL_FILE, has_lineage, read_model_document
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.documents import to_json
from siteadapt.planner.runtime.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Annotations:
    """`site_names` is in the order of `HistoryEvent.sites`. None leaves a value as it is."""

    note: str | None
    site_names: tuple[str | None, ...] = ()

    @classmethod
    def from_options(cls, note: str | None, site_name: str | None, sites: Iterable[str]) -> Self:
        """Parse --site-name: a name for the only one of `sites`, or a list of SITE=NAME."""
        sites = sorted(set(sites))
        if site_name is None:
            return cls(note)
        if len(sites) == 1:
            return cls(note, (site_name.strip().removeprefix(f"{sites[0]}="),))
        names = parse_site_names(site_name, sites)
        return cls(note, tuple(map(names.get, sites)))

    def write_to_model(self, directory: Path) -> None:
        """Set the annotations of a finished model's last event. An empty text removes one.

        They are outside the model's checksum and the command's request, so a rerun may set them.
        """
        if self.note is None and not self.site_names:
            return
        document = read_model_document(directory)
        if not has_lineage(document):
            log.warning("%s has an older format, without --note or --site-name.", directory)
            return
        event = document["history"][-1]
        if self.note is not None:
            event["note"] = _clean_text(self.note)
        for site, name in zip(event["sites"], self.site_names, strict=False):
            if name is not None:
                site["name"] = _clean_text(name)
        write_atomically(directory / MODEL_FILE, to_json(document))


def parse_site_names(text: str, sites: Sequence[str]) -> dict[str, str]:
    """Return the names in the list SITE=NAME of --site-name. A SITE alone keeps its own name."""
    names = {}
    for item in text.split(","):
        site, separator, name = (part.strip() for part in item.partition("="))
        if site not in sites:
            example = ",".join(map("{}={}".format, sites, "AB"))
            raise InputError(
                "--site-name",
                f"has {item.strip()!r}, but the data's sites are {', '.join(sites)}",
                f"Give SITE=NAME for each site to name, as in {example}",
            )
        names[site] = name if separator else site
    return names


def _clean_text(text: str) -> str | None:
    """Replace the surrogates of an argument in another encoding, which UTF-8 cannot store."""
    return text.strip().encode(errors="replace").decode() or None
