"""Estimated scores of a site. Never mixed with measured ones."""

import math
from collections.abc import Sequence

import numpy as np

from siteadapt.adaptation.quality.assessment import Assessment, Estimate
from siteadapt.adaptation.quality.site_estimate import SiteEstimate
from siteadapt.planner.model.model import Model


def find_positive_indices(assessments: Sequence[Assessment], model: Model) -> list[int]:
    """Return the indices of the scans that presumably contain a structure.

    Empty masks are excluded up to the fraction of empty labels in the source domain, since a
    measured mean excludes true negatives too.
    """
    expected_empty_count = (
        int((1 - max(model.source.presence)) * len(assessments)) if model.source else 0
    )
    negative_indices = set(
        [index for index, item in enumerate(assessments) if not any(item.volumes)][
            :expected_empty_count
        ]
    )
    return [index for index in range(len(assessments)) if index not in negative_indices]


def estimate_site(
    site: str, model_name: str, assessments: Sequence[Assessment], model: Model
) -> SiteEstimate:
    estimates = {}
    counted = [assessments[index] for index in find_positive_indices(assessments, model)]
    for metric in assessments[0].estimates:
        values = [item.estimates[metric].value for item in counted]
        # All scans of a site may share one bias, so more scans do not reduce their error.
        bias = np.mean([item.estimates[metric].error for item in counted])
        error = math.sqrt(bias**2 + np.var(values) / max(len(values) - 1, 1))
        estimates[metric] = Estimate.from_standard_error(float(np.mean(values)), error)
    return SiteEstimate(
        site, model_name, len(assessments), sum(item.is_flagged for item in assessments), estimates
    )
