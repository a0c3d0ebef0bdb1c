"""Read the directories that layouts consist of: images with labels, loose scans, splits."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.dicom_studies import group_studies
from siteadapt.planner.data.filenames import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    SIBLING_LABEL_DIRECTORIES,
    classify_split,
    compute_label_key,
    is_by_product_name,
    is_label_name,
    split_channel,
    split_rater,
    split_sequence,
    strip_by_product_suffix,
)
from siteadapt.planner.data.listing import (
    Listing,
    is_output_directory,
    list_entries,
    list_scans,
    list_subdirectories,
)
from siteadapt.planner.data.pairing import pair_case_files
from siteadapt.planner.data.paths import find_file
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.io.formats import (
    CONVERT_REMEDY,
    get_format_suffix,
    get_stem,
)
from siteadapt.planner.runtime.errors import Problem

DATASET_JSON = "dataset.json"
_UNSUPPORTED_SUFFIXES = (
    *(".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".npy", ".npz", ".h5", ".hdf5", ".mat", ".mgz"),
    *(".mnc", ".par", ".vtk", ".czi", ".lif", ".nd2", ".svs", ".ndpi", ".webp", ".heic", ".jp2"),
)


def is_site(directory: Path) -> bool:
    """Whether `directory` has an image subdirectory, such as images/ or imagesTr/."""
    return find_subdirectory(directory, IMAGE_DIRECTORIES) is not None


def list_data_directories(directory: Path) -> list[Path]:
    """Return the subdirectories, except those that hold the output of a command."""
    subdirectories = list_subdirectories(directory)
    return [path for path in subdirectories if not is_output_directory(path) or is_site(path)]


def get_site_name(directory: Path) -> str:
    return get_site_directory(directory).name or "site"


def get_site_directory(directory: Path) -> Path:
    """Return `directory` as an absolute path, or its parent for images/ and labels/."""
    directory = directory.resolve() if directory.name in ("", "..") else directory.absolute()
    return (
        directory.parent
        if directory.name.lower() in IMAGE_DIRECTORIES + LABEL_DIRECTORIES
        else directory
    )


def read_site(directory: Path, selection: Selection) -> Dataset:
    """Return a site's cases. Those in imagesTs/ are held out, as a site of their own."""
    name = get_site_name(directory)
    images = find_subdirectory(directory, IMAGE_DIRECTORIES)
    assert images is not None
    parts = [read_pairs(name, images, _find_label_directories(directory, selection), selection)]
    if test_images := find_subdirectory(directory, ["imagests"]):
        test_labels = find_subdirectory(directory, ["labelsts"])
        test_set = read_pairs(
            get_held_out_site(name), test_images, [test_labels] if test_labels else [], selection
        )
        parts.append(
            replace(test_set, cases=tuple(replace(c, held_out=True) for c in test_set.cases))
        )
    return merge_datasets(directory, parts)


def _find_label_directories(site: Path, selection: Selection) -> list[Path]:
    """Return a site's label directory, or else a directory for each rater."""
    labels = find_subdirectory(site, SIBLING_LABEL_DIRECTORIES)
    raters = [path for path in list_data_directories(site) if split_rater(path.name)[0]]
    # Beside raters' directories, mask/ holds the field of view, as in DRIVE.
    if raters and (not labels or labels.name.lower() == "mask" or selection.rater):
        return raters
    return [labels] if labels else []


def get_held_out_site(site: str) -> str:
    return f"{site}-test"


