"""Read and write a manifest: a table with a row for each case, or for each of its channels."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from pathlib import Path

from siteadapt.planner.data.case import MANIFEST_SUBJECT_SOURCE, Case, Dataset, LabelPart
from siteadapt.planner.data.filenames import (
    MAX_CHANNEL_FILES,
    casefold_name,
    classify_split,
    compute_name_key,
    is_placeholder,
    split_words,
)
from siteadapt.planner.data.label_files import attach_labels, parse_label_path
from siteadapt.planner.data.listing import is_series, list_scans
from siteadapt.planner.data.manifest_checks import (
    find_near_duplicates,
    find_recurring_subjects,
    find_subject_problems,
    is_true,
)
from siteadapt.planner.data.paths import find_file, resolve_listed_path
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.spreadsheets import Row, read_table
from siteadapt.planner.io.formats import get_stem
from siteadapt.planner.runtime.csv_files import write_csv
from siteadapt.planner.runtime.errors import InputError, Problem

_REQUIRED_COLUMNS = ("site", "case", "image")
_OPTIONAL_COLUMNS = ("label", "subject", "channel")
# In order of precedence. Suffixes such as `_id` are dropped from the header.
_SUBJECT_COLUMNS = (
    *("subject", "patient", "participant", "person", "individual", "subj", "pat", "pid", "mrn"),
    *("usubj", "donor", "animal", "patientname", "participantname"),
)
_EXTRA_COLUMNS = (
    *(*_SUBJECT_COLUMNS, "channelindex", "split", "accepted", "travelled", "traveled"),
    *("structure", "rater"),
)
_NULL_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_MISSING_NAMES = {"", "n/a", "#n/a", "#ref!", "#value!", "#name?"}
_CATEGORICAL_VALUES = {"yes", "no", "y", "n", "true", "false", "patient", "control", "healthy"}


def read_manifest(path: Path, selection: Selection | None = None) -> Dataset:
    """Return the listed cases. Invalid subject ids are label problems: `predict` needs none."""
    rows, problems = _read_rows(path)
    rows_by_case: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for line_number, row in rows:
        rows_by_case[row["site"], row["case"]].append((line_number, row))
    channels = _list_channels(path, rows)
    cases = [_build_case(path, case_rows, channels) for case_rows in rows_by_case.values()]
    selection = selection or Selection()
    label_warnings: dict[tuple[str, str], Problem] = {}
    for index, case_rows in enumerate(rows_by_case.values()):
        if parts := _list_label_parts(path, case_rows, cases[index]):
            labels = {cases[index].name: parts}
            (cases[index],), added = attach_labels([cases[index]], labels, selection)
            label_warnings |= {(cases[index].site, warning.remedy): warning for warning in added}

    problems += find_near_duplicates(path, rows, "site").values()
    subject_problems, warnings = find_subject_problems(path, rows_by_case)
    recurring = find_recurring_subjects(path, rows)
    for index, (case, case_rows) in enumerate(zip(cases, rows_by_case.values(), strict=True)):
        label_problems = [
            *subject_problems[case.site, case.name],
            *recurring[case.site, case.subject],
        ]
        split = next(filter(None, (classify_split(row["split"]) for _, row in case_rows)), "train")
        cases[index] = replace(
            case, label_problems=(*case.label_problems, *label_problems), held_out=split != "train"
        )
    # Training takes whole sites, so the test cases of a site with training cases form their own.
    training_sites = {case.site for case in cases if not case.held_out}
    channel_names = {case.channel_names for case in cases}
    return Dataset(
        path.parent,
        tuple(
            replace(c, site=f"{c.site}-test") if c.held_out and c.site in training_sites else c
            for c in cases
        ),
        channel_names=channel_names.pop() if len(channel_names) == 1 else None,
        problems=tuple(problems),
        warnings=(*warnings, *label_warnings.values()),
    )


def write_manifest(path: Path, cases: Sequence[Case]) -> None:
    """Write `cases` with their channel order and names, subjects and held-out status.

    Files below the manifest's directory get relative paths, so that it can be moved with them.
    """
    rows = list(_build_rows(cases, path.absolute().parent))
    extra_columns = ("structure", "rater", "channel_index", "split", "accepted", "travelled")
    columns = ["site", "case", "subject", "channel", "image", "label"]
    columns += [name for name in extra_columns if any(row[name] for row in rows)]
    write_csv(path, columns, ([row[name] for name in columns] for row in rows))


def _build_rows(cases: Sequence[Case], directory: Path) -> Iterator[dict[str, str]]:
    def format_path(path: Path) -> str:
        path = path.absolute()
        return (path.relative_to(directory) if path.is_relative_to(directory) else path).as_posix()

    sites_by_subject: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        sites_by_subject[case.subject].add(case.site)
    stated_sites = {case.site for case in cases if case.subject_source == MANIFEST_SUBJECT_SOURCE}
    has_names = any(len(case.channel_names or ()) == len(case.images) for case in cases)
    for case in cases:
        names = case.channel_names if len(case.channel_names or ()) == len(case.images) else None
        # A missing or ambiguous subject id stays so, and is reported again when the file is read.
        is_missing = case.site in stated_sites and case.subject_source != MANIFEST_SUBJECT_SOURCE
        travelled = len(sites_by_subject[case.subject]) > 1 and not case.label_problems
        # `suggest` replaces `label` alone, which then is not among the parts.
        parts = [part for part in case.label_parts if not part.values]
        if not any(case.label in (part.path, part.path.parent) for part in parts):
            parts = []
        labels: Sequence[LabelPart | None] = parts or [
            LabelPart(case.label) if case.label else None
        ]
        for (index, image), part in product(enumerate(case.images), labels):
            yield {
                "site": case.site,
                "case": case.name,
                "subject": "" if is_missing else case.subject,
                "channel": names[index] if names else str(index),
                "image": format_path(image),
                "label": format_path(part.path) if part else "",
                "structure": (part and part.structure) or "",
                "rater": (part and part.rater) or "",
                "channel_index": str(index) if has_names else "",
                "split": "test" if case.held_out else "",
                "accepted": "yes" if case.accepts_predictions else "",
                "travelled": "yes" if travelled else "",
            }


def _read_rows(path: Path) -> tuple[list[Row], list[Problem]]:
    """Return the complete rows with canonical cells, and a problem for each incomplete row."""
    rows, problems = [], []
    canonical_names: dict[str, str] = {}
    for line_number, cells in read_table(
        path, _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS, _EXTRA_COLUMNS
    ):
        row = dict.fromkeys((*_OPTIONAL_COLUMNS, *_EXTRA_COLUMNS), "") | cells
        if empty_columns := [
            name for name in _REQUIRED_COLUMNS if row[name].lower() in _MISSING_NAMES
        ]:
            first_cell = next(
                filter(None, (row[name] for name in (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS))), "#"
            )
            if not first_cell.startswith("#") or first_cell.lower() in _MISSING_NAMES:
                cause = f"has no {' and no '.join(empty_columns)}"
                remedy = "Fill it in or delete the row"
                problems.append(Problem(f"{path}, line {line_number}", cause, remedy))
            continue
        for name in ("site", "case"):
            row[name] = canonical_names.setdefault(
                unicodedata.normalize("NFC", row[name]), row[name]
            )
        for name in ("label", "channel", "structure", "rater"):
            row[name] = "" if row[name].lower() in _NULL_VALUES else row[name]
        for name in ("channel", "channelindex"):
            row[name] = _normalise_number(row[name])
        row["travelled"] = row["travelled"] or row["traveled"]
        rows.append((line_number, row))
    column = _choose_subject_column(rows)
    for _, row in rows:
        row["subject"] = "" if is_placeholder(row[column]) else casefold_name(row[column])
    return rows, problems


def _choose_subject_column(rows: Sequence[Row]) -> str:
    """Return the first subject column that holds ids; `patient` may also hold yes and no."""
    for column in _SUBJECT_COLUMNS:
        values = {row[column].lower() for _, row in rows if not is_placeholder(row[column])}
        if values - (set() if column == "subject" else _CATEGORICAL_VALUES):
            return column
    return "subject"


def _normalise_number(text: str) -> str:
    match = re.fullmatch(r"_?(\d{1,9})(?:[.,]0+)?", text)
    return str(int(match[1])) if match else text


def _get_channel_key(row: dict[str, str]) -> str:
    return row["channelindex"] or compute_name_key(row["channel"])


def _list_channels(path: Path, rows: Sequence[Row]) -> dict[str, str]:
    """Map each channel's key to its name, sorted so that the order of the rows has no effect."""
    names = {_get_channel_key(row): row["channel"] for _, row in rows}
    keys = sorted(
        filter(None, names),
        key=lambda k: (int(k) if k.isdecimal() else -1, casefold_name(names[k])),
    )
    if len(keys) > MAX_CHANNEL_FILES:
        cause = f"names {len(keys)} channels, more than the limit of {MAX_CHANNEL_FILES}"
        raise InputError(path, cause, "Call each channel the same in every case")
    return {key: names[key] for key in keys} or {"": ""}


