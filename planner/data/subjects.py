"""Infer which cases belong to the same subject, where no manifest states it."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.filenames import casefold_name, get_training_site, is_placeholder
from siteadapt.planner.io.dicom_index import read_headers
from siteadapt.planner.io.formats import DICOM, detect_format, get_stem

_PERSON_WORDS = "patient|pat|pt|subject|subj|sub|participant|person|volunteer|case|animal|mouse|rat"
# These start with a person word, but `subset3` and `patients2024` hold many people.
_COLLECTION_WORDS = "subset|patch|rater|(?:patient|subject|participant|case)(?-i:s)"
_COHORT_WORDS = (
    "site|cent(?:er|re)|hospital|clinic|scanner|vendor|batch|group|cohort|data(?:set)?|task|set"
    "|part|fold|class|grade|plate|export|study|domain"
)
_VISIT = (
    r"(?:pre|post)(?:[_ -]?(?:op(?:erative)?|contrast|treatment|therapy|surgery|rt|tx))?\d?"
    r"|before|after|baseline|(?:follow[_ -]?up|fu|retest|rescan|repeat)[_-]?\d{0,2}"
    r"|(?:ses|session|visit|time[_ -]?point|tp|week|wk|month|day|year)[_-]?\d{1,3}"
)
_ACQUISITION = r"(?:mri?|ct|pet|us|scan|exam|study|series|run|acq)[_-]?\d{1,2}"
_PART = r"(?:slice|frame|tile|patch|crop)[_-]?\d+|r\d+_?c\d+|x\d+_?y\d+"
# These also end unrelated names, so they count only where several cases have the same stem.
_WEAK_QUALIFIER = (
    r"[tz]\d+|[vwmd]\d{1,2}|bl|\d{1,2}(?:m|mo|w|wk|y|yr|months?|weeks?|years?)"
    r"|(?:19|20)\d\d[_-]?(?:0[1-9]|1[0-2])[_-]?[0-3]\d"
    r"|t[12](?:w|c|ce|gd|n|f)?|flair|adc|dwi|ct|mri?|pet|arterial|venous|left|right|ed|es|cc|mlo"
)
_STRONG_QUALIFIER = f"{_VISIT}|{_ACQUISITION}|{_PART}"
_QUALIFIER = f"{_STRONG_QUALIFIER}|{_WEAK_QUALIFIER}"


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_BIDS_SUBJECT = _compile_pattern(r"(sub-[a-z0-9]+?)(?:ses-?\d+)?(?:[_.-]|$)")
_REPEAT = _compile_pattern(
    r"(.*\d)(?:[_ -]?(?:l|r|left|right|od|os)|[_ -](?:ed|es|(?:ses|visit|frame|slice)[_-]?\d+))"
)
_STRONG_SUFFIX = _compile_pattern(rf"(?:[_ .-]+(?:{_STRONG_QUALIFIER})|(?<=\d)(?:{_VISIT}))$")
_WEAK_SUFFIX = _compile_pattern(rf"[_ .-]+(?:{_WEAK_QUALIFIER})$")
_VISIT_TOKEN = _compile_pattern(rf"(?<![^_ .-])(?:{_VISIT})(?:[_ .-]+|$)")
_QUALIFIERS_ONLY = _compile_pattern(rf"(?>(?:{_QUALIFIER})(?:[_ .-]+|$))+")
_PERSON_ID = _compile_pattern(
    rf"(?!{_COLLECTION_WORDS})(?:{_PERSON_WORDS})"
    r"(?:[_ -]?[a-z]{0,3}\d+|[_ -]?(?-i:[A-Z]))(?![a-z])"
)
_NON_PERSON_ID = _compile_pattern(
    rf"(?:^|[^a-z])(?:{_COHORT_WORDS})[_ -]?\d+$|^(?:19|20)\d\d$|^[\d.]+(?:t|x|d|mm)$"
)
_SLICE_NAME = _compile_pattern(r"(?:slice|frame|image|img|im|z)?[_ -]?\d+")
_MAX_SCANS_OF_UNNAMED_PERSON = 4

_PATIENT_TAGS = ("PatientID", "PatientSex", "PatientBirthDate")
_ANONYMISER_ID = re.compile(r"0+|x+|123456\d*|patient|(?:patient|no)[ _]?id|id|removed|test")
_MAX_CASES_OF_MAJORITY_ID = 8


def assign_subjects(dataset: Dataset, site_roots: Mapping[str, Path] | None = None) -> Dataset:
    """Fill in the empty subjects. Two sites' `sub-01` are two people.

    Only directories below a site's root can name a person. It is `dataset.root` by default.
    """
    cases = list(dataset.cases)
    has_several_sites = len(dataset.sites) > 1
    for indices in _group_by_namespace(cases):
        root = (site_roots or {}).get(cases[indices[0]].site, dataset.root)
        inferred = _infer_subjects([cases[index] for index in indices], root)
        subjects: dict[str, str] = {}
        for index, (identifier, source) in zip(indices, inferred, strict=True):
            case = cases[index]
            subject = f"{case.site}/{identifier}" if has_several_sites else identifier
            subject = subjects.setdefault(casefold_name(identifier), subject)
            cases[index] = replace(case, subject=subject, subject_source=source)
    return replace(dataset, cases=tuple(cases))


def parse_subject(name: str) -> str:
    """Return `name` without a BIDS session, or a numbered case's side, visit or frame."""
    match = _BIDS_SUBJECT.match(name) or _REPEAT.fullmatch(name)
    return match[1] if match else name


