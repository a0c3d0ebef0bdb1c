"""Parse the dataset.json of nnU-Net and the Decathlon, and attach its declarations to cases."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.directories import (
    DATASET_JSON,
    get_held_out_site,
    get_site_name,
)
from siteadapt.planner.data.filenames import IMAGE_DIRECTORIES, split_channel
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.data.paths import find_file, resolve_listed_path
from siteadapt.planner.data.sequences import select_sequences
from siteadapt.planner.io.formats import get_stem
from siteadapt.planner.runtime.documents import read_json
from siteadapt.planner.runtime.errors import InputError, Problem
from siteadapt.planner.runtime.limits import MAX_CLASSES, MAX_LABEL_VALUE

_LABEL_FORMAT_REMEDY = 'Write the labels as in {"background": 0, "liver": 1}'

_Declaration = tuple[tuple[str, ...] | None, Labels | None, tuple[Problem, ...]]


def read_dataset_json(path: Path, read_directory: Callable[[Path], Dataset]) -> Dataset:
    """Return the cases that the file lists, or else those in the directories beside it."""
    content = read_json(path, "Correct it")
    try:
        cases = _parse_listed_cases(_casefold_keys(content), path.parent)
        dataset = Dataset(path.parent, tuple(cases)) if cases else read_directory(path.parent)
        labels = parse_declared_labels(content, path)
        return replace(dataset, channel_names=parse_channel_names(content), labels=labels)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            path,
            f"does not follow nnU-Net's or the Decathlon's format ({error!r})",
            "Compare its labels, channel_names and list of cases with theirs",
        ) from error


def attach_declarations(dataset: Dataset) -> Dataset:
    """Set each case's `channel_names` and `declared_labels`, unless it has them already."""
    read_declaration = cache(_read_declaration)
    cases = tuple(_attach_to_case(case, dataset, read_declaration) for case in dataset.cases)
    return replace(dataset, cases=cases)