def _resolve_label(manifest: Path, text: str) -> Path:
    """Return a listed label or, if it is absent, the file that 3D Slicer saved in its place."""
    path = resolve_listed_path(manifest.parent, text)
    if os.path.lexists(path):
        return path
    stem = get_stem(path)
    names = (f"{stem}.seg.nrrd", f"{stem}.nii.seg.nrrd", f"{path.name}.seg.nrrd")
    return next(filter(None, (find_file(path.parent, name) for name in names)), path)


def _list_label_parts(manifest: Path, rows: Sequence[Row], case: Case) -> list[LabelPart]:
    """Return the files of a label that has several rows, or that is a directory of masks."""
    parts = dict.fromkeys(
        LabelPart(
            _resolve_label(manifest, row["label"]), row["structure"] or None, row["rater"] or None
        )
        for _, row in rows
        if row["label"]
    )
    if len({part.path for part in parts}) > 1 and case.label_problems:
        return []
    expanded = []
    for part in parts:
        if part.path.is_dir() and not is_series(part.path, by_name=True):
            files = chain(*list_scans(part.path, nested=True, by_name=True).values())
            found = [parse_label_path(file, part.path, split_words(case.name)) for file in files]
            expanded += [replace(item, rater=part.rater or item.rater) for item in found] or [part]
        else:
            expanded.append(part)
    return expanded


