"""`siteadapt export-results`"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from siteadapt.adaptation.pooling.disclosure import MIN_GROUP_SUBJECTS
from siteadapt.adaptation.pooling.export_file import ExportedSite, format_export_file
from siteadapt.adaptation.pooling.exporting import SiteExporter
from siteadapt.adaptation.pooling.local_results import find_results_path, read_local_results
from siteadapt.adaptation.pooling.pseudonyms import PseudonymKey
from siteadapt.adaptation.reports.formatting import format_count
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.errors import InputError, Problem, collect_problems, raise_problems
from siteadapt.planner.runtime.text import escape_unprintable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportSummary:
    """What the exported file holds. `contents` has sentences by site name."""

    out: Path
    aggregate_only: bool
    contents: dict[str, tuple[str, ...]]
    key_files: tuple[Path, ...]

    def __str__(self) -> str:
        lines = [f"{self.out} is a text file that holds{'' if self.contents else ' no results.'}"]
        for site, contents in self.contents.items():
            lines += [f"the site name {site}, with", *(f"  - {line}" for line in contents)]
        lines.append("It has no case name, subject id, path, scan date, voxel hash or image.")
        if self.key_files:
            lines.append(
                "Its rows per case are pseudonymous, not anonymous. --aggregate-only omits them."
            )
            lines += [f"Keep the key at this site: {path}" for path in self.key_files]
        return "\n".join(map(escape_unprintable, lines))


def export_results(
    results: Sequence[str | Path] | str | Path,
    out: str | Path,
    *,
    aggregate_only: bool = False,
    site_name: str | None = None,
) -> ExportSummary:
    """Write a site's outputs of `evaluate`, `score`, `adapt` and `embed` to one file without names.

    Cases get random pseudonyms, whose key is written to the directories of `results`.
    `aggregate_only` leaves out all rows per case and groups of fewer than five subjects.
    `site_name` is one name for all results, which then count as one site, or a list of SITE=NAME.
    """
    out = Path(out)
    paths = [Path(results)] if isinstance(results, str | Path) else list(map(Path, results))
    if not paths:
        raise InputError("RESULTS", "none is given", "Name the --out of evaluate, embed or adapt")
    local_results = {}
    problems: list[Problem] = []
    for path in paths:
        with collect_problems(problems):
            directory = find_results_path(path)
            local_results[directory.resolve()] = read_local_results(directory)
    raise_problems(problems)

    key = PseudonymKey(list(local_results.values()))
    exporter = SiteExporter(list(local_results.values()), key, site_name, aggregate_only)
    sites = tuple(exporter.generate_sites())
    content = format_export_file(sites, aggregate_only).encode()
    if out.is_dir() or (out.exists() and out.read_bytes() != content):
        remedy = "Give --out the name of a new file"
        raise InputError(out, "exists already, and nothing is ever overwritten", remedy)
    key_files = () if aggregate_only else tuple(key.save())  # before any pseudonym is used
    write_atomically(out, content)
    if not sites:
        message = "No group has scores or estimates of %d subjects, so nothing is exported."
        logger.warning(message, MIN_GROUP_SUBJECTS)
    contents = {site.name: tuple(_describe_site(site)) for site in sites}
    return ExportSummary(out, aggregate_only, contents, key_files)


def _describe_site(site: ExportedSite) -> Iterator[str]:
    models = [*site.models, *site.embedded_models, *(item.model for item in site.adaptations)]
    if checksums := list(dict.fromkeys(model.checksum for model in models if model.checksum)):
        yield f"the checksums of {format_count(len(checksums), 'model')}: {', '.join(checksums)}"
    if site.structures:
        yield f"the structure names {', '.join(site.structures)}"
    for rows, content in (
        (site.case_scores, "scores, distances and volumes"),
        (site.case_estimates, "estimated scores and novelty"),
        (site.case_features, "projected features"),
    ):
        if rows:
            cases = format_count(len({row.case for row in rows}), "case")
            subjects = format_count(len({row.subject for row in rows}), "subject")
            yield f"{content} of {cases} from {subjects}, under random pseudonyms"
    if site.aggregates:
        yield f"statistics of scores and volumes in groups of {MIN_GROUP_SUBJECTS} or more subjects"
    if site.estimates:
        yield "each model's estimated mean score"
    for item in site.adaptations:
        yield f"the verdict of adapt ({item.verdict}), and its estimated mean Dice before and after"
    if site.caveats:
        yield f"the flags {', '.join(site.caveats)}"
    if site.withheld_groups:
        yield f"the count of groups withheld to protect few subjects: {site.withheld_groups}"
