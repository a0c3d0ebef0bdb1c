"""The pooled results of exported files, from the same code as a run on one machine."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from siteadapt.adaptation.embedding.points import Embedding
from siteadapt.adaptation.evaluation.methods import describe_evaluation
from siteadapt.adaptation.evaluation.model_identity import ModelIdentity
from siteadapt.adaptation.evaluation.results import Evaluation, EvaluationSummary, summarise_rows
from siteadapt.adaptation.evaluation.rows import EvaluationRow
from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.pooling.disclosure import MIN_GROUP_SUBJECTS
from siteadapt.adaptation.pooling.duplicates import check_duplicates, make_names_unique
from siteadapt.adaptation.pooling.export_file import Caveat, EstimateRow, read_export_file
from siteadapt.adaptation.pooling.exporting import make_evaluation_rows
from siteadapt.adaptation.pooling.matching import (
    SiteFile,
    check_settings,
    get_model_name,
    match_models,
    match_structures,
)
from siteadapt.adaptation.pooling.totals import add_aggregates, rename_aggregates
from siteadapt.adaptation.quality.audit import AuditedSiteEstimate
from siteadapt.adaptation.quality.site_estimate import SiteEstimate
from siteadapt.adaptation.reports.formatting import format_name_list
from siteadapt.planner.runtime.errors import InputError, Problem, collect_problems, raise_problems

ESTIMATE_COLUMNS = ("site", *EstimateRow._fields)

_CAVEAT_NOTES = {
    Caveat.UNCHECKED_OVERLAP: "only identical scans were recognised as a model's training scans, "
    "not other scans of their subjects",
    Caveat.IDENTICAL_SCANS: "some cases hold identical scans, and each counts in the means",
    Caveat.PREDICTED_REFERENCES: "some references are siteadapt's own unedited predictions, so "
    "their scores measure agreement with a model, not accuracy",
    Caveat.UNKNOWN_VALUES: "some masks hold unknown values, which count as background",
    Caveat.FAILED_CASES: "some cases could not be read or predicted. The site's report names them",
}


@dataclass(frozen=True)
class PooledModel:
    """A row of models.csv: the model that a pooled name stands for at one site."""

    model: str
    site: str
    checksum: str | None
    adapted_from: str | None


@dataclass(frozen=True)
class PooledAdaptation:
    """A row of adaptations.csv: what `adapt` estimated at one site, without labels."""

    site: str
    parent: str | None
    checksum: str | None
    delivered: str
    verdict: str
    scans: int
    estimated_before: float | None
    low_before: float | None
    high_before: float | None
    estimated_after: float | None
    low_after: float | None
    high_after: float | None


@dataclass(frozen=True)
class PooledResults(Evaluation):
    """An `Evaluation` of all sites, whose cases and subjects are pseudonyms."""

    models: tuple[PooledModel, ...] = ()
    adaptations: tuple[PooledAdaptation, ...] = ()
    embedding: Embedding | None = field(default=None, repr=False)


class Pool:
    """The sites of exported files, with their models and structures matched.

    `names` has the names of models by checksum. With `shared_only`, a model that some site lacks
    is left out, and not refused.
    """

    def __init__(self, paths: Sequence[Path], names: Mapping[str, str], shared_only: bool) -> None:
        self.names, self.sites = names, []
        self._empty_paths: list[Path] = []
        problems: list[Problem] = []
        for path in paths:
            with collect_problems(problems):
                sites = [SiteFile(path, site) for site in read_export_file(path).sites]
                self.sites += sites
                self._empty_paths += [path] * (not sites)
        with collect_problems(problems):
            check_duplicates(self.sites)
        raise_problems(problems)
        if not self.sites:
            cause = f"holds no group of {MIN_GROUP_SUBJECTS} subjects, nor does any other file"
            raise InputError(paths[0], cause, "Ask for files without --aggregate-only")
        self.sites = sorted(make_names_unique(self.sites), key=lambda item: item.site.name)
        check_settings(self.sites)
        self._models = match_models(self.sites, names, shared_only)
        self._structures = match_structures(self.sites)

    def list_checksums(self) -> set[str | None]:
        """Return the checksums of all models in the files, and of their parents."""
        return {
            checksum
            for site in (item.site for item in self.sites)
            for model in (*site.models, *site.embedded_models, *(a.model for a in site.adaptations))
            for checksum in (model.checksum, model.adapted_from)
        }

    def list_rows(self) -> list[EvaluationRow]:
        """Return the rows of cases.csv, by model and site."""
        rows = [
            row
            for item, models in self._models.items()
            for row in make_evaluation_rows(item.site, models, self._structures.get(item, {}))
        ]
        return [row for own in group_by(rows, lambda row: row.model).values() for row in own]

    def list_estimate_rows(self) -> list[tuple[object, ...]]:
        """Return the cells of `ESTIMATE_COLUMNS`."""
        return [
            (item.site.name, *row._replace(model=models[row.model]))
            for item, models in self._models.items()
            for row in item.site.case_estimates
            if row.model in models
        ]

    def list_models(self) -> tuple[PooledModel, ...]:
        return tuple(
            PooledModel(name, item.site.name, model.checksum, model.adapted_from)
            for item, models in self._models.items()
            for model in item.site.models
            if (name := models.get(model.id))
        )

    def list_adaptations(self) -> tuple[PooledAdaptation, ...]:
        adaptations = []
        for site in (item.site for item in self.sites):
            for item in site.adaptations:
                parent = item.model.adapted_from
                names = (
                    site.name,
                    parent and get_model_name(parent, self.names),
                    item.model.checksum,
                )
                outcome = item.delivered, item.verdict, item.scans
                low, high = item.interval_before or (None, None)
                before = item.estimated_before, low, high
                low, high = item.interval_after or (None, None)
                adaptations.append(
                    PooledAdaptation(*names, *outcome, *before, item.estimated_after, low, high)
                )
        return tuple(adaptations)

    def summarise_cases(self, rows: Sequence[EvaluationRow]) -> EvaluationSummary:
        """Return the summary of `rows` alone, which are those of `list_rows`."""
        models = next(iter(self._models.values()), {}).values()
        labels = dict.fromkeys(name for own in self._structures.values() for name in own.values())
        return summarise_rows(rows, list(models), list(labels))

    def complete_summary(
        self,
        summary: EvaluationSummary,
        rows: Sequence[EvaluationRow],
        descriptions: Mapping[str, str],
    ) -> EvaluationSummary:
        """Add the aggregates, estimates, notes and methods. `descriptions` is by model name."""
        aggregated = [item for item in self._models if item.site.aggregates]
        parts = [
            rename_aggregates(item.site.aggregates, self._models[item], self._structures[item])
            for item in aggregated
            if item.site.aggregates
        ]
        if parts:
            summary = add_aggregates(summary, parts)
            units = sorted({item.unit for item in summary.figures if item.unit})
            tolerance = aggregated[0].site.nsd_tolerance
            summary = replace(summary, distance_unit=" or ".join(units), nsd_tolerance=tolerance)
        by_name = group_by(self.list_models(), lambda item: item.model)
        summary = replace(
            summary,
            unlabelled=tuple(
                dict.fromkeys(
                    f"{item.site.name}/{row.case}"
                    for item in self.sites
                    for row in item.site.case_estimates
                )
            ),
            estimates=tuple(self._generate_estimates()),
            notes=(*summary.notes, *self._generate_notes(by_name), *_find_equal_sites(summary)),
            model_identities={
                name: ModelIdentity(own[0].checksum)
                for name, own in by_name.items()
                if own[0].checksum and len({item.checksum for item in own}) == 1
            },
        )
        if not summary.statistics:
            return summary
        paragraphs = [
            descriptions.get(name) or _describe_model(name, own)
            for name, own in by_name.items()
            if own[0].checksum
        ]
        sites = [item.site.name for item in aggregated]
        return replace(summary, methods=describe_evaluation(rows, summary, paragraphs, sites))

    def _generate_estimates(self) -> Iterator[SiteEstimate]:
        for item, models in self._models.items():
            by_id = {each.model: each for each in item.site.estimates}
            for each in (by_id[model] for model in models if model in by_id):
                estimates = {str(metric): value for metric, value in each.estimates.items()}
                values = item.site.name, models[each.model], each.cases, each.to_review, estimates
                if each.uncorrected:
                    yield AuditedSiteEstimate(*values, each.audited, each.uncorrected)
                else:
                    yield SiteEstimate(*values)

    def _generate_notes(self, models: Mapping[str, Sequence[PooledModel]]) -> Iterator[str]:
        for name, own in models.items():
            if own[0].checksum and len({item.checksum for item in own}) > 1:
                yield f"{name} is another model at each site. models.csv has their checksums."
        if any(own[0].checksum is None for own in models.values()):
            yield (
                "Mask files record no model, so it is not verified that every site scored the "
                "same models, or that these had not been trained on the cases."
            )
        sites = defaultdict(list)
        for item in self.sites:
            for text in self._describe_site(item):
                sites[text].append(item.site.name)
        for text, names in sites.items():
            yield f"At {format_name_list(names)}, {text}."
        for path in self._empty_paths:
            yield f"{path.name} has no group of {MIN_GROUP_SUBJECTS} subjects, and adds nothing."

    def _describe_site(self, item: SiteFile) -> Iterator[str]:
        site = item.site
        yield from map(_CAVEAT_NOTES.__getitem__, site.caveats)
        if site.aggregates:
            yield (
                "only aggregates were exported. Means, standard deviations and mean changes "
                "include these cases. Totals that include them have no interval, quartiles or "
                "test, and their own distances and volumes have no interval. They have no "
                "quartiles, no rows in cases.csv, and no points in any plot"
            )
        if site.withheld_groups:
            yield (
                f"groups were withheld to protect fewer than {MIN_GROUP_SUBJECTS} subjects, so "
                "the totals of those roles and structures lack the site"
            )
        if len(site.models) > len(self._models.get(item, ())):
            yield "models that other sites lack are left out"
        all_names = {name for own in self._structures.values() for name in own.values()}
        if site.structures and (missing := all_names - set(self._structures[item].values())):
            listed = format_name_list(sorted(missing))
            yield f"a case's score is the mean over fewer structures, without {listed}"


def _find_equal_sites(summary: EvaluationSummary) -> Iterator[str]:
    """Yield a note for sites with equal Dice statistics, whether from rows or from aggregates."""
    values = defaultdict(set)
    for item in summary.statistics:
        if item.site and item.metric == "dice" and item.label is None:
            values[item.site].add((item.model, item.cases, item.mean, item.sd))
    for sites in group_by(sorted(values), lambda site: frozenset(values[site])).values():
        if len(sites) > 1:
            listed = format_name_list(sites)
            yield f"{listed} have identical scores. If they hold the same scans, pool only one."


def _describe_model(name: str, sites: Sequence[PooledModel]) -> str:
    if len({item.checksum for item in sites}) == 1:
        return f"The model {name} has the checksum {sites[0].checksum}."
    return f"For {name}, each site adapted the model with the checksum {sites[0].adapted_from}."
