"""Combine the label files of a case, whose names tell structures, raters and leftovers apart."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from siteadapt.planner.data.case import Case, LabelPart
from siteadapt.planner.data.filenames import is_filler_word, split_rater, split_words
from siteadapt.planner.data.name_matching import normalise_name
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.io.formats import get_format_suffix, get_stem
from siteadapt.planner.runtime.errors import Problem

MAJORITY = "majority"  # as --rater, it states that the names of the files are those of raters
_EARLIER_VERSION = re.compile(r"(^|_)(old|backup|bak|copy|orig|original|autosave|te?mp)(_|\d*$)")
_PREDICTION = re.compile(r"(^|_)(preds?|predictions?|predicted)(_|$)")
_AUXILIARY_MASKS = {"brain", "brainmask", "body", "fov", "head", "skull", "foreground"}
_MERGED_MASKS = {"combined", "merged", "all", "multilabel"}


def parse_label_path(path: Path, root: Path, case_words: Sequence[str]) -> LabelPart:
    """Return the structure and rater that the path below `root` names besides the case."""
    text = "/".join("_".join(words) for words in split_label_path(path, root))
    significant = [word for word in case_words if not is_filler_word(word)] or case_words
    names = ["[_/]".join(map(re.escape, words)) for words in (case_words, significant)]
    patterns = [rf"(?<![^_/]){name}(?![^_/])" for name in names]
    if names[1].isdecimal():  # it may also end a structure's name, as in 1/rib_1
        patterns = [rf"(?<![^/]){names[1]}(?![^_/])", *(patterns if root.name != names[1] else ())]
    for pattern in patterns:
        text, count = re.subn(pattern, "", text, flags=re.IGNORECASE)
        if count:
            break
    rater, text = split_rater(text)
    return LabelPart(path, join_structure_name(text.split("/")), rater)


def join_structure_name(texts: Iterable[str]) -> str | None:
    """Join the distinct `texts` without words such as `mask`. Return None if nothing is left."""
    names = ("_".join(w for w in split_words(text) if not is_filler_word(w)) for text in texts)
    return "_".join(dict.fromkeys(filter(None, names))) or None


def split_label_path(path: Path, root: Path) -> list[list[str]]:
    """Return the words of each directory between `root` and `path`, and those of its stem."""
    directories = path.parent.relative_to(root).parts if path.parent.is_relative_to(root) else ()
    return [split_words(name) for name in (*directories, get_stem(path))]


def attach_labels(
    cases: Sequence[Case], parts_by_name: Mapping[str, Sequence[LabelPart]], selection: Selection
) -> tuple[list[Case], list[Problem]]:
    """Return the cases with the label files under their names, and a warning per skipped kind.

    No file that a manifest lists is skipped.
    """
    labelled = []
    warnings: dict[str | None, Problem] = {}
    has_raters = any(part.rater for parts in parts_by_name.values() for part in parts)
    for case in cases:
        parts = list(parts_by_name.get(case.name, ()))
        parts, skipped = (parts, []) if case.is_listed else _drop_leftovers(parts)
        for part in skipped:
            cause = (
                "is skipped, since its name denotes a prediction, a by-product or an old version"
            )
            remedy = "To use it, list it in a manifest's label column"
            warnings.setdefault(part.structure, Problem(str(part.path), cause, remedy))
        parts, problems = _select_rater(parts, selection.rater, has_raters)
        case = replace(case, label_problems=(*case.label_problems, *problems))
        labelled.append(_attach_parts(case, parts, selection) if parts else case)
    return labelled, [*warnings.values(), *_describe_raters(labelled)]


def _drop_leftovers(parts: Sequence[LabelPart]) -> tuple[list[LabelPart], list[LabelPart]]:
    """Split `parts` into labels, and files that only accompany another one."""
    has_segmentation = any(get_format_suffix(part.path) == ".seg.nrrd" for part in parts)
    names = {(part.structure or "").lower() for part in parts}
    named_count = sum(bool(part.structure) for part in parts)

    def is_leftover(part: LabelPart) -> bool:
        name = (part.structure or "").lower()
        current_name = _EARLIER_VERSION.sub("_", name).strip("_")
        is_export = get_stem(part.path).endswith("-label")  # of 3D Slicer
        return bool(
            _PREDICTION.search(name)
            or (name != current_name and current_name in names)
            or (is_export and has_segmentation and get_format_suffix(part.path) != ".seg.nrrd")
            or (name in _AUXILIARY_MASKS and "" in names and named_count == 1)
            or (name in _MERGED_MASKS and named_count > 2)
        )

    kept = [part for part in parts if not is_leftover(part)]
    return kept, [part for part in parts if part not in kept]


def _select_rater(
    parts: list[LabelPart], rater: str | None, has_raters: bool
) -> tuple[list[LabelPart], list[Problem]]:
    """Keep the files of `rater`. Where no name is typical of raters, any name may be a rater's."""
    if rater is None or not parts or (not has_raters and len(parts) == 1):
        return parts, []
    if not has_raters:
        parts = [_reinterpret_as_rater(part, rater) for part in parts]
    if rater == MAJORITY:
        return parts, []
    selected = [part for part in parts if part.rater and _is_same_rater(part.rater, rater)]
    raters = ", ".join(dict.fromkeys(part.rater or part.path.name for part in parts))
    cause = f"has no label by the rater {rater}, only by {raters}"
    problem = Problem(str(parts[0].path), cause, "Give --rater one of those names, or omit it")
    return (selected, []) if selected else (parts, [problem])


