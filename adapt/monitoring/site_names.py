"""Decide which monitored site each site of DATA continues.

Discovery names a site after its directory, and a directory is often named after a batch. A new
baseline for each such name would hide every drift.
"""

import logging
import re
import string
from collections.abc import Collection, Mapping
from pathlib import Path

from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.directories import get_site_directory, get_site_name
from siteadapt.planner.data.filenames import casefold_name
from siteadapt.planner.runtime.errors import InputError

log = logging.getLogger(__name__)

_SITE_WORD = re.compile(r"(?<![a-z])(?:site|cent(?:er|re)|hospital|clinic|scanner|lab)s?(?![a-z])")
_BATCH_WORDS = (
    "batch|week|wk|day|month|quarter|year|run|round|export|upload|delivery|baseline|incoming|inbox"
    "|new|latest|today|scans|data|jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?"
    "|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_BATCH_TOKEN = re.compile(
    rf"(?<![^\W\d_])(?:(?:{_BATCH_WORDS})(?![^\W\d_])(?:[\W_]*\d+)?|[wq]\d\d?(?!\d))"
    r"|(?<!\d)(?:20\d\d(?:[-_.]?\d\d){1,2}(?:[t_ -]\d\d(?:[-_:]?\d\d){1,2}z?)?"
    r"|\d\d[-_.]\d\d[-_.]20\d\d|20[2-9]\d)(?!\d)"
)
# The stem of a batch that is passed by itself. Among subdirectories, it could name a site.
_BATCH_STEM = re.compile(
    "(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day|spring|summer|autumn|winter|first|second|third"
    "|initial|base|reference|old|before|after|next|later|more|recent|current|same|cases|cohort"
    r"|(?:shift|drift)(?:ed)?|(?:change|upgrade|update)d?|\d)*|tmp\w+|[\da-f]{8,}"
)


def resolve_sites(
    dataset: Dataset,
    file_hashes: Mapping[str, Collection[str]],
    monitored: Mapping[str, Collection[str]],
) -> dict[str, str]:
    """Map each site of `dataset` to the monitored site that it continues, or to a new one.

    `file_hashes` has the files of each site of `dataset`, and `monitored` those counted so far.
    """
    root_name = get_site_name(dataset.root)
    resolved: dict[str, str] = {}
    for site in dataset.sites:
        is_listed = any(case.is_listed for case in dataset.cases if case.site == site)
        stem = _get_stem(site)
        matches = [name for name in monitored if name == site] or [
            name for name in monitored if casefold_name(name) == casefold_name(site)
        ]
        matches = matches or [
            name for name, hashes in monitored.items() if _is_same_data(hashes, file_hashes[site])
        ]
        if not matches and not is_listed:
            matches = _match_stem(site, dataset, monitored)
        if len(matches) == 1:
            resolved[site] = matches[0]
            if matches[0] != site and not set(file_hashes[site]) <= set(monitored[matches[0]]):
                log.info("%s continues the site %s. --as-site overrides this.", site, matches[0])
            continue
        # A manifest, or a directory of sites, names its sites on purpose.
        is_site_name = is_listed or bool(_SITE_WORD.search(casefold_name(site)))
        # A name in the style of a monitored one, such as south after north, is a site's too.
        has_site_style = _get_name_style(site) in map(_get_name_style, monitored)
        if stem and not stem.isdigit():
            is_site_name = is_site_name or site != root_name or has_site_style
        if matches or (monitored and not is_site_name):
            raise InputError(
                site,
                f"may be a new site, or a batch of {' or '.join(matches or monitored)}",
                "Pass it by itself with --as-site NAME, where NAME is a monitored or a new site",
            )
        siblings = [name for name in dataset.sites if _get_stem(name) == stem]
        resolved[site] = site if is_listed else _name_new_site(siblings, root_name)
    return resolved


def _match_stem(site: str, dataset: Dataset, monitored: Collection[str]) -> list[str]:
    """Return the monitored sites whose names differ from `site` only in denoting a batch."""
    root = get_site_directory(dataset.root)
    stem = _get_stem(site)
    # A directory that is named only after its batch may be in its site's directory.
    site_stem = stem or _get_stem(root.name) or _get_stem(root.parent.name)
    if matches := [name for name in monitored if site_stem and _get_stem(name) == site_stem]:
        return matches
    # Subdirectories such as fluo_256 and fluo_696 denote sites.
    if site != root.name:
        stem = stem or _get_stem(root.name)
    elif len(dataset.sites) == 1:
        return _match_directory(root, monitored)
    return [] if stem else list(monitored)


def _match_directory(directory: Path, monitored: Collection[str]) -> list[str]:
    """Return the monitored sites of which `directory`, which holds one site, may be a batch."""
    words = _list_words(directory.name)
    if matches := [name for name in monitored if _is_site_prefix(_list_words(name), words)]:
        return matches
    if _SITE_WORD.search(casefold_name(directory.name)):  # site2 is no batch of site1
        return []
    stems = {name: _get_stem(name).rstrip(string.digits) for name in monitored}
    stem = _get_stem(directory.name).rstrip(string.digits)
    # Where the baseline's directory was named after a batch, so are the later ones.
    if _BATCH_STEM.fullmatch(stem) or all(map(_BATCH_STEM.fullmatch, stems.values())):
        return list(monitored)
    parent_key = casefold_name(directory.parent.name)
    return [name for name in monitored if stems[name] == stem or casefold_name(name) == parent_key]


def _is_site_prefix(site_words: list[str], words: list[str]) -> bool:
    """Return whether `words` start with a site's name that is more specific than `hospital`."""
    return words[: len(site_words)] == site_words and not all(map(_SITE_WORD.fullmatch, site_words))


def _name_new_site(directory_names: list[str], root_name: str) -> str:
    """Return one name for the batch directories of a site."""
    is_only_batches = not _get_stem(directory_names[0])
    return root_name if is_only_batches else directory_names[0]


def _get_stem(name: str) -> str:
    """Return `name` without dates, batch numbers, separators and letter case."""
    return "".join(_list_words(name))


def _get_name_style(name: str) -> tuple[int, bool]:
    """Return the word count of the stem, and whether `name` also denotes a batch."""
    return len(_list_words(name)), bool(_BATCH_TOKEN.search(casefold_name(name)))


def _list_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _BATCH_TOKEN.sub("", casefold_name(name)))


def _is_same_data(first: Collection[str], second: Collection[str]) -> bool:
    """Return whether most files of the smaller collection are in the other, as after a rename."""
    return 2 * len(set(first).intersection(second)) > min(len(first), len(second))