def has_visit_token(name: str) -> bool:
    """Return whether a case name has a token such as `ses-2` or `followup`."""
    return bool(_VISIT_TOKEN.search(name))


def is_person_name(name: str) -> bool:
    """Return whether `name` is a person's id, such as `patient07`, and nothing else."""
    return bool(_PERSON_ID.fullmatch(name))


def is_qualifier(name: str) -> bool:
    """Return whether `name` only denotes a visit, a sequence or a part, such as `week2_left`."""
    return bool(_QUALIFIERS_ONLY.fullmatch(name))


def _group_by_namespace(cases: Sequence[Case]) -> list[list[int]]:
    """Return the indices of the cases without a subject, by site, with training cases first.

    A test set belongs to its training site, unless a repeated case name shows its own numbering.
    """
    by_site: dict[str, list[int]] = defaultdict(list)
    for index, case in enumerate(cases):
        if not case.subject:
            by_site[case.site].append(index)
    for site, indices in list(by_site.items()):
        training_site = get_training_site(site)
        if cases[indices[0]].held_out and training_site != site and training_site in by_site:
            names = {cases[index].name for index in by_site[training_site]}
            if names.isdisjoint(cases[index].name for index in indices):
                by_site[training_site] += by_site.pop(site)
    return list(by_site.values())


def _infer_subjects(cases: Sequence[Case], root: Path) -> list[tuple[str, str]]:
    """Return each case's identifier within its site, and how it was found."""
    has_several_directories = (
        len({case.images[0].parent for case in cases if not case.held_out}) > 1
    )
    directories = [
        case.subject_directory or _find_person_directory(case, root, has_several_directories)
        for case in cases
    ]
    names = [
        parse_subject(name or case.name) for name, case in zip(directories, cases, strict=True)
    ]
    stems = _strip_shared_qualifiers(set(names))
    identifiers = [stems[name] for name in names]
    sources = ["directory names" if name else "case names" for name in directories]

    # The identifier stays a file name, so that no PatientID reaches a result file.
    parents: dict[str, str] = {}

    def resolve_identifier(identifier: str) -> str:
        while identifier in parents:
            identifier = parents[identifier]
        return identifier

    for indices in _group_by_patient_id(cases):
        root_identifier, *others = sorted(
            {resolve_identifier(identifiers[index]) for index in indices}
        )
        parents |= dict.fromkeys(others, root_identifier)
        for index in indices if others else ():
            sources[index] = "DICOM PatientID"
    return list(zip(map(resolve_identifier, identifiers), sources, strict=True))


