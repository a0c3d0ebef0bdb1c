"""Text and number formats that the terminal and the pages share."""

from collections.abc import Sequence

from siteadapt.adaptation.quality.assessment import Estimate
from siteadapt.adaptation.quality.audit import AuditedSiteEstimate
from siteadapt.adaptation.quality.site_estimate import SiteEstimate

_MAX_LISTED_NAMES = 10

ROLE_TITLES = {
    "unseen": "Unseen cases",
    "adapted": "Cases seen without labels",
    "trained": "Training cases",
}
ROLE_MEANINGS = {
    "unseen": "No model is known to have been trained on or adapted to the unseen cases.",
    "adapted": "A model was adapted to these subjects' scans without their labels, so new "
    "subjects from the same site may score lower.",
    "trained": "A model was trained on these subjects' labels, so their scores overstate its "
    "accuracy on new subjects.",
}
METRIC_TITLES = {"dice": "Dice", "ap50": "AP at IoU 0.5"}
ESTIMATE_CAUTION = (
    "These scores are estimated without labels. Their ranges show the typical error of such "
    "estimates, and are not confidence intervals. They are too high where a mask is plausible but "
    "wrong, or where this site draws its labels differently from the source."
)
MIXING_CAUTION = (
    "Sites that mix do not prove good masks, and sites that stay apart do not prove bad ones. "
    "Only labels can measure accuracy."
)


def format_number(value: float | None, style: str = ".3f") -> str:
    return "–" if value is None else format(value, style)


def format_interval(low: float | None, high: float | None, style: str) -> str:
    return "" if low is None or high is None else f"{low:{style}} to {high:{style}}"


def format_with_range(value: float, low: float | None, high: float | None, style: str) -> str:
    interval = format_interval(low, high, style)
    return f"{value:{style}} ({interval})" if interval else format(value, style)


def format_p_value(value: float | None) -> str:
    if value is None:
        return ""
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def format_site(site: str | None) -> str:
    return "All sites" if site is None else site


def format_estimate(quality: Estimate | None) -> str:
    """Format an estimate with its range. The ≈ distinguishes it from a measured score."""
    return (
        "–"
        if quality is None
        else f"≈ {quality.value:.2f} ({quality.low:.2f} to {quality.high:.2f})"
    )


def describe_estimates(sites: Sequence[SiteEstimate]) -> str:
    """Return how far the estimates of `sites` can be trusted."""
    audited = dict.fromkeys(item.site for item in sites if isinstance(item, AuditedSiteEstimate))
    if not audited:
        return ESTIMATE_CAUTION
    return (
        f"At {format_name_list(list(audited))}, an audit corrects the mean Dice, and its range is "
        f"a 95% interval. {ESTIMATE_CAUTION.replace('These scores', 'All other scores')}"
    )


def format_distance(value: float | None, unit: str | None) -> str:
    return "–" if value is None else f"{value:.1f} {unit}"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_name_list(names: Sequence[str]) -> str:
    hidden_count = len(names) - _MAX_LISTED_NAMES
    remainder = f" and {hidden_count} more" if hidden_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + remainder
