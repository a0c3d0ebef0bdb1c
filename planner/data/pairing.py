"""Group a site's files into cases: channels with each other, and images with labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain, combinations
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset, LabelPart
from siteadapt.planner.data.filenames import (
    compute_label_key,
    has_channel_numbers,
    is_by_product_name,
    is_filler_word,
    split_channel,
    split_sequence,
    split_words,
)
from siteadapt.planner.data.label_files import attach_labels, parse_label_path, split_label_path
from siteadapt.planner.data.listing import Listing, is_raster_file
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.sequences import attach_sequences, filter_names
from siteadapt.planner.data.subjects import is_qualifier
from siteadapt.planner.io.formats import get_stem
from siteadapt.planner.runtime.errors import InputError, Problem

_SLICE_NAME = re.compile(r"(?:^|(?:^|[_ -])(?:slice|frame|z)_)\d{4}$", re.IGNORECASE)

_PartsByCase = dict[str, list[LabelPart]]


def pair_case_files(
    site: str, images: Listing, labels: Listing, label_root: Path, selection: Selection
) -> Dataset:
    """Return the cases, without subjects. The directories below `label_root` name its labels."""
    channels = _group_channels(images, labels)
    counts = Counter(max(files) + 1 for files in channels.values())
    common_channel_count = max(counts, key=lambda count: (counts[count], count), default=1)
    cases = {
        name: _build_case(site, name, files, common_channel_count)
        for name, files in channels.items()
    }
    parts, unpaired = _pair_by_name(cases, labels, label_root)
    sequences: dict[str, dict[str, str]] = defaultdict(dict)
    for name, case in cases.items():
        base, sequence = split_sequence(name)
        if sequence and base not in cases and len(case.images) == 1:
            sequences[base][sequence] = name
    unpaired = _pair_by_words([*cases, *sequences], unpaired, label_root, parts)
    warnings = _merge_sequences(cases, sequences, parts, selection)
    labelled, label_warnings = attach_labels(list(cases.values()), parts, selection)
    remedy = "Give it its image's name, or add its image"
    problems = (
        Problem(str(path), "is a label without an image", remedy)
        for path in unpaired
        if not is_by_product_name(get_stem(path))
    )
    return Dataset(
        label_root,
        tuple(labelled),
        label_problems=tuple(problems),
        warnings=(*warnings, *label_warnings),
    )


def _pair_by_name(
    cases: Mapping[str, Case], labels: Listing, root: Path
) -> tuple[_PartsByCase, list[Path]]:
    """Return the labels that have a case's name, apart from words such as `mask`, and the rest."""
    stems_by_key: dict[str, set[str]] = defaultdict(set)
    for stem in labels.keys() - cases.keys():
        stems_by_key[compute_label_key(stem.removesuffix("_0000"))].add(stem)
        stems_by_key[compute_label_key(stem)].add(stem)
    key_counts = Counter(map(compute_label_key, cases))
    parts: _PartsByCase = defaultdict(list)
    unpaired = dict(labels)
    for name in cases:
        key = compute_label_key(name)
        stems = {name} if name in labels else stems_by_key[key] if key_counts[key] == 1 else ()
        for path in sorted(path for stem in stems for path in unpaired.pop(stem, ())):
            # The only file in a directory is listed under that directory's name.
            is_renamed = path.parent.name == name != get_stem(path)
            part = parse_label_path(path, root, split_words(name))
            parts[name].append(part if is_renamed else LabelPart(path))
    return parts, [path for paths in unpaired.values() for path in paths]


def _pair_by_words(
    names: Iterable[str], paths: Sequence[Path], root: Path, parts: _PartsByCase
) -> list[Path]:
    """Add the labels whose paths also name a structure or a rater to `parts`; return the rest."""
    if not paths:
        return []
    names_by_words = defaultdict(list)
    for case_name in names:
        names_by_words[_get_significant_words(split_words(case_name))].append(case_name)
    added, unpaired = [], []
    for path in paths:
        name = _find_case_name(split_label_path(path, root), names_by_words)
        part = name and parse_label_path(path, root, split_words(name))
        if (
            name
            and part
            and not is_by_product_name(get_stem(path))
            and (name in path.parts or not _may_name_case(part.structure or ""))
        ):
            added.append((name, part))
        else:
            unpaired.append(path)
    # With one file for each case, differing words may as well belong to the names of other cases.
    counts = Counter(name for name, _ in added) + Counter({n: len(p) for n, p in parts.items()})
    structures = {part.structure for _, part in added}
    structures.update(part.structure for own in parts.values() for part in own)
    is_ambiguous = max(counts.values(), default=0) == 1 and len(structures) > 1
    for name, part in added:
        if is_ambiguous and part.structure:
            unpaired.append(part.path)
        else:
            parts[name].append(part)
    return unpaired


