"""A collection's cases, and their split by subject into training and held-out sets."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Self

from siteadapt.adaptation.studies.study_file import CollectionConfig, SiteGroup, Study
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.inspection import inspect_dataset
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.task_inference import set_task
from siteadapt.planner.planning.measure import compute_label_hash
from siteadapt.planner.runtime.errors import InputError, raise_problems
from siteadapt.planner.runtime.hashing import compute_digest

log = logging.getLogger(__name__)

Sites = tuple[str, ...]
Cases = tuple[Case, ...]


@dataclass(frozen=True)
class Transfer:
    """One source and one target domain. No subject is in two of the four groups of cases.

    `other_test_cases` are held out at the source or at sites that are neither source nor target.
    """

    source: Sites
    target: Sites
    source_training_cases: Cases
    target_training_cases: Cases
    target_test_cases: Cases
    other_test_cases: Cases


@dataclass(frozen=True)
class Cohort:
    """A collection's cases. `content_digests` identifies each image and label, not their paths."""

    collection: CollectionConfig
    dataset: Dataset
    content_digests: dict[Case, str]

    @classmethod
    def from_collection(
        cls,
        collection: CollectionConfig,
        root: Path,
        task: str | None = None,
        selection: Selection | None = None,
    ) -> Self:
        dataset = find_cases(root / collection.data, selection=selection)
        named_sites = {
            site
            for group in collection.sources + collection.targets
            for site in _get_group_sites(group)
        }
        if unknown_sites := sorted(named_sites - set(dataset.sites)):
            cause = f"has no site named {unknown_sites[0]}"
            raise InputError(dataset.root, cause, f"Choose from {', '.join(dataset.sites)}")
        if collection.sources and collection.targets:
            dataset = find_cases(root / collection.data, sorted(named_sites), selection=selection)
        dataset = set_task(dataset, task)
        inspection = inspect_dataset(
            dataset, "required", lambda case: case.label and compute_label_hash(case.label)
        )
        raise_problems(inspection.problems)
        for warning in inspection.warnings:
            log.warning("%s", warning)
        content_digests = {
            replace(record.case, subject=record.subject): compute_digest([record.identity, label])
            for record, label in zip(inspection.records, inspection.results, strict=True)
        }
        # Every subset must declare all labels, including those that its cases lack.
        is_multiclass = inspection.labels and len(inspection.labels.values) > 2
        labels = inspection.labels if is_multiclass else inspection.dataset.labels
        channel_names = inspection.dataset.channel_names
        return cls(
            collection,
            Dataset(
                dataset.root, tuple(content_digests), channel_names, labels, task=task or "semantic"
            ),
            content_digests,
        )

    def make_subset(self, cases: Iterable[Case]) -> Dataset:
        return replace(
            self.dataset, cases=tuple(sorted(cases, key=lambda case: (case.site, case.name)))
        )

    def list_transfers(self, study: Study) -> list[Transfer]:
        transfers = [
            self._make_transfer(source, target, study) for source, target in self._list_site_pairs()
        ]
        if not transfers:
            cause = "has no two labelled sites to use as source and target"
            raise InputError(self.dataset.root, cause, "Give a directory of sites, or a manifest")
        return transfers

    def split_folds(self, fold_count: int) -> list[Cases]:
        """Assign the subjects to folds round-robin, stratified by site."""
        subjects = (
            subject
            for site in self.dataset.sites
            for subject in shuffle_subjects(self._get_site_cases([site]))
        )
        subject_folds = {
            subject: index % fold_count for index, subject in enumerate(dict.fromkeys(subjects))
        }
        cases = self.dataset.cases
        folds = (
            tuple(case for case in cases if subject_folds[case.subject] == fold)
            for fold in range(fold_count)
        )
        return [fold for fold in folds if fold]

    def _list_site_pairs(self) -> list[tuple[Sites, Sites]]:
        collection = self.collection
        # A site of one subject cannot be split, so it is only used in a group of sites.
        splittable_sites = [
            (site,)
            for site in self.dataset.sites
            if len(shuffle_subjects(self._get_site_cases([site]))) > 1
        ]
        sources = list(map(_get_group_sites, collection.sources)) or splittable_sites
        targets = list(map(_get_group_sites, collection.targets)) or splittable_sites

        def list_other_sites(sites: Sites, groups: Sequence[SiteGroup]) -> Sites:
            candidates = [
                site for group in groups for site in _get_group_sites(group)
            ] or self.dataset.sites
            return tuple(site for site in dict.fromkeys(candidates) if site not in sites)

        if collection.protocol == "leave-one-out":
            pairs = [(list_other_sites(target, collection.sources), target) for target in targets]
        elif collection.protocol == "one-against-all":
            pairs = [(source, list_other_sites(source, collection.targets)) for source in sources]
        else:
            pairs = list(product(sources, targets))
        return [(a, b) for a, b in dict.fromkeys(pairs) if a and b and not set(a) & set(b)]

    def _make_transfer(self, source: Sites, target: Sites, study: Study) -> Transfer:
        other_sites = [site for site in self.dataset.sites if site not in source + target]
        # A subject with scans at the source and at another site is assigned to the other site.
        non_source_subjects = {
            case.subject for case in self.dataset.cases if case.site not in source
        }
        source_test_subjects = self._select_held_out_subjects(source, study.source_held_out)
        target_test_subjects = self._select_held_out_subjects(target, study.target_held_out)
        source_training_cases = tuple(
            case
            for case in self._get_site_cases(source)
            if case.subject not in source_test_subjects | non_source_subjects
        )
        target_training_cases = tuple(
            case
            for case in self._get_site_cases(target)
            if case.subject not in target_test_subjects
        )
        assigned_subjects = target_test_subjects | {
            case.subject for case in source_training_cases + target_training_cases
        }
        other_test_subjects = (
            source_test_subjects
            | self._select_held_out_subjects(other_sites, study.target_held_out)
        ) - assigned_subjects
        for sites, cases in (
            (source, source_training_cases),
            (target, target_training_cases if target_test_subjects else ()),
        ):
            if not cases:
                raise InputError(
                    f"{self.collection.title}, {' + '.join(sites)}",
                    "has too few subjects for a training set and a held-out set",
                    "Leave it out of the study, or join it with another site",
                )
        return Transfer(
            source,
            target,
            source_training_cases,
            target_training_cases,
            tuple(
                case
                for case in self._get_site_cases(target)
                if case.subject in target_test_subjects
            ),
            tuple(
                case
                for case in self._get_site_cases([*source, *other_sites])
                if case.subject in other_test_subjects
            ),
        )

    def _get_site_cases(self, sites: Sequence[str]) -> Cases:
        return tuple(case for case in self.dataset.cases if case.site in sites)

    def _select_held_out_subjects(self, sites: Sequence[str], fraction: float) -> set[str]:
        held_out_subjects = set()
        for site in sites:
            subjects = shuffle_subjects(self._get_site_cases([site]))
            held_out_count = min(
                max(1, math.floor(fraction * len(subjects) + 0.5)), len(subjects) - 1
            )
            held_out_subjects.update(subjects[len(subjects) - held_out_count :])
        return held_out_subjects


def shuffle_subjects(cases: Iterable[Case]) -> list[str]:
    """Return the subjects in a deterministic pseudo-random order."""
    return sorted({case.subject for case in cases}, key=compute_digest)


def _get_group_sites(group: SiteGroup) -> Sites:
    return (group,) if isinstance(group, str) else group
