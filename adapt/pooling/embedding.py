"""The projected features of exported files, as the input of an embedding."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from siteadapt.adaptation.embedding.points import EncodedCase
from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.pooling.export_file import ExportedSite
from siteadapt.adaptation.pooling.matching import get_model_name
from siteadapt.adaptation.reports.formatting import format_name_list
from siteadapt.adaptation.reports.plots import select_evenly
from siteadapt.planner.data.case import Case

_MAX_CASES = 5000


def collect_features(
    sites: Sequence[ExportedSite], names: Mapping[str, str]
) -> tuple[dict[str, dict[Case, EncodedCase]], list[str]]:
    """Return the features by model name and case, and notes on what is left out.

    Only one model's features are comparable, so the models are those that most sites embedded.
    """
    site_counts = Counter(model for site in sites for model in site.embedded_models)
    if not site_counts:
        return {}, []
    commonest = max(site_counts, key=site_counts.__getitem__)
    included = [site for site in sites if commonest in site.embedded_models]
    if len(included) == 1 and sum(bool(site.embedded_models) for site in sites) > 1:
        return {}, ["There is no embedding, as no two sites ran embed with the same model."]
    models = {
        model.id: get_model_name(model.checksum or "", names)
        for model in site_counts
        if all(model in site.embedded_models for site in included)
    }
    notes = []
    if len(models) < len(site_counts):
        notes.append(
            "The embedding lacks the models that only some sites embedded, since features of "
            "different models cannot be compared."
        )
    if missing := [site.name for site in sites if commonest not in site.embedded_models]:
        listed, name = format_name_list(missing), models[commonest.id]
        notes.append(f"The embedding lacks {listed}, which exported no features of {name}.")

    cases = {}
    for site in included:
        rows = (row for row in site.case_features if row.model in models)
        by_case = group_by(rows, lambda row: row.case).values()
        complete = [{row.model: row for row in own} for own in by_case if len(own) == len(models)]
        # The layout depends on the order, which must not be that of the random pseudonyms.
        cases[site.name] = sorted(complete, key=lambda own: own[commonest.id].features)
    limit = None
    if sum(map(len, cases.values())) > _MAX_CASES:
        limit = _MAX_CASES // len(cases)
        notes.append(f"The embedding shows at most {limit} cases of each site.")
    encoded: dict[str, dict[Case, EncodedCase]] = {name: {} for name in models.values()}
    for site_name, site_cases in cases.items():
        for case_rows in select_evenly(site_cases, limit or len(site_cases)):
            for row in case_rows.values():
                case = Case(site_name, row.case, (), None, row.subject)
                encoded[models[row.model]][case] = EncodedCase(
                    np.array([row.features], np.float32), row.dice, row.estimated_dice, row.trained
                )
    return encoded if all(encoded.values()) else {}, notes
