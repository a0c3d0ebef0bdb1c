"""The layout with a directory for each case, whose files are told apart by their usual names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.directories import (
    DATASET_JSON,
    find_splits,
    find_subdirectory,
    get_site_name,
    is_site,
    list_data_directories,
)
from siteadapt.planner.data.filenames import (
    IMAGE_DIRECTORIES,
    SIBLING_LABEL_DIRECTORIES,
    compute_label_key,
    find_mask_words,
    find_sequence_name,
    get_sequence_prefix,
    has_channel_numbers,
    is_anatomy_name,
    is_by_product_name,
    is_filler_word,
    is_image_name,
    split_channel,
    split_rater,
    split_words,
)
from siteadapt.planner.data.label_files import attach_labels, parse_label_path
from siteadapt.planner.data.layouts.detector import LayoutReader
from siteadapt.planner.data.listing import (
    is_raster_file,
    is_series,
    list_scans,
    list_subdirectories,
)
from siteadapt.planner.data.paths import find_file
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.sequences import attach_sequences, filter_names
from siteadapt.planner.data.subjects import (
    has_visit_token,
    is_identifier,
    is_person_name,
    is_qualifier,
)
from siteadapt.planner.io.formats import DICOM, FORMATS, detect_format, get_format_suffix, get_stem
from siteadapt.planner.runtime.errors import Problem

_MASK_DIRECTORIES = (*SIBLING_LABEL_DIRECTORIES, "structures", "contours", "rois", "roi", "organs")
_MAX_SCANS = 12  # a directory with more is a site


@dataclass(frozen=True)
class _CaseFiles:
    """The scans and masks of one case. `scans` are keyed by their names without the directory's.

    `is_typical` is true if those names show that the directory is a case and not a site.
    """

    name: str
    directory: Path
    scans: dict[str, Path]
    masks: list[Path] = field(default_factory=list)
    is_typical: bool = True
    subject: str | None = None


def detect_case_directories(root: Path, reader: LayoutReader) -> Dataset | None:
    """Read a site of case directories, which may lie in a directory per subject."""
    if (
        _has_own_scans(root)
        or find_splits(root)
        or find_subdirectory(root, SIBLING_LABEL_DIRECTORIES)
    ):
        return None
    cases, others, series = [], [], reader.selection.series
    for directory in list_data_directories(root):
        if find_file(directory, DATASET_JSON) or find_splits(directory):
            return None
        if found := _read_directory(directory, series) or _read_visits(directory, series):
            cases += found
        elif is_site(directory):
            return None
        else:
            others.append(directory)
    if not any(case.is_typical for case in cases):
        return None
    unrecognised = []
    for directory in others:
        if is_series(directory):  # DICOM without a mask
            cases.append(_CaseFiles(directory.name, directory, {"": directory}))
        elif list_scans(directory, nested=True):
            unrecognised.append(directory)
    typical_count = len({case.directory for case in cases if case.is_typical})
    other_count = len({case.directory for case in cases}) - typical_count + len(unrecognised)
    if typical_count <= other_count:
        return None
    cause = "is skipped, since its files are not named like those of the other case directories"
    warnings = [Problem(str(path), cause, "Pass it by itself to use it") for path in unrecognised]
    dataset = _build_dataset(root, cases, reader.selection)
    return replace(dataset, warnings=(*dataset.warnings, *warnings))


def _has_own_scans(directory: Path) -> bool:
    paths = (paths[0] for paths in list_scans(directory, nested=False, by_name=True).values())
    return any(path.is_file() and not is_by_product_name(get_stem(path)) for path in paths)


def detect_single_case(directory: Path, reader: LayoutReader) -> Dataset | None:
    """Read DATA that is one case's directory, unless its scans may as well be separate cases."""
    selection = reader.selection
    directory = directory.resolve() if directory.name in ("", "..") else directory.absolute()
    cases = _read_directory(directory, selection.series)
    if len(cases) != 1 or not cases[0].is_typical or get_site_name(directory) != directory.name:
        return None
    scans, masks = cases[0].scans, cases[0].masks
    keys = {compute_label_key(get_stem(path)) for path in scans.values()}
    is_paired = all(compute_label_key(get_stem(path)) in keys for path in masks)
    is_prefixed = all(path.name.startswith(directory.name) for path in scans.values())
    has_sequences = len(scans) > 1 and all(map(find_sequence_name, scans))
    if is_paired and not (has_sequences and (is_prefixed or selection.series)):
        return None
    return _build_dataset(directory.parent, cases, selection)


