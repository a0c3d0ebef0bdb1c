"""How far apart the sites are in the encoder's features: a domain classifier, and a distance."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from siteadapt.planner.data.case import Case
from siteadapt.planner.io.scan import Array

_FOLD_COUNT = 5


@dataclass(frozen=True)
class SiteAccuracy:
    """`balanced` is the mean recall over the sites, and `chance` that of a random classifier."""

    balanced: float
    chance: float


def compute_site_accuracy(vectors: Mapping[Case, Array]) -> SiteAccuracy | None:
    """Cross-validate a logistic regression by subject. A site of one subject is left out."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    subject_counts = Counter(site for site, _ in {(case.site, case.subject) for case in vectors})
    cases = [case for case in vectors if subject_counts[case.site] > 1]
    sites = np.array([case.site for case in cases])
    # Assigned round-robin in site order, so that every training split contains each site.
    subjects = dict.fromkeys(case.subject for case in sorted(cases, key=lambda case: case.site))
    subject_folds = {subject: index % _FOLD_COUNT for index, subject in enumerate(subjects)}
    folds = np.array([subject_folds[case.subject] for case in cases])
    if not cases or any(len(set(sites[folds != fold])) < 2 for fold in set(folds)):
        return None
    classifier = make_pipeline(
        StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000)
    )
    features = np.stack([vectors[case] for case in cases])
    predicted = cross_val_predict(classifier, features, sites, cv=PredefinedSplit(folds))
    return SiteAccuracy(float(balanced_accuracy_score(sites, predicted)), 1 / len(set(sites)))


def compute_site_distance(vectors: Mapping[Case, Array]) -> float | None:
    """Return the distance between two sites' means, in units of the spread within a site.

    It is the mean over the pairs of sites, with one standardised vector per subject. The sampling
    error of the means is subtracted, so equal sites are near 0 at any size.
    """
    groups: dict[str, dict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
    for case, vector in vectors.items():
        groups[case.site][case.subject].append(vector)
    sites = [
        np.array([np.mean(scans, axis=0) for scans in subjects.values()])
        for subjects in groups.values()
        if len(subjects) > 1
    ]
    if len(sites) < 2:
        return None
    std = np.concatenate(sites).std(axis=0)
    sites = [site / np.where(std > 0, std, 1) for site in sites]
    distances = []
    for pair in combinations(sites, 2):
        variances = [site.var(axis=0, ddof=1).sum() for site in pair]
        if not any(variances):
            return None
        squared = np.square(pair[0].mean(axis=0) - pair[1].mean(axis=0)).sum()
        squared -= np.divide(variances, [len(site) for site in pair]).sum()
        distances.append(np.sqrt(max(squared, 0) / np.mean(variances)))
    return float(np.mean(distances))


def describe_separation(accuracy: SiteAccuracy | None, distance: float | None) -> list[str]:
    lines = [] if distance is None else [f"distance between sites {distance:.2f} SD"]
    if accuracy is None:
        return [*lines, "too few sites or subjects for a site classifier"]
    return [
        *lines,
        f"site classifier accuracy {accuracy.balanced:.0%} (chance {accuracy.chance:.0%})",
    ]
