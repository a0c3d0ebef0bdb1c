"""A model's description as lines of text."""

from collections.abc import Iterator

from siteadapt.adaptation.reports.formatting import format_count
from siteadapt.adaptation.training.guard import describe_guard_intervention
from siteadapt.planner.model.description import ExpectedInputs, LineageStep, ModelDescription
from siteadapt.planner.model.history import MERGE_COMMAND, SiteRecord


def format_description(description: ModelDescription) -> Iterator[str]:
    structures = (
        f"{name} (an id for each instance)"
        if description.task == "instance"
        else f"{name} ({', '.join(map(str, values))})"
        for name, values in description.structures.items()
    )
    networks = (
        f"{each.configuration} {each.network}, {format_count(each.fold_count, 'fold')}"
        for each in description.networks
    )
    reference = description.reference_encoder or "none"
    if description.blend_weight:
        reference += f", blended in with weight {description.blend_weight:.2f}"
    yield f"Checksum:   {description.checksum}"
    yield f"Inputs:     {_format_inputs(description.inputs)}"
    yield f"Structures: {', '.join(structures)}"
    yield f"Networks:   {'; '.join(networks)}"
    yield f"Reference:  {reference}"
    for step in description.lineage:
        heading = f"{step.number}. {step.command}"
        if step.parent_steps:
            heading += f" from {', '.join(map(str, step.parent_steps))}"
        yield ""
        yield heading + " (this model)" * (step.number == len(description.lineage))
        yield from (f"   {line}" for line in _format_step(step))


def _format_inputs(inputs: ExpectedInputs) -> str:
    channels = (
        name + " (in Hounsfield units)" * (name in inputs.ct_channels) for name in inputs.channels
    )
    text = f"{inputs.dimensions}D, {format_count(len(inputs.channels), 'channel')}: "
    text += ", ".join(channels)
    if inputs.spacing_mm:
        text += f"; trained at {' × '.join(f'{step:.3g}' for step in inputs.spacing_mm)} mm"
    if inputs.dimensions == 3 and not inputs.is_reoriented:
        text += "; stored with the axes of the training files"
    return text


def _format_step(step: LineageStep) -> Iterator[str]:
    yield f"Checksum: {step.checksum or 'not recorded'}"
    yield f"Date:     {step.date or 'not recorded'}, siteadapt {step.siteadapt_version}"
    if step.note:
        yield f"Note:     {step.note}"
    counts = {"labelled": step.labelled_scan_count, "unlabelled": step.unlabelled_scan_count}
    if any(counts.values()):
        yield f"Scans:    {', '.join(f'{n} {kind}' for kind, n in counts.items() if n)}"
    if method := step.details.get("method"):
        yield f"Method:   {method}{', source-free' * bool(step.details.get('source_free'))}"
    if intervention := describe_guard_intervention(step.details):
        yield f"Guard:    {intervention}"
    for number, site in enumerate(step.sites, 1):
        if site.name or site.verdict:
            yield f"Site:     {_format_site(site, number)}"
    if step.command == MERGE_COMMAND:
        yield "Verdict:  none; the verdicts above are for the models before averaging"
    elif step.command == "adapt" and not any(site.verdict for site in step.sites):
        yield "Verdict:  not recorded"


def _format_site(site: SiteRecord, number: int) -> str:
    text = f"{site.name or f'unnamed site {number}'}, {format_count(site.scan_count, 'scan')}"
    if site.verdict:
        text += f": {site.verdict}"
    if site.interval_before and site.interval_after:
        before = _format_dice(site.estimated_before, site.interval_before)
        after = _format_dice(site.estimated_after, site.interval_after)
        text += f"; estimated Dice {before} before, {after} after"
    return text


def _format_dice(value: float | None, interval: tuple[float, float]) -> str:
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"
