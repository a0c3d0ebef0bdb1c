"""The report of `adapt`, as a page and as JSON."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.quality.assessment import UNCALIBRATED_WARNING
from siteadapt.adaptation.quality.site_estimate import SiteEstimate
from siteadapt.adaptation.quality.sites import estimate_site
from siteadapt.adaptation.reports.formatting import format_count, format_estimate
from siteadapt.adaptation.reports.pages import write_page
from siteadapt.adaptation.training.comparison import CaseChange
from siteadapt.adaptation.training.earlier_sites import EarlierSite, find_earlier_sites
from siteadapt.adaptation.training.guard import GUARD_REVERTED, describe_guard_intervention
from siteadapt.adaptation.training.inputs import AdaptationCase
from siteadapt.adaptation.training.verdict import judge_site
from siteadapt.planner.model.history import SiteRecord, Verdict
from siteadapt.planner.model.model import Model
from siteadapt.planner.planning.image_statistics import ImageStatistics
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.documents import to_json

log = logging.getLogger(__name__)

_ALL_LABELLED_NOTE = "The model was trained on these scans, so expect less on new ones."
_OWN_MASKS_NOTE = (
    "The reference model was fitted on the model's own masks, so it cannot confirm that adapting "
    "helped, and the estimates may be too high. Adapt with --source to get an independent one."
)
_RETENTION_NOTE = (
    "The weights moved only halfway, to limit forgetting at the earlier sites that could not be "
    "checked. For a model of this site alone, adapt the source model."
)
_MAX_DISPLAYED_CASES = 4
_MAX_FLAGGED_FRACTION = 1 / 3


@dataclass(frozen=True)
class SiteChange:
    """A site's estimates. `volumes` has each structure's median volume before and after.

    `decisive` is the scan whose label would best settle an uncertain verdict.
    """

    before: SiteEstimate
    after: SiteEstimate
    verdict: Verdict
    volumes: list[list[float]]
    decisive: CaseChange | None
    subject_count: int

    @property
    def needs_labels(self) -> bool:
        flagged_fraction = self.after.to_review / self.after.cases
        return flagged_fraction > _MAX_FLAGGED_FRACTION or self.verdict == "uncertain"


def get_report_paths(model: Path) -> tuple[Path, Path]:
    """Return the page and the JSON file beside `model`, which must not hold their case names."""
    directory = model.resolve() if model.name in ("", "..") else model
    page_path = directory.with_name(f"{directory.name}-report.html")
    return page_path, page_path.with_suffix(".json")


def record_verdicts(model: Model, changes: Sequence[CaseChange]) -> Model:
    """Return the delivered `model` with each site's verdict and estimates in its last event."""
    if not changes:
        return model
    *earlier_events, event = model.history
    pairs = zip(event.sites, _summarise_site_changes(model, changes).values(), strict=True)
    sites = tuple(_update_site_record(record, change) for record, change in pairs)
    return replace(model, history=(*earlier_events, replace(event, sites=sites)))


def write_adaptation_report(
    paths: tuple[Path, Path],
    model: Model,
    target: Sequence[AdaptationCase],
    changes: Sequence[CaseChange],
) -> None:
    """Write the missing `paths` of the report on the delivered `model`, and log the verdicts."""
    page_path, json_path = paths
    details = model.history[-1].details
    is_delivered = details.get("guard") != GUARD_REVERTED
    sites = _summarise_site_changes(model, changes)
    earlier_sites = find_earlier_sites(model.history[:-1], target)
    if not json_path.exists():
        document = _make_document(sites, earlier_sites, model, is_delivered)
        write_atomically(json_path, to_json(document))
    if page_path.exists():
        return
    cases_by_site = group_by(target, lambda case: case.record.case.site)
    notes = []
    if intervention := describe_guard_intervention(details):
        notes.append(f"The guard {intervention}.")
    if not model.has_estimates:
        notes.append(UNCALIBRATED_WARNING)
    if model.reference and not model.reference.is_independent:
        notes.append(_OWN_MASKS_NOTE)
    if all(case.label_hash for case in target):
        notes.append(_ALL_LABELLED_NOTE)
    if is_delivered and "update_fraction" in details:
        notes.append(_RETENTION_NOTE)
    write_page(
        page_path,
        "adaptation.html.jinja",
        sites=sites,
        notes=notes,
        earlier_sites=earlier_sites,
        counts={site: len(cases) for site, cases in cases_by_site.items()},
        site_statistics={
            site: ImageStatistics.compute_median(
                [case.image_statistics for case in cases if case.image_statistics]
            )
            for site, cases in cases_by_site.items()
        },
        source=model.source,
        structures=model.labels.structures,
        flat=not any(case.record.is_volumetric for case in target),
        unit="mm" if model.source is None or model.source.spacing else "px",
        changes=sorted(changes, key=lambda change: -change.difference)[:_MAX_DISPLAYED_CASES],
        flagged=[
            (change.case, assessment.reasons)
            for change in changes
            if (assessment := change.after if is_delivered else change.before).is_flagged
        ],
        is_delivered=is_delivered,
        labelled_sites=[
            s for s, cases in cases_by_site.items() if all(c.label_hash for c in cases)
        ],
    )
    for site, change in sites.items():
        dice = (
            format_estimate(each.estimates.get("dice")) for each in (change.before, change.after)
        )
        dice_text = ": Dice {} before, {} after".format(*dice) if model.has_estimates else ""
        scans = format_count(change.after.cases, "scan")
        log.info(
            "%s, estimated without labels on %s: %s%s.", site, scans, change.verdict, dice_text
        )
        if change.decisive:
            log.info("A label of %s would decide (--use-labels).", change.decisive.case.name)
    for earlier in earlier_sites:
        checked_as = ", ".join(earlier.checked_as)
        status = (
            f"checked as {checked_as}" if checked_as else "not checked, as its scans are absent"
        )
        log.info("Earlier site: %s, %s.", earlier.name, status)
    log.info("The report is in %s", page_path)