def read_files(
    paths: Sequence[Path], selection: Selection, *, with_labels: bool = False
) -> Dataset:
    """Return the cases of scans in one directory, including their unlisted channel files.

    With `with_labels`, scans in a site's image directory get their labels from that site.
    """
    directory = paths[0].parent
    stem_counts = Counter(map(get_stem, paths))
    images: Listing = {}
    for path in paths:
        stem, number = split_channel(get_stem(path))
        if stem_counts[get_stem(path)] > 1:  # a.nii beside a.mha
            stem += get_format_suffix(path).replace(".", "_")
        images[stem if number is None else f"{stem}_{number:04d}"] = [path]
    channel_keys = set(filter(None, map(_get_channel_key, paths)))
    listed = set(paths)
    for path in list_entries(directory) if channel_keys else ():
        if _get_channel_key(path) in channel_keys and stem_counts[get_stem(path)] == 0:
            images[get_stem(path)] = [path]
    labels = _extract_labels(images)
    label_directory = find_label_directory(directory) if with_labels else None
    if label_directory:
        labels |= list_labels(label_directory)
        # The labels of other scans must not be taken for further masks of the listed ones.
        others = {
            stem: files
            for stem, files in list_scans(directory, nested=False).items()
            if stem in labels
        }
        images = others | images
    site = get_site_name(directory)
    cases = pair_case_files(site, images, labels, label_directory or directory, selection).cases
    return Dataset(directory, tuple(case for case in cases if listed.intersection(case.images)))


def _get_channel_key(path: Path) -> tuple[str, str] | None:
    """Return the case name and format suffix of a file that has a channel number."""
    name, number = split_channel(get_stem(path))
    return None if number is None else (name, get_format_suffix(path))


def find_label_directory(image_directory: Path) -> Path | None:
    """Return the label directory beside `image_directory`, if that is a site's image directory."""
    name = image_directory.name.lower()
    if name not in (*IMAGE_DIRECTORIES, "imagests"):
        return None
    names = ["labelsts"] if name == "imagests" else SIBLING_LABEL_DIRECTORIES
    return find_subdirectory(image_directory.parent, names)


def merge_datasets(root: Path, parts: Collection[Dataset]) -> Dataset:
    return Dataset(
        root,
        tuple(case for part in parts for case in part.cases),
        problems=tuple(item for part in parts for item in part.problems),
        label_problems=tuple(item for part in parts for item in part.label_problems),
        warnings=tuple(item for part in parts for item in part.warnings),
    )


def find_subdirectory(directory: Path, names: Iterable[str]) -> Path | None:
    subdirectories = {path.name.lower(): path for path in list_subdirectories(directory)}
    return next((subdirectories[name] for name in names if name in subdirectories), None)


def find_splits(directory: Path) -> dict[Path, str]:
    """Return the subdirectories that are splits, if there is a training and a held-out one."""
    splits = {
        path: split
        for path in list_subdirectories(directory)
        if (split := classify_split(path.name))
    }
    return splits if "train" in splits.values() and len(set(splits.values())) > 1 else {}


def assign_split(part: Dataset, split: str, directory_name: str, parent_site: str) -> Dataset:
    """Name the sites of a split after their parent, and hold out all but the training split."""
    suffix = "" if split == "train" else f"-{split}"
    if re.search(r"(\d|[_ -][ab]|[a-z_ -][AB])$", directory_name):  # testA and testB
        suffix = f"-{directory_name.replace('-', '_')}"
    cases = (
        replace(
            case,
            site=(parent_site if case.site == directory_name else case.site) + suffix,
            held_out=case.held_out or split != "train",
        )
        for case in part.cases
    )
    return replace(part, cases=tuple(cases))


def read_pairs(site: str, images: Path, labels: Sequence[Path], selection: Selection) -> Dataset:
    """Return the cases in the directory `images`, with their labels in the directories `labels`."""
    image_files = list_scans(images, nested=True)
    label_files: Listing = {}
    for directory in labels:
        prefix = f"{directory.name}_" if labels[1:] else ""
        label_files |= {prefix + name: paths for name, paths in list_labels(directory).items()}
    parts = []
    for path, split in find_splits(images).items():  # images/train beside images/test
        directories = [
            d for parent in labels if (d := find_subdirectory(parent, [path.name.lower()]))
        ]
        parts.append(
            assign_split(
                read_pairs(path.name, path, directories, selection), split, path.name, site
            )
        )
        image_files = _exclude_directory(image_files, path)
        for directory in directories:
            label_files = _exclude_directory(label_files, directory)
    label_root = Path(os.path.commonpath(labels)) if labels else images
    dataset = build_dataset(site, images, image_files, label_files, label_root, selection)
    return merge_datasets(images, [dataset, *parts])


