"""Telling a repeated export from another hospital whose site has the same name."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.pooling.export_file import ExportedSite
from siteadapt.adaptation.pooling.matching import SiteFile
from siteadapt.adaptation.reports.names import name_directories
from siteadapt.planner.data.filenames import casefold_name
from siteadapt.planner.runtime.errors import Problem, raise_problems

_SAME_NAME_REMEDY = (
    "Give one file for each site. Two hospitals with one name must export again with --site-name"
)


def check_duplicates(sites: Sequence[SiteFile]) -> None:
    """Refuse a pseudonym that is in two files, and a site name whose cases may be."""
    by_name: dict[str, list[SiteFile]] = defaultdict(list)
    cases: dict[str, SiteFile] = {}
    fingerprints = {item: _list_fingerprints(item.site) for item in sites}
    problems = []
    for item in sites:
        earlier = by_name[casefold_name(item.site.name)]
        owners = {cases.setdefault(row.case, item) for row in item.site.case_rows} - {item}
        owners |= {other for other in earlier if other.site == item.site}
        suspects = [
            other
            for other in earlier
            if other.path != item.path and _may_overlap(fingerprints[item], fingerprints[other])
        ]
        if owners:
            other = min(owners, key=lambda owner: owner.path)
            cause = f"is a duplicate: it repeats results of {other.site.name} from {other.path}"
            problems.append(Problem(str(item.path), cause, "Give only one of the two files"))
        elif suspects:
            other = suspects[0]
            cause = f"has the site {item.site.name}, as {other.path} does, and may be a duplicate"
            problems.append(Problem(str(item.path), cause, _SAME_NAME_REMEDY))
        earlier.append(item)
    raise_problems(problems)


def make_names_unique(sites: Sequence[SiteFile]) -> list[SiteFile]:
    """Append the file's name to a site name that several files have.

    `sites` must pass `check_duplicates`, so no such site has aggregates, which repeat its name.
    """
    renamed = {}
    for group in group_by(sites, lambda item: casefold_name(item.site.name)).values():
        paths = list(dict.fromkeys(item.path for item in group))
        if len(paths) > 1:
            file_names = {path: name for name, path in name_directories(paths).items()}
            for item in group:
                name = f"{item.site.name} ({file_names[item.path]})"
                renamed[item] = replace(item, site=replace(item.site, name=name))
    return [renamed.get(item, item) for item in sites]


def _list_fingerprints(site: ExportedSite) -> dict[str, Counter[Hashable]]:
    """Return, by kind, values that another export of the same cases would repeat."""
    if site.aggregates:
        return {}
    scores = [row for row in site.case_scores if row.reference_voxels]
    references = {(row.case, row.label): row.reference_voxels for row in scores}
    values: dict[str, Sequence[Hashable]] = {
        "references": list(references.values()),
        "scores": [(r.reference_voxels, r.predicted_voxels, r.dice, r.assd) for r in scores],
        "estimates": [(row.estimated_dice, row.novelty) for row in site.case_estimates],
        "features": [row.features for row in site.case_features],
        "adaptations": [item.model.checksum for item in site.adaptations],
    }
    return {kind: Counter(items) for kind, items in values.items() if items}


def _may_overlap(first: dict[str, Counter[Hashable]], second: dict[str, Counter[Hashable]]) -> bool:
    """Return False only if the fingerprints show that two sites have different cases."""
    kinds = first.keys() & second.keys()
    for kind in kinds:
        # Voxel counts also match by chance, but unlike scores they do not depend on the hardware.
        limit = min(first[kind].total(), second[kind].total()) / 2 if kind == "references" else 0
        if (first[kind] & second[kind]).total() > limit:
            return True
    return not kinds
