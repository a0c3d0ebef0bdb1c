"""Turning local results into the sites of an exported file."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from siteadapt.adaptation.evaluation.rows import EvaluationRow
from siteadapt.adaptation.evaluation.score_table import CaseKey
from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.pooling.disclosure import aggregate_site
from siteadapt.adaptation.pooling.export_file import (
    EstimateRow,
    ExportedEstimate,
    ExportedSite,
    FeatureRow,
    ScoreRow,
)
from siteadapt.adaptation.pooling.local_results import RESTORE_REMEDY, CaseRecord, LocalResults
from siteadapt.adaptation.pooling.names import MIN_NAMED_SITE_SUBJECTS, NameScreen
from siteadapt.adaptation.pooling.pseudonyms import PseudonymKey, qualify_subjects
from siteadapt.adaptation.quality.assessment import Estimate
from siteadapt.planner.model.annotations import parse_site_names
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.text import escape_unprintable

logger = logging.getLogger(__name__)

_get_adapter = cache(TypeAdapter)


@dataclass(frozen=True)
class SiteExporter:
    """Builds the exported sites of `results`. `site_name` is the option --site-name."""

    results: Sequence[LocalResults]
    key: PseudonymKey
    site_name: str | None
    aggregate_only: bool

    def generate_sites(self) -> Iterator[ExportedSite]:
        names = {row.site for item in self.results for row in item.case_rows}
        names |= {name for item in self.results for name, _ in item.adaptations}
        given_names = _parse_site_names(self.site_name, sorted(names))
        groups = group_by(sorted(names), lambda name: given_names.get(name, name))
        for index, (name, group) in enumerate(sorted(groups.items())):
            parts = [part for item in self.results if (part := _select_sites(item, group))]
            site = self._build_site(parts, name, name in given_names.values(), index)
            if site.case_rows or site.aggregates or site.estimates or site.adaptations:
                yield site

    def _build_site(
        self, parts: Sequence[LocalResults], name: str, is_given_name: bool, index: int
    ) -> ExportedSite:
        evaluations = [part for part in parts if part.scores or part.estimates]
        models = tuple(dict.fromkeys(model for part in evaluations for model in part.models))
        embedded_models = tuple(
            dict.fromkeys(
                model for part in parts if part.features for model in part.embedded_models
            )
        )
        _check_rows(evaluations, "scores", [model.id for model in models])
        estimated_models = {row.model for part in evaluations for row in part.estimates}
        _check_rows(evaluations, "estimates", estimated_models)
        _check_rows(parts, "features", ())
        subjects = dict(pair for part in parts for pair in qualify_subjects(part).items())
        screen = NameScreen(subjects)
        structures = _export_structures(evaluations, screen)
        site = ExportedSite(
            name,
            models,
            tuple(dict.fromkeys(structures.values())),
            _get_tolerance(evaluations),
            tuple(sorted({caveat for part in evaluations for caveat in part.caveats})),
            adaptations=tuple(item for part in parts for _, item in part.adaptations),
            estimates=tuple(_merge_estimates(parts)),
            embedded_models=embedded_models,
            case_scores=self._export_rows(parts, "scores", ScoreRow, structures),
            case_estimates=self._export_rows(parts, "estimates", EstimateRow),
            case_features=self._export_rows(parts, "features", FeatureRow),
        )
        subject_count = max([len(set(subjects.values())), *(a.subjects for a in site.adaptations)])
        if not is_given_name and (
            subject_count < MIN_NAMED_SITE_SUBJECTS or screen.may_identify(name)
        ):
            site = replace(site, name=_make_site_alias(site, index))
            logger.warning(
                "The site %s is exported as %s, since its name may be a patient's. "
                "Name the site with --site-name.",
                *(name, site.name),
            )
        if not self.aggregate_only:
            return site
        names = {model.id: model.id for model in models}
        return aggregate_site(site, make_evaluation_rows(site, names, {}))

    def _export_rows(
        self,
        parts: Sequence[LocalResults],
        kind: str,
        row_type: Any,
        structures: Mapping[str, str] | None = None,
    ) -> tuple[Any, ...]:
        """Return the allowed cells of the rows, in the random order of their pseudonyms."""
        exported = []
        for part in parts:
            for row in getattr(part, kind):
                is_record = isinstance(row, CaseRecord)
                cells = {
                    name: row.cells.get(name) if is_record else getattr(row, name)
                    for name in row_type._fields
                }
                cells["case"], cells["subject"] = self.key.get_pseudonyms(row.site, row.case)
                cells["model"] = row.model
                if structures:
                    cells["label"] = structures[row.label]
                try:
                    exported.append(_get_adapter(row_type).validate_python(cells))
                except ValidationError as error:
                    cause = f"has an invalid {error.errors()[0]['loc'][0]} for {row.case}"
                    raise InputError(part.path, cause, RESTORE_REMEDY) from None
        return tuple(sorted(exported, key=attrgetter("subject", "case")))


def make_evaluation_rows(
    site: ExportedSite, models: Mapping[str, str], structures: Mapping[str, str]
) -> list[EvaluationRow]:
    """Return the scores of `models`, which maps ids to names. `structures` renames some."""
    common: dict[str, Any] = {"site": site.name, "nsd_tolerance": site.nsd_tolerance}
    rows = []
    for row in site.case_scores:
        if row.model in models:
            cells = row._asdict() | common
            cells["model"], cells["label"] = models[row.model], structures.get(row.label, row.label)
            rows.append(EvaluationRow(**cells))
    order = {name: index for index, name in enumerate(models.values())}
    return sorted(rows, key=lambda row: order[row.model])


def _parse_site_names(text: str | None, sites: Sequence[str]) -> dict[str, str]:
    """Return the new names by site. `text` is one name for all, or a list of SITE=NAME."""
    if text is None:
        return {}
    text = escape_unprintable(text.strip())
    if text and "=" not in text:
        return dict.fromkeys(sites, text)
    names = parse_site_names(text, sites)
    if not all(names.values()):
        raise InputError("--site-name", "has an empty name", "Give SITE=NAME for each site to name")
    return names


def _select_sites(results: LocalResults, sites: Collection[str]) -> LocalResults | None:
    """Return the part of `results` that belongs to `sites`, if there is any."""
    part = replace(
        results,
        scores=[row for row in results.scores if row.site in sites],
        estimates=[row for row in results.estimates if row.site in sites],
        features=[row for row in results.features if row.site in sites],
        site_estimates=[pair for pair in results.site_estimates if pair[0] in sites],
        adaptations=[pair for pair in results.adaptations if pair[0] in sites],
    )
    return part if part.case_rows or part.adaptations else None


def _check_rows(parts: Sequence[LocalResults], kind: str, models: Collection[str]) -> None:
    """Refuse a repeated row, and a case that one of `models` lacks."""
    sources: dict[tuple[str, CaseKey, str | None], Path] = {}
    for part in parts:
        for row in getattr(part, kind):
            key = row.model, (row.site, row.case), getattr(row, "label", None)
            if key in sources:
                cause = f"repeats one model's {kind} of {row.site}/{row.case} from {sources[key]}"
                raise InputError(part.path, cause, "Export each case's results once")
            sources[key] = part.path
    for (_, case, label), path in sources.items():
        if any((model, case, label) not in sources for model in models):
            raise InputError(
                path,
                f"has {kind} of {'/'.join(case)} that another model of its site lacks",
                "Evaluate all models on the same cases, in one evaluate command",
            )


def _get_tolerance(evaluations: Sequence[LocalResults]) -> float | None:
    paths = {row.nsd_tolerance: part.path for part in evaluations for row in part.scores}
    if len(paths) > 1:
        first, second, *_ = paths.values()
        raise InputError(second, f"has another --tolerance than {first}", "Evaluate with one")
    return next(iter(paths), None)


def _export_structures(evaluations: Sequence[LocalResults], screen: NameScreen) -> dict[str, str]:
    """Return the exported name of each scored structure."""
    rows = [row for part in evaluations for row in part.scores]
    scored = {row.label for row in rows}
    annotated = {(row.label, row.site, row.subject) for row in rows if row.reference_voxels}
    subject_counts = Counter(label for label, _, _ in annotated)
    names = {}
    for part in evaluations:
        # `score` reads names from each case's label files, and not from a model.
        is_free_text = not part.models[0].checksum
        for name in (name for name in part.structures if name in scored):
            names[name] = screen.export_structure(name, is_free_text and subject_counts[name] < 2)
            while Counter(names.values())[names[name]] > 1:  # two aliases may be equal
                names[name] = screen.export_structure(f"{names[name]} {name}", True)
    for name, exported in names.items():
        if name != exported:
            logger.warning(
                "The structure %s is exported as %s, since its name may identify a patient.",
                *map(escape_unprintable, (name, exported)),
            )
    return names


def _merge_estimates(parts: Sequence[LocalResults]) -> Iterator[ExportedEstimate]:
    """Yield one estimate per model. Errors are averaged, as one site's batches share their bias."""
    items = [item for part in parts for _, item in part.site_estimates]
    for model, own in group_by(items, lambda item: item.model).items():
        if len(own) == 1:
            yield own[0]
            continue
        weights = [item.cases for item in own]
        estimates = {}
        for metric in set(own[0].estimates).intersection(*(item.estimates for item in own)):
            # An audit's interval holds only for the cases that it sampled.
            values = [
                (item.uncorrected if metric == "dice" else None) or item.estimates[metric]
                for item in own
            ]
            means = np.average([(each.value, each.error) for each in values], 0, weights)
            estimates[metric] = Estimate.from_standard_error(*means.tolist())
        to_review = sum(item.to_review for item in own)
        yield ExportedEstimate(model, sum(weights), to_review, dict(sorted(estimates.items())))


def _make_site_alias(site: ExportedSite, index: int) -> str:
    """Return a name that depends on the site's results alone, so that a rerun repeats it."""
    values = [row.dice for row in site.case_scores] + [row.novelty for row in site.case_estimates]
    values += [row.features[0] for row in site.case_features]
    digest = compute_digest([index, sorted(map(str, values)), site.adaptations])
    return f"site-{digest[:6]}"