def _find_person_directory(case: Case, root: Path, has_several_directories: bool) -> str | None:
    """Return the name of the directory that holds one person's scans, if `case` lies in one."""
    path = case.images[0]
    if not path.is_relative_to(root) or path == root:
        return None
    parts = path.relative_to(root).parts[:-1]
    file_stem = get_stem(path).removeprefix(path.parent.name).lstrip("_ -")
    file_format = detect_format(path)
    is_slice = bool(_SLICE_NAME.fullmatch(file_stem)) and not path.is_dir()
    is_slice &= file_format is not None and file_format.family not in ("nifti", "itk")
    is_part = is_slice or bool(_QUALIFIERS_ONLY.fullmatch(file_stem.removesuffix("_0000")))
    if _PERSON_ID.match(case.site) and case.site in (root.absolute().name, *parts):
        return case.site if is_part else None
    if _PERSON_ID.match(file_stem):
        return None
    for depth, part in enumerate(parts):
        if _PERSON_ID.match(part):
            # A case's name starts with its directories, which distinguish `a/p1` from `b/p1`.
            prefix, separator, _ = case.name.partition(part)
            is_named_by_path = separator or path.parent.name == case.name
            return prefix + part if is_named_by_path else "_".join(parts[: depth + 1])
    name = path.parent.name
    if is_part and has_several_directories and name != case.site and name in case.name:
        is_person = is_identifier(name) or file_stem.lower().startswith("slice")
        return case.name.partition(name)[0] + name if is_person else None
    return None


def _strip_shared_qualifiers(names: Collection[str]) -> dict[str, str]:
    """Map each name to its stem without visit, acquisition or tile, where the stem is a person."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        stem = _strip_qualifiers(name)
        groups[casefold_name(stem)][name] = stem
    result = {name: name for name in names}
    for group in groups.values():
        stem = min(group.values())
        has_visits = any(map(_VISIT_TOKEN.search, group))
        if len(group) == 1:
            is_person = is_identifier(stem) and bool(_STRONG_SUFFIX.search(min(group)))
        elif len(groups) == 1 and len(group) > _MAX_SCANS_OF_UNNAMED_PERSON:
            is_person = bool(_PERSON_ID.match(stem))  # COVID19_CT1 to COVID19_CT40 are a cohort
        else:
            is_person = is_identifier(stem) or (has_visits and not _is_cohort_or_qualifier(stem))
        if stem and is_person:
            result |= group
    return result


def _strip_qualifiers(name: str) -> str:
    stem = name
    while match := _STRONG_SUFFIX.search(stem) or _WEAK_SUFFIX.search(stem):
        shorter = stem[: match.start()]
        if is_identifier(stem) and not is_identifier(shorter) and not _VISIT_TOKEN.search(match[0]):
            break  # the suffix is the identifier, as in `lesion_t1` or `site2_MR7`
        stem = shorter
    return parse_subject(_VISIT_TOKEN.sub("", stem))


def is_identifier(text: str) -> bool:
    """Return whether `text` may identify a person, unlike `site2` or `week1`."""
    has_id = re.search(r"\d", _VISIT_TOKEN.sub("", text)) or _PERSON_ID.match(text)
    return bool(has_id) and not _is_cohort_or_qualifier(text)


def _is_cohort_or_qualifier(text: str) -> bool:
    return bool(_NON_PERSON_ID.search(text) or _QUALIFIERS_ONLY.fullmatch(text))


def _group_by_patient_id(cases: Sequence[Case]) -> list[list[int]]:
    """Return the indices of each patient's cases, unless the PatientID is an anonymiser's constant.

    One header is read for each DICOM case.
    """
    groups: dict[str, dict[int, list[str]]] = defaultdict(dict)
    for index, case in enumerate(cases if len(cases) > 2 else ()):
        if detect_format(case.images[0]) == DICOM:
            patient_id, *attributes = _read_patient_tags(case.images[0])
            groups[patient_id][index] = attributes
    dicom_count = sum(map(len, groups.values()))
    return [
        list(group)
        for patient_id, group in groups.items()
        if not (is_placeholder(patient_id) or _ANONYMISER_ID.fullmatch(patient_id.lower()))
        and len(group) < dicom_count
        and len(group) <= max(dicom_count / 2, _MAX_CASES_OF_MAJORITY_ID)
        and all(len(set(values) - {""}) <= 1 for values in zip(*group.values(), strict=True))
    ]


def _read_patient_tags(path: Path) -> list[str]:
    import pydicom

    # A damaged file is reported when its case is loaded.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        path = next(header.path for header in read_headers(path) if header.kind == "image")
        header = pydicom.dcmread(
            path, stop_before_pixels=True, force=True, specific_tags=[*_PATIENT_TAGS]
        )
        return [str(header.get(tag) or "").strip() for tag in _PATIENT_TAGS]
    return [""] * len(_PATIENT_TAGS)