def _read_visits(directory: Path, series: re.Pattern[str] | None) -> list[_CaseFiles]:
    """Read a subject's directory, which holds a case directory for each visit."""
    visits = list_data_directories(directory)
    is_subject = is_person_name(directory.name) or all(is_qualifier(path.name) for path in visits)
    if not is_subject or is_site(directory) or _has_own_scans(directory):
        return []
    cases = {visit: _read_directory(visit, series) for visit in visits}
    if any(not cases[visit] and list_scans(visit, nested=True, by_name=True) for visit in visits):
        return []
    prefix = f"{directory.name}_"
    return [
        replace(case, name=prefix + case.name.removeprefix(prefix), subject=directory.name)
        for case in chain(*cases.values())
    ]


def _read_directory(directory: Path, series: re.Pattern[str] | None) -> list[_CaseFiles]:
    """Return the case in `directory`, a case per visit or labelled scan, or none for a site."""
    scans, masks = _classify_files(directory)
    names = {_strip_directory_name(path, directory): path for path in scans}
    if not 0 < len(names) == len(scans) <= _MAX_SCANS:
        return []
    # With images/, it is a site unless its only scan has the directory's numbered name.
    if is_site(directory) and (list(names) != [""] or not re.search(r"\d", directory.name)):
        return []
    keys = {compute_label_key(get_stem(path)): name for name, path in names.items()}
    masks_by_scan: dict[str | None, list[Path]] = {}
    for path in masks:
        stem = "_".join(split_words(get_stem(path))).casefold() + "_"
        owners = [key for key in keys if stem.startswith("_".join(split_words(key)) + "_")]
        owner = max(owners, key=len, default=None) or compute_label_key(get_stem(path))
        masks_by_scan.setdefault(keys.get(owner), []).append(path)
    has_shared_masks = None in masks_by_scan
    has_usual_names = _has_usual_names(names)
    if len(names) == 1:
        is_typical = has_usual_names or (has_shared_masks and _are_unnumbered(masks, directory))
        return [_CaseFiles(directory.name, directory, names, masks, is_typical)]
    if has_shared_masks:
        is_typical = has_usual_names or (
            all(map(find_sequence_name, names)) and _are_unnumbered(masks, directory)
        )
        return [_CaseFiles(directory.name, directory, names, masks)] if is_typical else []
    if not has_usual_names:
        return []
    is_visit = not any(map(find_sequence_name, names))
    has_channels = not is_visit or all(map(str.isdecimal, names))
    if has_channels and (not masks or (series and len(masks_by_scan) == 1)):
        return [_CaseFiles(directory.name, directory, names, masks)]
    if is_visit and not _has_visits(directory, names):
        return []
    # Each visit, or each scan that has its own mask, is a case.
    if series and (matched := filter_names(names, series)):
        names = {name: names[name] for name in matched}
    names = {
        name: path
        for name, path in names.items()
        if name in masks_by_scan or (is_visit and name.lower() != "4d")
    }
    return [
        _CaseFiles(
            directory.name if len(names) == 1 else f"{directory.name}_{name}".rstrip("_"),
            directory,
            {name: path},
            masks_by_scan.get(name, []),
            subject=directory.name if len(names) > 1 else None,
        )
        for name, path in names.items()
    ]


