"""The PREDICTIONS of `score`: finding each case's mask, and matching the label values."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Self

import numpy as np

from siteadapt.adaptation.evaluation.references import find_instance_ids, summarise_references
from siteadapt.adaptation.evaluation.run import list_labelled_cases
from siteadapt.adaptation.evaluation.summary import CaseKey
from siteadapt.adaptation.reports.names import name_directories
from siteadapt.planner.data.case import Case, Dataset, LabelPart
from siteadapt.planner.data.dataset_json import parse_declared_labels
from siteadapt.planner.data.directories import DATASET_JSON
from siteadapt.planner.data.filenames import compute_label_key
from siteadapt.planner.data.label_parts import group_by_rater, list_part_segments
from siteadapt.planner.data.label_values import (
    describe_ambiguous_task,
    find_disagreements,
    find_labels,
)
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.data.listing import Listing, is_series, list_scans
from siteadapt.planner.data.loading import align_label_to_grid, load_label
from siteadapt.planner.data.mask_labels import read_mask_labels
from siteadapt.planner.data.matching import inherit_declarations, is_renumbered, match_labels
from siteadapt.planner.data.name_matching import pair_equal_names
from siteadapt.planner.data.output_paths import build_output_paths
from siteadapt.planner.data.paths import find_file
from siteadapt.planner.data.task_inference import infer_task, is_task_known, set_task
from siteadapt.planner.io.dicom_labels import is_dicom_label
from siteadapt.planner.io.formats import get_stem
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.io.segments import read_segment_names
from siteadapt.planner.io.validation import check_file_present
from siteadapt.planner.runtime.documents import parse_document, read_json
from siteadapt.planner.runtime.errors import InputError, raise_problems

logger = logging.getLogger(__name__)

_REMEDY = "Correct it"
_MIN_VALUE_AGREEMENT = 0.9  # of the voxels that are foreground in both masks


@dataclass(frozen=True)
class PredictionSet:
    """One model's mask files.

    `paths` lists the candidate files of each labelled case. `masks` has a label-only case for each
    entry with exactly one file, at the index that `mask_indices` gives.
    """

    root: Path
    paths: Mapping[CaseKey, list[Path]]
    masks: Dataset
    mask_indices: Mapping[CaseKey, int]

    @property
    def declared_labels(self) -> Labels | None:
        return next(filter(None, (mask.declared_labels for mask in self.masks.cases)), None)

    def get_paths(self, case: Case) -> list[Path]:
        return self.paths.get((case.site, case.name), [])

    def match_to(self, references: Dataset) -> Self:
        """Return the set with its label values mapped to those of `references`."""
        labels = references.labels
        assert labels is not None
        masks = match_labels(self.masks, labels, "the references have")
        raise_problems(problem for mask in masks.cases for problem in mask.label_problems)
        if renumbered := next((c for c in references.cases if is_renumbered(c, labels)), None):
            for mask in masks.cases:
                assert mask.label is not None
                if not (mask.declared_labels or read_segment_names(mask.label)):
                    raise InputError(
                        mask.label.parent,
                        "has masks without structure names, and their values are ambiguous because "
                        f"{renumbered.label} does not use the values {labels.describe()}",
                        "Put the dataset.json that describes these masks in that directory",
                    )
        if labels.background:
            # Masks without names are read with the references' background, which they may not have.
            summaries = summarise_references(masks)
            raise_problems(problem for _, problem in find_disagreements(summaries, labels))
        return replace(self, masks=masks)

    def is_value_matched(self, references: Dataset) -> bool:
        """Whether, in every case, the masks have the reference's values where they overlap it."""
        agreements = []
        for case in list_labelled_cases(references):
            with suppress(InputError):  # reported when the case is scored
                label = load_label(case)
                mask = self.read_mask(case, label).array
                if (overlap := (mask > 0) & (label.array > 0)).any():
                    agreements.append(np.mean(mask[overlap] == label.array[overlap]))
        return bool(min(agreements, default=0) >= _MIN_VALUE_AGREEMENT)

    def read_mask(self, case: Case, grid: Scan) -> Scan:
        """Return the prediction for `case` in the storage order of `grid`."""
        paths = self.get_paths(case)
        if not paths:
            cause = f"has no prediction for {case.site}/{case.name}"
            raise InputError(self.root, cause, "Predict that case too")
        if len(paths) > 1:
            cause = f"stands for the same case as {paths[1].name}"
            raise InputError(paths[0], cause, "Keep only one")
        mask = load_label(self.masks.cases[self.mask_indices[case.site, case.name]], grid)
        return align_label_to_grid(mask, grid, str(paths[0]))


