"""The result of `monitor-drift`: each site's status, as status.json and as text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from siteadapt.adaptation.monitoring.history import SiteHistory
from siteadapt.adaptation.monitoring.sequential import Change
from siteadapt.adaptation.reports.formatting import format_count
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.text import escape_unprintable

STATUS_NAME = "status.json"

# Placeholders keep paths out of status.json.
NEXT_STEPS = {
    "siteadapt predict MODEL DATA --out masks --quality": "Review the masks of the new scans.",
    "siteadapt adapt MODEL DATA --source SOURCE --out adapted": (
        "If they are worse, adapt the model, and monitor the adapted one in a new --state."
    ),
    "siteadapt monitor-drift MODEL DATA --state DIR --accept-drift": (
        "If they are still good, close the alert. The next new scans become the baseline."
    ),
}

_MAX_PRINTED_CHANGES = 6


@dataclass(frozen=True)
class SiteStatus:
    """A site's status. `scan_count` counts all batches, and `untested_count` awaits a test."""

    drift: bool
    batch_count: int
    scan_count: int
    baseline_batch: int
    untested_count: int
    alert_batch: int | None = None
    since_batch: int | None = None
    changes: tuple[Change, ...] = ()
    next_steps: tuple[str, ...] = ()

    @classmethod
    def from_history(cls, site: SiteHistory) -> "SiteStatus":
        test, alert = site.last_test, site.alert
        last_tested = test.batch if test else site.baseline_batch
        return cls(
            drift=alert is not None,
            batch_count=len(site.batches),
            scan_count=sum(len(batch.scans) for batch in site.batches),
            baseline_batch=site.baseline_batch,
            untested_count=0 if alert else len(site.list_observations(last_tested + 1)),
            alert_batch=last_tested if alert else None,
            since_batch=alert.since_batch if alert else None,
            changes=alert.changes if alert else (),
            next_steps=tuple(NEXT_STEPS) if alert else (),
        )

    def describe(self) -> str:
        """Return one sentence or two, without the changes."""
        if self.drift:
            return f"Drift since batch {self.since_batch}, detected at batch {self.alert_batch}."
        if self.batch_count < self.baseline_batch:
            return "The drift is accepted. The next new scans become the baseline."
        if self.batch_count == self.baseline_batch:
            return f"Batch {self.baseline_batch} is the baseline. Nothing is tested yet."
        if self.untested_count:
            scans = format_count(self.untested_count, "new scan")
            return f"No alert so far. {scans} will be tested once more have arrived."
        return f"No drift detected up to batch {self.batch_count}."


@dataclass(frozen=True)
class DriftStatus:
    """The status of every monitored site. The counts are those of one call."""

    sites: dict[str, SiteStatus]
    new_scan_count: int
    repeated_scan_count: int
    page: Path

    @property
    def has_alert(self) -> bool:
        return any(site.drift for site in self.sites.values())

    def __str__(self) -> str:
        new_scans = format_count(self.new_scan_count, "new scan")
        lines = [f"{new_scans}; {self.repeated_scan_count} counted before."]
        for name, site in self.sites.items():
            lines.append(f"{name}: {site.describe()}")
            lines += [f"  {describe_change(item)}" for item in site.changes[:_MAX_PRINTED_CHANGES]]
            if (hidden_count := len(site.changes) - _MAX_PRINTED_CHANGES) > 0:
                lines.append(f"  and {hidden_count} more")
        if self.has_alert:
            for command, purpose in NEXT_STEPS.items():
                lines += [purpose, f"  {command}"]
        return "\n".join(map(escape_unprintable, [*lines, f"Control charts: {self.page}"]))


def describe_change(change: Change) -> str:
    if change.before is None or change.after is None:
        return f"{change.signal}: shifted"
    before, after = (f"{float(f'{value:.3g}'):,.10g}" for value in (change.before, change.after))
    if before == after:
        return f"{change.signal}: shifted in some scans, with the median still {after}"
    return f"{change.signal}: median from {before} to {after}"


def write_status(directory: Path, sites: Mapping[str, SiteStatus], problem_count: int) -> None:
    """Write status.json. It names the changed signals, but holds no value measured on a scan."""
    documents = {
        name: vars(site)
        | {"changes": [{"group": item.group, "signal": item.signal} for item in site.changes]}
        for name, site in sites.items()
    }
    document = {"sites": documents, "problem_count": problem_count}
    write_atomically(directory / STATUS_NAME, json.dumps(document, indent=2) + "\n")