def _update_site_record(record: SiteRecord, change: SiteChange) -> SiteRecord:
    before, after = (each.estimates.get("dice") for each in (change.before, change.after))
    return replace(
        record,
        verdict=change.verdict,
        estimated_before=before.value if before else None,
        estimated_after=after.value if after else None,
        interval_before=(before.low, before.high) if before else None,
        interval_after=(after.low, after.high) if after else None,
    )


def _summarise_site_changes(model: Model, changes: Sequence[CaseChange]) -> dict[str, SiteChange]:
    """Return the change at each site, in the order of the last event's `sites`."""
    event = model.history[-1]
    is_delivered = event.details.get("guard") != GUARD_REVERTED
    sites = {}
    for index, (site, site_changes) in enumerate(
        sorted(group_by(changes, lambda change: change.case.site).items())
    ):
        unlabelled = [change for change in site_changes if change.measured_gain is None]
        corroboration = event.sites[index].corroboration if event.sites else None
        verdict = judge_site(site_changes, model.reference, corroboration, is_delivered)
        sites[site] = _summarise_site_change(
            site, unlabelled or site_changes, model, verdict, is_delivered
        )
    return sites


def _summarise_site_change(
    site: str, changes: Sequence[CaseChange], model: Model, verdict: Verdict, is_delivered: bool
) -> SiteChange:
    original = [change.before for change in changes]
    delivered = [change.after for change in changes] if is_delivered else original
    volumes = np.median([[each.volumes for each in group] for group in (original, delivered)], 1)
    decisive = None
    if verdict == "uncertain" and changes[0].measured_gain is None:
        # Its masks differ, and the reference is sure enough of one for the label to be typical.
        decisive = max(changes, key=lambda c: c.difference * max(c.before.quality, c.after.quality))
    return SiteChange(
        estimate_site(site, "before", original, model),
        estimate_site(site, "after", delivered, model),
        verdict,
        volumes.T.tolist(),
        decisive,
        len({change.case.subject for change in changes}),
    )


def _make_document(
    sites: dict[str, SiteChange],
    earlier_sites: Sequence[EarlierSite],
    model: Model,
    is_delivered: bool,
) -> dict[str, object]:
    entries = {}
    for site, change in sites.items():
        entry: dict[str, object] = {"verdict": change.verdict, "scans": change.after.cases}
        entry["subjects"] = change.subject_count
        for name, site_estimate in (("before", change.before), ("after", change.after)):
            dice = site_estimate.estimates.get("dice")
            entry[f"estimated_{name}"] = dice and dice.value
            entry[f"interval_{name}"] = dice and [dice.low, dice.high]
        entries[site] = entry | {"scan_to_label": change.decisive and change.decisive.case.name}
    return {
        "delivered": "adapted" if is_delivered else "original",
        "encoder": model.reference and model.reference.encoder,
        "sites": entries,
        "earlier_sites": [
            {"name": site.name, "checked": bool(site.checked_as), "checked_as": site.checked_as}
            for site in earlier_sites
        ],
    }
