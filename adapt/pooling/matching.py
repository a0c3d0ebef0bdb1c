"""Matching the models and structures of exported files, and refusing files that do not fit."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from siteadapt.adaptation.pooling.export_file import ExportedModel, ExportedSite
from siteadapt.adaptation.pooling.local_results import make_model_id
from siteadapt.adaptation.pooling.names import is_structure_alias, make_structure_alias
from siteadapt.adaptation.reports.formatting import format_name_list
from siteadapt.planner.data.name_matching import compute_structure_key, is_generic_name
from siteadapt.planner.runtime.errors import Problem, raise_problems

_MODEL_REMEDY = (
    "Leave the file out, have the site evaluate the same models as the others, or pool only the "
    "models that all files have with --shared-models"
)
_MASKS_REMEDY = ". For score, all sites must give their directories of masks the same names"
_BINARY_NAME_KEY = ""


@dataclass(frozen=True, eq=False)
class SiteFile:
    """A site, and the file that holds it."""

    path: Path
    site: ExportedSite


@dataclass(frozen=True)
class _SiteSpecific:
    """The key of models that differ between sites but were made alike."""

    adapted_from: str | None
    recipe: str


def check_settings(sites: Sequence[SiteFile]) -> None:
    """Refuse the files whose scores were measured differently from those of the majority."""

    def get_task(site: ExportedSite) -> str:
        has_objects = site.aggregates.objects if site.aggregates else site.case_scores[0].objects
        return "scores of instances" if has_objects else "scores of classes"

    scored = [item for item in sites if item.site.case_scores or item.site.aggregates]
    raise_problems(
        [
            *_find_outliers(scored, get_task, "Pool them separately"),
            *_find_outliers(
                scored,
                lambda site: f"the NSD tolerance {site.nsd_tolerance:g}",
                "Have the site evaluate with the same --tolerance",
            ),
        ]
    )


def match_models(
    sites: Sequence[SiteFile], names: Mapping[str, str], shared_only: bool
) -> dict[SiteFile, dict[str, str]]:
    """Return each site's pooled model names by id, in one order. `names` is by checksum.

    Models are matched by checksum. Those that each site adapted from one parent in one way count
    as one site-specific model.
    """
    sites = [item for item in sites if item.site.models]
    counts = Counter(_get_exact_key(model) for item in sites for model in item.site.models)
    shared = {key for key, count in counts.items() if count == len(sites)}
    models = {item: _assign_keys(item.site.models, shared) for item in sites}
    positions = defaultdict(list)
    for own in models.values():
        for position, key in enumerate(own):
            positions[key].append(position)
    keys = [key for key in positions if len(positions[key]) == len(sites)]
    if not (shared_only and keys):
        raise_problems(_find_model_problems(models, names))
    keys.sort(key=lambda key: fmean(positions[key]))
    pooled_names = _name_models(keys, names)
    matches = {
        item: {own[key].id: pooled_names[key] for key in keys} for item, own in models.items()
    }
    raise_problems(
        Problem(
            str(item.path),
            f"has aggregates whose baseline is not {pooled_names[keys[0]]}",
            "Have the site evaluate the models in the same order as the others",
        )
        for item, match in matches.items()
        if item.site.aggregates and len(keys) > 1 and next(iter(match)) != item.site.models[0].id
    )
    return matches


def match_structures(sites: Sequence[SiteFile]) -> dict[SiteFile, dict[str, str]]:
    """Return the pooled name of each site's structures. Spellings of one name are one structure."""
    sites = [item for item in sites if item.site.structures]
    all_names = [name for item in sites for name in item.site.structures]
    disclosed = {make_structure_alias(name): name for name in reversed(all_names)}
    # A binary mask may have the value 1 or 255, whatever its structure is called elsewhere.
    specific_keys = {compute_structure_key(n) for n in all_names if not is_generic_name(n)}
    is_binary = len(all_names) == len(sites) and len(specific_keys) < 2
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    keys: dict[SiteFile, dict[str, str]] = {}
    for item in sites:
        own = keys[item] = {}
        for name in item.site.structures:
            spelling = disclosed.get(name, name) if is_structure_alias(name) else name
            key = _BINARY_NAME_KEY if is_binary else compute_structure_key(spelling)
            own[name] = f"{key} {spelling}" if key in own.values() else key
            spellings[own[name]][spelling] += 1
    commonest = max(spellings, key=lambda key: spellings[key].total(), default=None)
    reference = next((item for item in sites if commonest in keys[item].values()), None)
    raise_problems(
        Problem(
            str(item.path),
            f"has the structures {format_name_list(item.site.structures)}, none of which is in "
            f"{reference.path}",
            "Have the site name its structures as the others do",
        )
        for item in sites
        if reference and set(keys[item].values()).isdisjoint(keys[reference].values())
    )
    pooled_names = {
        key: max(counts, key=lambda name: (not is_generic_name(name), counts[name]))
        for key, counts in spellings.items()
    }
    return {
        item: {name: pooled_names[key] for name, key in own.items()} for item, own in keys.items()
    }