def _build_case(path: Path, rows: Sequence[Row], channels: dict[str, str]) -> Case:
    line, first = rows[0]
    location = f"{path}, line {line}, case {first['case']}"
    images: dict[str, set[Path]] = defaultdict(set)
    names = dict(channels)
    for _, row in rows:
        key = _get_channel_key(row) if len(channels) > 1 else next(iter(channels))
        images[key].add(resolve_listed_path(path.parent, row["image"]))
        if row["channelindex"]:  # the names may then differ between cases
            names[key] = row["channel"]
    labels = sorted({_resolve_label(path, row["label"]) for _, row in rows if row["label"]})
    has_parts = any(row["structure"] or row["rater"] for _, row in rows)
    subjects = sorted({row["subject"] for _, row in rows if row["subject"]})

    problems = []
    if any(len(paths) > 1 for paths in images.values()):
        remedy = "Give each case its own name, or distinguish its images in a channel column"
        problems.append(Problem(location, "is listed with more than one image", remedy))
    if missing := [key for key in channels if key not in images]:
        cause = f"lacks the channel {', '.join(missing)}"
        problems.append(Problem(location, cause, "Add a row for it"))
    elif len(images) > len(channels):
        problems.append(Problem(location, "has a row without a channel", "Fill it in"))
    if len(subjects) > 1:
        problems.append(Problem(location, "is listed with more than one subject", "List one"))
    conflict = Problem(
        location,
        "is listed with more than one label",
        "Tell them apart in a structure or rater column",
    )
    is_named = any(name and not name.isdecimal() for name in names.values())
    return Case(
        first["site"],
        first["case"],
        tuple(min(images[key]) for key in [key for key in channels if key in images] or images),
        labels[0] if labels else None,
        subjects[0] if subjects else "",
        tuple(problems),
        (conflict,) if len(labels) > 1 and not has_parts else (),
        is_listed=True,
        subject_source=MANIFEST_SUBJECT_SOURCE if subjects else "case names",
        channel_names=tuple(names.values()) if is_named else None,
        accepts_predictions=any(is_true(row["accepted"]) for _, row in rows),
    )
