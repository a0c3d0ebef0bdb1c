"""A model's history: an event for each command that created or changed it."""

import datetime
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from siteadapt.planner.runtime.version import VERSION

Verdict = Literal["helped", "unchanged", "uncertain"]

MERGE_COMMAND = "merge-models"


@dataclass(frozen=True)
class SiteRecord:
    """A site whose scans a command used. `name` is only ever the user's --site-name.

    The other fields belong to `adapt`. The estimates are the mean Dice of the parent and of the
    delivered model, with their intervals. `corroboration` is the parent U-Net's agreement with
    the reference model.
    """

    scan_count: int
    name: str | None = field(default=None, compare=False)
    verdict: Verdict | None = None
    estimated_before: float | None = None
    estimated_after: float | None = None
    interval_before: tuple[float, float] | None = None
    interval_after: tuple[float, float] | None = None
    corroboration: float | None = None


@dataclass(frozen=True)
class HistoryEvent:
    """A command that created or changed the model. Scans are identified only by content hash.

    `parents` has the checksums of the models that the command read. `sites` is in the sorted
    order of the data's site names, which are not stored. For `adapt`, `site_scans` has the
    hashes of each. `date` is in UTC.

    A merge directly follows the last events of its `parents`, in their order. These follow the
    history that the parents share.
    """

    command: str
    details: dict[str, str | int | float | bool | None] = field(default_factory=dict)
    trained: tuple[str, ...] = ()
    adapted: tuple[str, ...] = ()
    siteadapt_version: str = VERSION
    parents: tuple[str, ...] = ()
    sites: tuple[SiteRecord, ...] = ()
    date: datetime.date | None = field(default=None, compare=False)
    note: str | None = field(default=None, compare=False)
    site_scans: tuple[tuple[str, ...], ...] = ()


def get_utc_date() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


def count_site_scans(scan_sites: Iterable[str]) -> tuple[SiteRecord, ...]:
    """Return a record for each site, given the site's name of each scan."""
    return tuple(SiteRecord(count) for _, count in sorted(Counter(scan_sites).items()))