def get_model_name(checksum: str, names: Mapping[str, str]) -> str:
    return names.get(checksum) or make_model_id(checksum)


def _find_outliers(
    sites: Sequence[SiteFile], describe: Callable[[ExportedSite], str], remedy: str
) -> Iterator[Problem]:
    counts = Counter(describe(item.site) for item in sites)
    for item in sites:
        reference = max(sites, key=lambda other: counts[describe(other.site)])
        if (actual := describe(item.site)) != (expected := describe(reference.site)):
            cause = f"has {actual}, but {reference.path} has {expected}"
            yield Problem(str(item.path), cause, remedy)


def _get_exact_key(model: ExportedModel) -> str:
    return model.checksum or model.id


def _assign_keys(
    models: Sequence[ExportedModel], shared: set[str]
) -> dict[Hashable, ExportedModel]:
    """Return one site's models by key. An ambiguous site-specific key is not used."""

    def get_key(model: ExportedModel) -> Hashable:
        if _get_exact_key(model) in shared or (model.checksum and not model.adapted_from):
            return _get_exact_key(model)
        steps = (step.method + " with labels" * step.has_new_labels for step in model.steps)
        return _SiteSpecific(model.adapted_from, ", then ".join(steps))

    counts = Counter(map(get_key, models))
    return {
        get_key(model) if counts[get_key(model)] == 1 else _get_exact_key(model): model
        for model in models
    }


def _name_models(keys: Sequence[Hashable], names: Mapping[str, str]) -> dict[Hashable, str]:
    parent_counts = Counter(key.adapted_from for key in keys if isinstance(key, _SiteSpecific))
    pooled_names = {}
    for key in keys:
        if not isinstance(key, _SiteSpecific):
            name = str(key) if str(key).startswith("masks-") else get_model_name(str(key), names)
        elif key.adapted_from is None:
            name = "masks"
        else:
            name = f"{get_model_name(key.adapted_from, names)} adapted per site"
            name += f" by {key.recipe}" * (parent_counts[key.adapted_from] > 1)
        pooled_names[key] = name
    return pooled_names


def _find_model_problems(
    models: Mapping[SiteFile, Mapping[Hashable, ExportedModel]], names: Mapping[str, str]
) -> Iterator[Problem]:
    """Yield a problem for each file that differs from the majority in having a model."""
    keys = list(dict.fromkeys(key for own in models.values() for key in own))
    for key, name in _name_models(keys, names).items():
        having = [item for item, own in models.items() if key in own]
        lacking = [item for item in models if item not in having]
        remedy = _MODEL_REMEDY + _MASKS_REMEDY * (not models[having[0]][key].checksum)
        if len(having) > len(lacking):
            for item in lacking:
                cause = f"lacks the model {name}, which {having[0].path} has"
                yield Problem(str(item.path), cause, remedy)
        else:
            for item in having:
                cause = f"has the model {name}, which {lacking[0].path} lacks"
                yield Problem(str(item.path), cause, remedy)