def list_labels(directory: Path) -> Listing:
    """Return the label files. Of MONAI Label's versions, only those in final/ are reviewed."""
    final = find_subdirectory(directory, ["final"])
    if not final and find_file(directory.parent, "datastore_v2.json"):
        return {}
    return list_scans(final or directory, nested=True, by_name=True)


def read_unstructured_directory(
    directory: Path, selection: Selection, *, nested: bool = False, labels: Path | None = None
) -> Dataset:
    """Return the scans in `directory`, with the labels beside them or in the directory `labels`."""
    scans = _exclude_directory(list_scans(directory, nested=nested), labels)
    files = list_labels(labels) if labels else _extract_labels(scans)
    site = get_site_name(directory)
    return build_dataset(site, directory, scans, files, labels or directory, selection)


def _extract_labels(scans: Listing) -> Listing:
    """Remove from `scans`, and return, the files such as `a_mask.png` beside `a.png`."""

    def is_label(stem: str) -> bool:
        is_segmentation = get_format_suffix(scans[stem][0]) == ".seg.nrrd"
        has_label_word = is_label_name(stem) or bool(split_rater(stem)[0]) or is_segmentation
        return has_label_word and not is_by_product_name(stem)

    labels = {stem: paths for stem in scans if is_label(stem) and (paths := scans[stem])}
    # a.seg.nrrd has the stem of a.nrrd.
    for stem, paths in scans.items():
        segmentations = [path for path in paths if get_format_suffix(path) == ".seg.nrrd"]
        if 0 < len(segmentations) < len(paths):
            scans[stem] = [path for path in paths if path not in segmentations]
            labels.pop(stem, None)
            labels[f"{stem}.seg"] = segmentations
    keys = {
        compute_label_key(name)
        for stem in scans.keys() - labels.keys()
        for name in (stem, split_channel(stem)[0], split_sequence(stem)[0])
    }

    def has_image(stem: str) -> bool:
        prefixes = (stem[: match.start()] for match in re.finditer(r"[_ .-]|$", stem))
        return any(compute_label_key(prefix) in keys for prefix in prefixes)

    labels = {stem: paths for stem, paths in labels.items() if has_image(stem)}
    for stem in labels:
        scans.pop(stem, None)
    return labels


def build_dataset(
    site: str,
    directory: Path,
    images: Listing,
    labels: Listing,
    label_root: Path,
    selection: Selection,
) -> Dataset:
    images = group_studies(directory, images, labels)
    keys = {compute_label_key(stem) for stem in images if not is_by_product_name(stem)}
    keys.update(
        compute_label_key(path.stem) for path in list_entries(directory) if path.suffix == ".mrml"
    )
    by_products = {
        stem
        for stem in images
        if is_by_product_name(stem)
        and {compute_label_key(strip_by_product_suffix(stem)), compute_label_key(stem)} & keys
    }
    scans = {stem: paths for stem, paths in images.items() if stem not in by_products}
    dataset = pair_case_files(site, scans, labels, label_root, selection)
    warnings = tuple(
        Problem(str(path), "is skipped, since its format is not supported", CONVERT_REMEDY)
        for path in list_entries(directory)
        if path.name.lower().endswith(_UNSUPPORTED_SUFFIXES)
    )
    if by_products:
        cause = f"is the first of {len(by_products)} by-product(s) of a tool, which are skipped"
        warnings += (Problem(str(images[min(by_products)][0]), cause, "No action is needed"),)
    return replace(dataset, root=directory, warnings=(*warnings, *dataset.warnings))


def _exclude_directory(listing: Listing, directory: Path | None) -> Listing:
    return {
        name: paths
        for name, paths in listing.items()
        if not (directory and paths[0].is_relative_to(directory))
    }