def _classify_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the scans and the masks. Both are empty if DICOM files may be among the masks."""
    scans: list[Path] = []
    masks: list[Path] = []
    mask_directories = [
        path
        for path in list_subdirectories(directory)
        if path.name.lower() in _MASK_DIRECTORIES or split_rater(path.name)[0]
    ]
    for path in mask_directories:
        masks += [p for ps in list_scans(path, nested=True, by_name=True).values() for p in ps]
    image_directory = find_subdirectory(directory, IMAGE_DIRECTORIES) or directory
    files = chain(masks, *list_scans(image_directory, nested=False, by_name=True).values())
    if all(path.is_dir() or FORMATS[get_format_suffix(path)] == DICOM for path in files):
        return [], []
    for paths in list_scans(image_directory, nested=False).values():
        for path in paths:
            name = _strip_directory_name(path, directory)
            if path in mask_directories or is_by_product_name(name):
                continue
            (masks if _is_mask(path, name) else scans).append(path)
    if any(detect_format(path) == DICOM for path in masks) or (
        not masks and any(path.is_dir() for path in scans)
    ):
        return [], []
    if not all(map(is_raster_file, scans)):  # screenshots of volumes
        scans = [path for path in scans if not _is_screenshot(path)]
        masks = [path for path in masks if not _is_screenshot(path)]
    if any(path.is_file() for path in scans):  # the series that they were converted from
        scans = [path for path in scans if path.name.lower() not in ("dicom", "dcm")]
    names = {path: _strip_directory_name(path, directory) for path in scans}
    organs = [p for p, name in names.items() if is_anatomy_name(name) and not is_image_name(name)]
    if any(is_image_name(name) or not name for name in names.values()):
        scans, masks = [path for path in scans if path not in organs], masks + organs
    return scans, masks


def _is_mask(path: Path, name: str) -> bool:
    has_mask_word = bool(find_mask_words(f"0_{name}")) or "roi" in split_words(name.lower())
    return has_mask_word or bool(split_rater(name)[0]) or get_format_suffix(path) == ".seg.nrrd"


def _is_screenshot(path: Path) -> bool:
    return is_raster_file(path) and not get_format_suffix(path).endswith((".tif", ".tiff"))


def _strip_directory_name(path: Path, directory: Path) -> str:
    """Return `t2` for both `c1/t2.nii` and `c1/c1_t2.nii`."""
    pattern = rf"(?<![^\W_]){re.escape(directory.name)}(?![^\W_])"
    return re.sub(pattern, "", get_stem(path), count=1, flags=re.IGNORECASE).strip("_ .-")


def _has_usual_names(scans: dict[str, Path]) -> bool:
    """Return whether the names denote sequences, visits or channels, and so no cases."""
    stems = [get_stem(path) for path in scans.values()]
    if all(name.isdecimal() and len(name) == 4 for name in scans):
        is_numbered = all(split_channel(stem)[1] is not None for stem in stems)
        has_volumes = not any(map(is_raster_file, scans.values()))
        return is_numbered and has_volumes and has_channel_numbers(stems, ())

    # What precedes a sequence may name a person, as in alice_t2 and bob_t2.
    prefixes = {re.sub(r"^\d{1,3}$", "", get_sequence_prefix(name)) for name in scans}

    def is_usual(name: str) -> bool:
        words = split_words(name)
        has_id = any(
            re.search(r"\d", w) and not (is_image_name(w) or is_qualifier(w)) for w in words
        )
        if find_sequence_name(name):
            return not has_id and len(prefixes) == 1
        is_visit = is_qualifier(name) and not is_raster_file(scans[name])
        return is_visit or name.lower() == "4d" or all(map(is_image_name, words))

    return all(map(is_usual, scans))


def _has_visits(directory: Path, scans: dict[str, Path]) -> bool:
    """Return whether scans such as `MR1` and `MR2` are one person's, and not a site's."""
    is_prefixed = all(path.name.startswith(directory.name) for path in scans.values())
    is_numbered = is_identifier(directory.name) and (
        is_prefixed or any(map(has_visit_token, scans))
    )
    return is_numbered or is_person_name(directory.name)


def _are_unnumbered(masks: Sequence[Path], directory: Path) -> bool:
    """Return whether a mask has a name such as `Segmentation`, which fits any case."""
    for path in masks:
        name = split_rater(_strip_directory_name(path, directory))[1]
        if not any(
            re.search(r"\d", word) for word in split_words(name) if not is_filler_word(word)
        ):
            return True
        if get_format_suffix(path) == ".seg.nrrd":
            return True
    return False


def _build_dataset(root: Path, items: Sequence[_CaseFiles], selection: Selection) -> Dataset:
    site, candidates, parts = get_site_name(root), [], {}
    for item in items:
        images = tuple(item.scans.values())
        case = Case(site, item.name, images, None, "", subject_directory=item.subject)
        candidates.append((case, item.scans))
        # A mask may repeat the name of a scan, as in t2_lesion_mask.
        prefixes = sorted(map(get_stem, images), key=len, reverse=True)
        parts[item.name] = [
            parse_label_path(path, item.directory, split_words(_find_prefix(path, prefixes, item)))
            for path in item.masks
        ]
    is_numbered = all(name.isdecimal() for item in items for name in item.scans)
    if is_numbered:
        cases, warnings = [case for case, _ in candidates], list[Problem]()
    else:
        cases, warnings = attach_sequences(candidates, selection.series)
    cases, label_warnings = attach_labels(cases, parts, selection)
    return Dataset(root, tuple(cases), warnings=(*warnings, *label_warnings, *_find_unused(items)))


def _find_unused(items: Sequence[_CaseFiles]) -> list[Problem]:
    """Return a warning if the case directories hold volumes that belong to no case."""
    used = {path for item in items for path in (*item.scans.values(), *item.masks)}
    unused = [
        path
        for directory in dict.fromkeys(item.directory for item in items)
        for path in chain(*list_scans(directory, nested=True, by_name=True).values())
        if path.is_file() and not is_raster_file(path) and used.isdisjoint((path, *path.parents))
    ]
    cause = (
        f"is the first of {len(unused)} file(s) that are skipped, as no label or name selects them"
    )
    return [Problem(str(path), cause, "To use it, list it in a manifest") for path in unused[:1]]


def _find_prefix(mask: Path, prefixes: Sequence[str], item: _CaseFiles) -> str:
    return next(
        (prefix for prefix in prefixes if re.match(rf"{re.escape(prefix)}[_ .-]", mask.name)),
        item.directory.name,
    )