def find_prediction_sets(
    predictions: Sequence[str | Path] | str | Path, dataset: Dataset
) -> dict[str, PredictionSet]:
    """Return a named set for each directory, or one set for a list of files."""
    given = [predictions] if isinstance(predictions, str | Path) else predictions
    paths = [Path(path) for path in given]
    if not paths:
        raise InputError("predictions", "is an empty list", "Pass a directory or mask files")
    for path in paths:
        check_file_present(path)
    files = [path for path in paths if path.is_file()]
    if 0 < len(files) < len(paths):
        raise InputError(
            "predictions",
            f"mixes directories with files such as {files[0].name}",
            "Pass one model's mask files, or a directory for each model",
        )
    if len(files) < 2:
        return {
            name: _build_prediction_set(root, _find_mask_paths(root, dataset), dataset)
            for name, root in name_directories(paths).items()
        }
    selected = {Path(os.path.normpath(file.absolute())) for file in files}
    root = Path(os.path.commonpath([file.parent for file in selected]))
    (name,) = name_directories(root)
    return {name: _build_prediction_set(root, _find_mask_paths(root, dataset, selected), dataset)}


def match_references(references: Dataset, prediction_sets: Collection[PredictionSet]) -> Dataset:
    """Return the references of `score` with `labels`: declared ones, or one for each value.

    What the references do not declare is taken from the predictions' labels. Values that could be
    classes or instance ids are classes if all predictions give each object the reference's value.
    """
    predicted = next(filter(None, (masks.declared_labels for masks in prediction_sets)), None)
    dataset, expected = inherit_declarations(references), None
    if (
        predicted
        and not dataset.has_instances
        and not any(c.declared_labels for c in dataset.cases)
    ):
        expected = predicted if predicted.background else None
        if predicted.instances or predicted.background or len(predicted.structures) > 1:
            dataset = set_task(dataset, dataset.task or predicted.task)
    matched = match_labels(dataset, expected, "the predictions have")
    summaries = summarise_references(matched)
    if not is_task_known(matched):
        task = infer_task(summaries)
        has_constant_values = len({s.foreground_values for s in summaries} - {()}) == 1
        if (
            task is None
            and has_constant_values
            and all(masks.is_value_matched(references) for masks in prediction_sets)
        ):
            task = "semantic"
        if task is None:
            raise_problems([describe_ambiguous_task(summaries)])
        if task == "instance":
            logger.info("The labels hold an id for each object, so they are scored as instances.")
            return match_references(set_task(dataset, task), ())
    elif not (matched.task or matched.has_instances):
        raise_problems(find_instance_ids(matched, summaries).values())
    matched = replace(matched, task=matched.task or "semantic")
    labels, problems = find_labels(matched, summaries, allow_undeclared=True)
    raise_problems(problems)
    # Empty references still show false positives.
    return replace(matched, labels=labels or Labels((Structure("1", (1,), 1),)))