def _get_significant_words(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(word.casefold() for word in words if not is_filler_word(word))


def _find_case_name(
    components: Sequence[Sequence[str]], names_by_words: Mapping[tuple[str, ...], Sequence[str]]
) -> str | None:
    """Return the case whose words begin or end a component of a path, preferring whole ones."""
    significant = list(map(_get_significant_words, components))
    words = tuple(chain.from_iterable(significant))
    boundaries = set(accumulate(map(len, significant), initial=0))
    matches = [
        ((start in boundaries) + (end in boundaries), end - start, -start, names)
        for start, end in combinations(range(len(words) + 1), 2)
        if (names := names_by_words.get(words[start:end])) and {start, end} & boundaries
    ]
    names = max(matches)[-1] if matches else ()
    return names[0] if len(names) == 1 else None


def _may_name_case(text: str) -> bool:
    """Return whether `text` may be the rest of another case's name, as in `a_2` and `a_post`."""
    return text.isdecimal() or is_qualifier(text)


def _merge_sequences(
    cases: dict[str, Case],
    sequences: Mapping[str, Mapping[str, str]],
    parts: _PartsByCase,
    selection: Selection,
) -> list[Problem]:
    """Replace cases such as `a_t1` and `a_t2` by `a`, given a shared label or --series."""
    series = selection.series
    has_choice = any(len(names) > 1 for names in sequences.values())
    if not (any(parts.get(base) for base in sequences) or (series and has_choice)):
        return []
    candidates = []
    for base, names in sequences.items():
        if any(parts.get(name) for name in names.values()) and not parts.get(base):
            for sequence in names.keys() - set(filter_names(names, series) if series else names):
                del cases[names[sequence]]  # each has its own label, so they stay separate
            continue
        members = {sequence: cases.pop(name) for sequence, name in names.items()}
        parts[base] += [part for name in names.values() for part in parts.pop(name, ())]
        problems = tuple(problem for case in members.values() for problem in case.problems)
        case = replace(next(iter(members.values())), name=base, problems=problems)
        candidates.append((case, {name: case.images[0] for name, case in members.items()}))
    merged, warnings = attach_sequences(candidates, series)
    for case in merged:
        if len(case.images) == 1:  # as without a label, so that its mask has the same name
            scans = sequences[case.name].values()
            name = next(iter(scans)) if len(scans) == 1 else case.name
            parts[name] = parts.pop(case.name)
            case = replace(case, name=name)
        cases[case.name] = case
    return warnings


def check_numbered_images(case: Case) -> None:
    """Refuse three numbered 2D files that may be three cases or the channels of a colour image."""
    is_numbered = all(
        is_raster_file(path) and split_channel(get_stem(path))[1] is not None
        for path in case.images
    )
    if len(case.images) == 3 and is_numbered and not (case.label or case.channel_names):
        raise InputError(
            case.images[0],
            "and the next two numbered files may be three images or one image's colour channels",
            "For three images, number them without _0000 or list them as cases in a manifest. "
            "For channels, name them in a dataset.json or in a manifest's channel column",
        )


def _group_channels(images: Listing, labels: Listing) -> dict[str, dict[int, list[Path]]]:
    label_keys = set(map(compute_label_key, labels))
    is_numbered = has_channel_numbers(images, labels)
    channels: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for stem, paths in images.items():
        name, number = split_channel(stem) if is_numbered else (stem, None)
        is_slice = is_raster_file(paths[0]) and _SLICE_NAME.search(get_stem(paths[0]))
        if is_slice and compute_label_key(name) not in label_keys:
            name, number = stem, None
        channels[name][number or 0] += paths
    return channels


def _build_case(
    site: str, name: str, files: Mapping[int, list[Path]], common_channel_count: int
) -> Case:
    images = tuple(files[number][0] for number in sorted(files))
    problems = [_describe_conflict(paths) for paths in files.values() if len(paths) > 1]
    expected = range(max(common_channel_count, max(files) + 1))
    if missing := [f"_{number:04d}" for number in expected if number not in files]:
        problems.append(
            Problem(
                str(images[0].with_name(name)),
                f"lacks the channel {', '.join(missing)}",
                "Add the missing file, or list the other cases in a manifest",
            )
        )
    return Case(site, name, images, None, "", tuple(problems))


def _describe_conflict(paths: list[Path]) -> Problem:
    others = ", ".join(path.name for path in paths[1:])
    return Problem(
        str(paths[0]), f"denotes the same case as {others}", "Give each case's scan its own name"
    )
