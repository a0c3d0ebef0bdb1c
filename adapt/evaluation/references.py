"""The LABELS of `score`: labelled data in any form, or label files without their images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.directories import is_site
from siteadapt.planner.data.discovery import Data, find_cases
from siteadapt.planner.data.filenames import split_channel
from siteadapt.planner.data.label_summary import LabelSummary, summarise_label
from siteadapt.planner.data.label_values import (
    find_disagreements,
    find_unknown_sites,
)
from siteadapt.planner.data.listing import list_subdirectories
from siteadapt.planner.data.loading import load_label
from siteadapt.planner.data.mask_labels import read_mask_labels
from siteadapt.planner.data.masks import MASK_REMEDY
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.task_inference import infer_task, is_task_known, set_task
from siteadapt.planner.io.formats import detect_format, get_stem
from siteadapt.planner.runtime.errors import InputError, Problem
from siteadapt.planner.runtime.progress import track_progress


def find_references(labels: Data, selection: Selection | None = None) -> Dataset:
    """Return the cases of `labels`. A label file without an image is also its case's `images`."""
    dataset = find_cases(labels, selection=selection)
    paths = map(Path, [labels] if isinstance(labels, str | Path) else labels)
    if any(case.label for case in dataset.cases) or not all(map(_has_only_label_files, paths)):
        return dataset
    read_labels = cache(read_mask_labels)
    cases = []
    for case in chain.from_iterable(map(_convert_to_label_cases, dataset.cases)):
        recorded = read_labels(case.images[0].parent)
        if recorded and recorded.instances:
            dataset, recorded = set_task(dataset, "instance"), None
        declared = recorded or case.declared_labels
        cases.append(replace(case, declared_labels=declared, accepts_predictions=True))
    return replace(dataset, cases=tuple(cases))


def has_image(case: Case) -> bool:
    return case.images != (case.label,)


def summarise_references(dataset: Dataset) -> list[LabelSummary]:
    """Read each label of a matched data set, without its image."""
    summaries, with_geometry = [], not is_task_known(dataset)
    cases = [case for case in dataset.cases if case.label and not case.label_problems]
    for case in track_progress(cases, "Reading labels"):
        with suppress(InputError):  # reported when the case is scored
            summaries.append(summarise_label(case, load_label(case), with_geometry=with_geometry))
    return summaries


def check_references(dataset: Dataset) -> Dataset:
    """Add a problem to each case whose label values conflict with those of the matched model."""
    labels = dataset.labels
    assert labels is not None
    summaries = summarise_references(dataset)
    problems = dict(find_disagreements(summaries, labels))
    if not labels.instances:
        problems = dict(find_unknown_sites(summaries, labels)) | problems
        problems |= find_instance_ids(dataset, summaries)
    cases = (
        replace(case, label_problems=(problems[case],)) if case in problems else case
        for case in dataset.cases
    )
    return replace(dataset, cases=tuple(cases))


def find_instance_ids(dataset: Dataset, summaries: Sequence[LabelSummary]) -> dict[Case, Problem]:
    """Return the cases of the sites whose values outside `dataset.labels` may be instance ids."""
    assert dataset.labels is not None
    known = {*dataset.labels.values, dataset.labels.ignore}
    problems: dict[Case, Problem] = {}
    for site in {s.case.site for s in summaries if len(set(s.values) - known) > 1}:
        cases = [summary.case for summary in summaries if summary.case.site == site]
        site_summaries = [
            summarise_label(case, load_label(case), with_geometry=True) for case in cases
        ]
        if infer_task(site_summaries) != "semantic":
            problem = Problem(
                site,
                f"has label values besides {dataset.labels.describe()} that may be instance ids",
                "For instances, train or score with --task instance. For classes, name all values "
                "in a dataset.json",
            )
            problems |= dict.fromkeys(cases, problem)
    return problems


def _has_only_label_files(path: Path) -> bool:
    if not path.is_dir():
        return detect_format(path) is not None
    return not (path / "dataset.json").exists() and not any(
        map(is_site, [path, *list_subdirectories(path)])
    )


def _convert_to_label_cases(case: Case) -> Iterator[Case]:
    first = case.images[0]
    if len(case.images) == 1 and split_channel(get_stem(first))[1] is None:
        problems = tuple(problem for problem in case.problems if problem.remedy != MASK_REMEDY)
        yield replace(case, label=first, problems=problems)
    else:  # labels have no channels, so `a_0001` is a separate case
        for path in case.images:
            yield replace(case, name=get_stem(path), images=(path,), label=path, problems=())
