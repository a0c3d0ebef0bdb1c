"""The sites that a model was adapted to before, and whether this adaptation has their scans."""

from collections.abc import Sequence
from dataclasses import dataclass

from siteadapt.adaptation.training.guard import GUARD_REVERTED
from siteadapt.adaptation.training.inputs import AdaptationCase
from siteadapt.planner.model.history import MERGE_COMMAND, HistoryEvent, SiteRecord


@dataclass(frozen=True)
class EarlierSite:
    """`name` is the stored one, or else refers to a step of `describe-model`.

    `checked_as` has the sites of the present target that are this site. `is_learnt` is false if
    the guard kept the previous weights at each of its turns.
    """

    name: str
    checked_as: tuple[str, ...]
    is_learnt: bool = True


def find_earlier_sites(
    history: Sequence[HistoryEvent], target: Sequence[AdaptationCase]
) -> list[EarlierSite]:
    """Return each site once. Sites are the same if they share a scan or a name."""
    groups: list[tuple[str, str | None, set[str]]] = []
    learnt_scans: set[str] = set()
    for step, event in enumerate(history, 1):
        if event.command != "adapt":
            continue
        # Format 1 did not divide an event's scans into sites.
        records = event.sites or (SiteRecord(len(event.adapted)),)
        pairs = zip(records, event.site_scans or (event.adapted,), strict=False)
        for number, (record, hashes) in enumerate(pairs, 1):
            position, name = f"site {number} of step {step}", record.name
            keys = {*hashes, *filter(None, [name])}
            if event.details.get("guard") != GUARD_REVERTED:
                learnt_scans.update(hashes)
            for group in [group for group in groups if group[2] & keys]:
                groups.remove(group)
                position, name, keys = group[0], name or group[1], keys | group[2]
            groups.append((position, name, keys))
    scans = [(case.record.case.site, case.record.content_hash) for case in target]
    return [
        EarlierSite(
            name or position,
            tuple(sorted({scan[0] for scan in scans if keys.intersection(scan)})),
            not keys.isdisjoint(learnt_scans),
        )
        for position, name, keys in groups
    ]


def needs_retention(history: Sequence[HistoryEvent], sites: Sequence[EarlierSite]) -> bool:
    """Return whether adapting could forget one of the earlier `sites` without the guard noticing.

    A site that adapts a merged model again starts a round, whose merge restores the other sites.
    """
    is_next_round = any(site.checked_as for site in sites) and history[-1].command == MERGE_COMMAND
    return not is_next_round and any(site.is_learnt and not site.checked_as for site in sites)