def _is_same_rater(name: str, requested: str) -> bool:
    """Return whether `requested` is `name` or its id, as `2` is for `rater02`."""
    words = re.findall(r"\d+|[A-Z]$|[^\W\d_]+?(?=[A-Z]$|[\W\d_]|$)", name)
    identifiers = (name, *words[-1:], *filter(str.isdecimal, words))
    return normalise_name(requested).lstrip("0") in {
        normalise_name(i).lstrip("0") for i in identifiers
    }


def _reinterpret_as_rater(part: LabelPart, rater: str) -> LabelPart:
    pattern = f"(?<![^_]){re.escape('_'.join(split_words(rater)))}(?![^_])"
    structure, count = re.subn(pattern, "", part.structure or "", count=1, flags=re.IGNORECASE)
    if count:
        return LabelPart(part.path, structure.strip("_") or None, rater)
    return LabelPart(part.path, None, part.structure or part.path.name)


def _attach_parts(case: Case, parts: Sequence[LabelPart], selection: Selection) -> Case:
    if selection.structures and any(part.structure for part in parts):
        parts = [p for p in parts if p.structure or get_format_suffix(p.path) == ".seg.nrrd"]
    parts = sorted(parts, key=lambda part: (_get_sort_key(part.rater or ""), part.path))
    problems = []
    for rater in dict.fromkeys(part.rater for part in parts):
        own = [part for part in parts if part.rater == rater]
        counts = Counter(part.structure for part in own)
        if len(own) > 1 and (None in counts or max(counts.values()) > 1):
            paths = [p.path for p in own if None in counts or counts[p.structure] > 1]
            cause = f"denotes the same case as {', '.join(path.name for path in paths[1:5])}"
            remedy = "Pick masks with --structures or --rater, or list the label in a manifest"
            problems.append(Problem(str(paths[0]), cause, remedy))
    is_plain = len(parts) == 1 and not parts[0].structure
    return replace(
        case,
        label=parts[0].path if len(parts) == 1 else _locate_parts(case, parts),
        label_parts=() if is_plain else tuple(parts),
        label_problems=(*case.label_problems, *problems),
    )


def _get_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(9), name.casefold())


def _locate_parts(case: Case, parts: Sequence[LabelPart]) -> Path:
    """Return the directory that holds only this case's masks, or else the first file."""
    directory = parts[0].path.parent
    is_own = case.name in directory.parts[-2:] and directory not in case.images
    is_shared = any(part.path.parent != directory for part in parts)
    return directory if is_own and not is_shared else parts[0].path


def _describe_raters(cases: Sequence[Case]) -> list[Problem]:
    for case in cases:
        raters = list(dict.fromkeys(part.rater or part.path.name for part in case.label_parts))
        if len({part.rater for part in case.label_parts}) > 1:
            cause = (
                f"has labels by the raters {', '.join(raters)}, so each voxel gets the value of "
                "their majority, and in a tie that of the first"
            )
            return [Problem(case.site, cause, "To use one rater's labels, pass --rater")]
    return []