def _find_mask_paths(
    root: Path, dataset: Dataset, selected: Set[Path] | None = None
) -> dict[Case, list[Path]]:
    """Search where `predict` writes, and also with and without a directory for the site.

    With `selected`, only those files are candidates, in any directory.
    """
    if root.is_file():
        return {
            case: [root] if len(dataset.cases) == 1 or case.name == get_stem(root) else []
            for case in dataset.cases
        }
    parents = sorted({path.parent for path in selected}) if selected else [root]
    site_directories = {path.name: path for path in (parents if selected else root.glob("*/"))}
    name_counts = Counter(case.name for case in dataset.cases)
    key_counts = Counter((case.site, compute_label_key(case.name)) for case in dataset.cases)
    list_files = cache(partial(_list_prediction_files, selected=selected))
    paths = {}
    for case, expected in build_output_paths(dataset, root).items():
        directories = [expected.parent, site_directories.get(case.site)]
        if name_counts[case.name] == 1:
            directories += parents
        listings = [list_files(directory) for directory in directories if directory]
        name = get_stem(expected)
        matches = [by_name.get(name) for by_name, _ in listings]
        if key_counts[case.site, compute_label_key(case.name)] == 1:
            matches += [by_key.get(compute_label_key(name)) for _, by_key in listings]
        if not selected:  # a directory with a mask per structure
            candidates = (directory / name for directory in directories if directory)
            matches += [[path] for path in candidates if _list_structure_files(path)]
        paths[case] = next(filter(None, matches), [])
    return paths


def _build_prediction_set(
    root: Path, paths: Mapping[Case, list[Path]], dataset: Dataset
) -> PredictionSet:
    cases = list_labelled_cases(dataset)
    if not any(paths[case] for case in cases):
        raise InputError(
            root,
            f"has no prediction for any labelled case, such as {cases[0].name}",
            "Name each mask after its case, as `siteadapt predict` does",
        )
    read_labels = cache(_read_prediction_labels)
    masks = {}
    for case in cases:
        if len(paths[case]) == 1:
            (path,) = paths[case]
            mask = Case(
                f"{root.name}/{case.site}",
                case.name,
                case.images if is_dicom_label(path) else (path,),  # contours need the scan's grid
                path,
                case.subject,
                declared_labels=read_labels(path.parent, root),
                accepts_predictions=True,
                label_parts=_list_structure_files(path),
            )
            masks[case.site, case.name] = _assign_segment_values(mask)
    return PredictionSet(
        root,
        {(case.site, case.name): paths[case] for case in cases},
        Dataset(dataset.root, tuple(masks.values())),
        {key: index for index, key in enumerate(masks)},
    )


def _assign_segment_values(mask: Case) -> Case:
    """Give named masks their model's values, so that they score as its label map would."""
    labels = mask.declared_labels
    if not labels or labels.instances:
        return mask
    with suppress(InputError):  # reported when the case is scored
        segments = list_part_segments(group_by_rater(mask)[0])
        names = [segment.name for _, segment in segments]
        pairs = pair_equal_names(labels.names, names)
        if names and len(pairs) == len(names):
            values = tuple((names[pairs[i]], labels.structures[i].value) for i in sorted(pairs))
            labels = replace(labels, background=0)
            return replace(mask, segment_values=values, declared_labels=labels)
    return mask


def _list_structure_files(directory: Path) -> tuple[LabelPart, ...]:
    if not directory.is_dir() or is_series(directory):
        return ()
    listing = list_scans(directory, nested=False)
    return tuple(LabelPart(path, name) for name, paths in listing.items() for path in paths)


def _read_prediction_labels(directory: Path, root: Path) -> Labels | None:
    """Read the record of `predict`, or else the dataset.json that nnU-Net puts beside its masks."""
    if recorded := read_mask_labels(directory):
        return recorded
    for candidate in (directory, root):
        if candidate.is_dir() and (path := find_file(candidate, DATASET_JSON)):
            return parse_declared_labels(
                parse_document(dict, read_json(path, _REMEDY), path, _REMEDY), path
            )
    return None


def _list_prediction_files(directory: Path, selected: Set[Path] | None) -> tuple[Listing, Listing]:
    """Return the files by name, and by name without affixes such as `_mask`."""
    by_name: Listing = {}
    by_key: Listing = {}
    if directory.is_dir():
        for name, paths in list_scans(directory, nested=False).items():
            by_name[name] = [path for path in paths if selected is None or path in selected]
            by_key.setdefault(compute_label_key(name), []).extend(by_name[name])
    return by_name, by_key