def parse_channel_names(content: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Return the names under `channel_names` or the Decathlon's `modality`, in channel order."""
    content = _casefold_keys(content)
    names = content.get("channel_names") or content.get("modality")
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    return tuple(map(str, [names] if isinstance(names, str) else names)) if names else None


def parse_declared_labels(content: Mapping[str, Any], path: Path) -> Labels | None:
    """Return the validated `labels` of a dataset.json, or None if it declares none."""
    content = _casefold_keys(content)
    entries = content.get("labels")
    if not entries:
        return None
    if not isinstance(entries, dict):
        raise InputError(path, "has labels that are not a JSON object", _LABEL_FORMAT_REMEDY)
    pairs = list(entries.items())
    if all(
        key.isdigit() and isinstance(name, str) for key, name in pairs
    ):  # the Decathlon's format
        pairs = [(name, key) for key, name in pairs]
    values_by_name = []
    reserved: dict[str, int] = {}
    for name, entry in pairs:
        key, values = name.strip().casefold(), _parse_values(entry, f"labels.{name}", path)
        if key not in ("background", "ignore"):
            values_by_name.append((name, values))
        elif len(set(values)) > 1 or reserved.setdefault(key, values[0]) != values[0]:
            raise InputError(path, f"gives {name} several values", "Give it one")
    labels = Labels((), background=reserved.get("background", 0))
    swap = labels.swap_background
    values_by_name = [(name, tuple(map(swap, values))) for name, values in values_by_name]
    # The value 0 is the background under any name.
    values_by_name = [
        (name, values) for name, values in values_by_name if any(values) or labels.background
    ]
    regions = any(len(values) > 1 for _, values in values_by_name)
    if regions:
        order = content.get("regions_class_order")
        output_values = list(
            map(swap, _parse_values(order, "regions_class_order", path) if order else ())
        )
        if len(output_values) != len(values_by_name):
            raise InputError(
                path,
                f"declares {len(values_by_name)} regions but {len(output_values)} values in "
                "regions_class_order",
                "List there the value that each region is written with",
            )
    else:
        values_by_name.sort(key=lambda item: item[1])
        output_values = [values[0] for _, values in values_by_name]
    structures = tuple(
        Structure(*item, value) for item, value in zip(values_by_name, output_values, strict=True)
    )
    ignore = swap(reserved["ignore"]) if "ignore" in reserved else None
    labels = replace(labels, structures=structures, regions=regions, ignore=ignore)
    _check_labels(labels, path)
    if regions:
        _check_region_order(labels, path)
    return labels


def _casefold_keys(content: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().casefold(): value for key, value in content.items()}


def _parse_values(entry: Any, key: str, path: Path) -> tuple[int, ...]:
    values = []
    for item in entry if isinstance(entry, list) and entry else [entry]:
        # Booleans, null and NaN do not match as text.
        if not re.fullmatch(r"\d{1,9}(\.0*)?", text := str(item).strip()) or (
            float(text) > MAX_LABEL_VALUE
        ):
            cause = (
                f"has {json.dumps(item, ensure_ascii=False)} at {key}, which is not an integer "
                f"from 0 to {MAX_LABEL_VALUE:,}"
            )
            raise InputError(path, cause, _LABEL_FORMAT_REMEDY)
        values.append(int(float(text)))
    return tuple(values)


def _check_labels(labels: Labels, path: Path) -> None:
    values = labels.values
    if not labels.structures:
        raise InputError(path, "declares no label besides the background", _LABEL_FORMAT_REMEDY)
    if (count := max(len(values) - 1, len(labels.structures))) > MAX_CLASSES:
        raise InputError(
            path, f"declares {count} classes, more than the limit of {MAX_CLASSES}", "Merge some"
        )
    if labels.ignore in values or (
        not labels.regions and len(values) != labels.output_channel_count
    ):
        cause = f"gives one value to two labels in {labels.describe()}"
        raise InputError(path, cause, "Give each its own value")


def _check_region_order(labels: Labels, path: Path) -> None:
    """Refuse a regions_class_order that decodes a correct prediction into a wrong mask."""
    regions = labels.structures

    def raise_order_error(region: Structure, reason: str) -> NoReturn:
        raise InputError(
            path,
            f"regions_class_order paints the region {region.name} with the value "
            f"{labels.swap_background(region.value)}, {reason}",
            "List each region before those inside it, and paint it with one of its own values "
            "that no later region holds",
        )

    for region in regions:
        if region.value not in region.members:
            raise_order_error(region, "which is outside that region")
    for value in labels.values[1:]:
        region_indices = labels.find_structures(value)
        # No order is correct for the intersection of regions that are not nested.
        intersection = set.intersection(*(set(regions[index].members) for index in region_indices))
        if any(set(regions[index].members) == intersection for index in region_indices):
            last = regions[max(region_indices)]
            written_indices = labels.find_structures(last.value)
            if erased := region_indices - written_indices:
                raise_order_error(
                    last, f"which erases the earlier region {regions[min(erased)].name}"
                )
            if added := written_indices - region_indices:
                raise_order_error(last, f"which also means the region {regions[min(added)].name}")


def _parse_listed_cases(content: Mapping[str, Any], root: Path) -> list[Case]:
    site = get_site_name(root)
    if isinstance(content.get("dataset"), dict):
        return [_parse_case(site, name, entry, root) for name, entry in content["dataset"].items()]
    if not isinstance(content.get("training"), list):
        return []
    cases = [
        _parse_case(site, None, entry, root)
        for entry in (*content["training"], *content.get("validation", ()))
    ]
    test_cases = [
        _parse_case(get_held_out_site(site), None, entry, root)
        for entry in content.get("test") or ()
    ]
    # nnU-Net's first version lists `a.nii.gz` for the files `a_0000.nii.gz` and so on.
    if not any(case.images[0].exists() for case in cases):
        return []
    return cases + [replace(case, held_out=True) for case in test_cases if case.images[0].exists()]


def _parse_case(site: str, name: str | None, entry: Any, root: Path) -> Case:
    entry = {"image": entry} if isinstance(entry, str) else entry
    image_entry = entry["images"] if "images" in entry else entry["image"]
    first, *others = [image_entry] if isinstance(image_entry, str) else image_entry
    images = tuple(resolve_listed_path(root, text) for text in (first, *others))
    label = resolve_listed_path(root, entry["label"]) if entry.get("label") else None
    return Case(site, name or get_stem(images[0]).removesuffix("_0000"), images, label, "")


def _attach_to_case(
    case: Case, dataset: Dataset, read_declaration: Callable[[Path], _Declaration]
) -> Case:
    if dataset.channel_names:
        case = select_sequences(case, dataset.channel_names)
    # In a directory of labels alone, the label files are listed as images.
    label_directory = (case.label or case.images[0]).absolute().parent
    _, labels, problems = read_declaration(label_directory.parent)
    if label_directory == dataset.root.absolute() and dataset.labels:
        labels, problems = None, ()  # its own dataset.json precedes its parent's
    image_directory = case.images[0].absolute().parent
    channel_names = None
    if image_directory.name.lower() in (*IMAGE_DIRECTORIES, "imagests"):
        channel_names = read_declaration(image_directory.parent)[0]
    if channel_names and not _has_declared_channels(case, len(channel_names)):
        channel_names = None
    return replace(
        case,
        channel_names=case.channel_names or channel_names or dataset.channel_names,
        declared_labels=case.declared_labels or labels or dataset.labels,
        label_problems=tuple(dict.fromkeys(case.label_problems + problems)),
    )


def _has_declared_channels(case: Case, channel_count: int) -> bool:
    """Return whether the case has all channels in order; a manifest may pick or reorder them."""
    numbers = [split_channel(get_stem(image))[1] for image in case.images]
    return numbers in ([None], list(range(channel_count)))


def _read_declaration(directory: Path) -> _Declaration:
    """Return the channel names, labels and label problems of the dataset.json in `directory`."""
    path = find_file(directory, DATASET_JSON)
    if path is None:
        return None, None, ()
    try:
        content = read_json(path, "Correct it")
        return parse_channel_names(content), parse_declared_labels(content, path), ()
    except InputError as error:
        return None, None, error.problems
    except (AttributeError, KeyError, TypeError, ValueError):
        cause = "does not declare its labels and channel_names as nnU-Net or the Decathlon do"
        return None, None, (Problem(str(path), cause, "Compare it with theirs"),)
