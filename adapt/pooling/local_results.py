"""Reading the outputs of `evaluate`, `score`, `embed` and `adapt`, which still hold names."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from siteadapt.adaptation.embedding.projection import PROJECTION_FILE, Projection
from siteadapt.adaptation.evaluation.case_table import read_case_table, read_result_table
from siteadapt.adaptation.evaluation.model_identity import ModelIdentity
from siteadapt.adaptation.evaluation.outputs import CASES_FILE, ESTIMATES_FILE, SUMMARY_FILE
from siteadapt.adaptation.evaluation.rows import EvaluationRow
from siteadapt.adaptation.pooling.export_file import (
    Caveat,
    ExportedAdaptation,
    ExportedEstimate,
    ExportedModel,
    Method,
)
from siteadapt.planner.data.name_matching import normalise_name
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.runtime.documents import read_json
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.text import escape_unprintable

RESTORE_REMEDY = "Restore the file as it was written, or repeat its command with another --out"

_UPGRADE_REMEDY = "Repeat the command that wrote it, with another --out"
_ADAPT_REMEDY = "Repeat the adapt command without --no-report, which writes only the report"
_REPORT_SUFFIXES = ("-report.json", "-report.html")
_CAVEAT_PHRASES = {
    "overlap with the training subjects was not checked": Caveat.UNCHECKED_OVERLAP,
    "hold identical scans": Caveat.IDENTICAL_SCANS,
    "own unedited prediction": Caveat.PREDICTED_REFERENCES,
    "which count as background": Caveat.UNKNOWN_VALUES,
}


@dataclass(frozen=True)
class CaseRecord:
    """The cells of a row of estimates or features, with the real names of its case."""

    model: str
    site: str
    case: str
    subject: str
    cells: Mapping[str, object]


@dataclass(frozen=True)
class LocalResults:
    """What one path of RESULTS holds. Models are named by `ExportedModel.id`.

    `site_estimates` and `adaptations` have pairs of a site's name and an entry.
    """

    path: Path
    models: tuple[ExportedModel, ...] = ()
    structures: tuple[str, ...] = ()
    caveats: frozenset[Caveat] = frozenset()
    scores: list[EvaluationRow] = field(default_factory=list)
    estimates: list[CaseRecord] = field(default_factory=list)
    site_estimates: list[tuple[str, ExportedEstimate]] = field(default_factory=list)
    embedded_models: tuple[ExportedModel, ...] = ()
    features: list[CaseRecord] = field(default_factory=list)
    adaptations: list[tuple[str, ExportedAdaptation]] = field(default_factory=list)

    @property
    def case_rows(self) -> list[EvaluationRow | CaseRecord]:
        return [*self.scores, *self.estimates, *self.features]


def find_results_path(path: Path) -> Path:
    """Return the directory that `path` stands for. The report of `adapt` stands for its model."""
    if not path.exists():
        raise InputError(
            path, "does not exist", "Give the --out of evaluate, score, embed or adapt"
        )
    if path.is_dir():
        return path
    for suffix in _REPORT_SUFFIXES:
        if path.name.endswith(suffix) and path.name != suffix:
            return path.with_name(path.name.removesuffix(suffix))
    return path.parent


def read_local_results(directory: Path) -> LocalResults:
    """Read every kind of result in `directory`, which `evaluate` and `embed` may share."""
    results = LocalResults(directory)
    if (directory / SUMMARY_FILE).exists():
        results = _read_evaluation(directory)
    if (directory / PROJECTION_FILE).exists():
        results = _add_features(results, directory / PROJECTION_FILE)
    elif (directory / "embedding.csv").exists():
        cause = f"has no {PROJECTION_FILE}, which an earlier version of embed did not write"
        raise InputError(directory, cause, _UPGRADE_REMEDY)
    if (directory / "model.json").exists():
        results = replace(results, adaptations=list(_read_adaptations(directory)))
    if not (results.case_rows or results.adaptations):
        remedy = "Give the --out of a finished evaluate, score, embed or adapt"
        raise InputError(directory, "holds no results", remedy)
    return results


def make_model_id(checksum: str) -> str:
    return f"model-{checksum[:8]}"


@dataclass(frozen=True)
class _StoredSummary:
    """The fields of summary.json that are read."""

    models: tuple[str, ...]
    labels: tuple[str, ...]
    notes: tuple[str, ...]
    problem_count: int
    model_identities: dict[str, ModelIdentity]
    estimates: tuple[dict[str, Any], ...]


def _read_summary(path: Path) -> _StoredSummary:
    document = read_json(path, RESTORE_REMEDY)
    if not isinstance(document, dict) or not {"headline", "figures"} <= document.keys():
        remedy = "Give the --out of evaluate or score. A study's results cannot be exported"
        raise InputError(path, "is not a summary of evaluate or score", remedy)
    if "model_identities" not in document:
        cause = "is from an earlier version, which recorded neither subjects nor model checksums"
        raise InputError(path, cause, _UPGRADE_REMEDY)
    document = _escape_text(document | {"figures": None, "statistics": None, "comparisons": None})
    document["problem_count"] = len(document.get("problems") or ())
    return _validate(_StoredSummary, document, path)


def _escape_text(value: Any) -> Any:
    """Apply `escape_unprintable` to all text, as `read_result_table` does to names."""
    if isinstance(value, dict):
        return {escape_unprintable(key): _escape_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escape_text, value))
    return escape_unprintable(value) if isinstance(value, str) else value


def _validate[T](record_type: type[T], document: object, path: Path) -> T:
    """Return the fields of `document` that `record_type` has, and drop all others."""
    try:
        return TypeAdapter(record_type).validate_python(document, extra="ignore")
    except ValidationError as error:
        location = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(path, f"has no valid {location or 'content'}", RESTORE_REMEDY) from None


def _read_evaluation(directory: Path) -> LocalResults:
    path = directory / SUMMARY_FILE
    summary = _read_summary(path)
    models: dict[str, ExportedModel] = {}
    for name in summary.models:
        identity = summary.model_identities.get(name)
        model = _export_model(identity, path) if identity else _identify_masks(name, models)
        if model not in models.values():  # a copy of a model repeats its rows
            models[name] = model
    rows = read_case_table(directory / CASES_FILE, RESTORE_REMEDY)
    for row in rows:
        if row.model not in summary.models or row.label not in summary.labels:
            cause = f"names a model or a structure that {SUMMARY_FILE} lacks"
            raise InputError(directory / CASES_FILE, cause, RESTORE_REMEDY)
    caveats = {
        caveat
        for phrase, caveat in _CAVEAT_PHRASES.items()
        if any(phrase in note for note in summary.notes)
    }
    return LocalResults(
        directory,
        tuple(models.values()),
        summary.labels,
        frozenset(caveats | {Caveat.FAILED_CASES} if summary.problem_count else caveats),
        [replace(row, model=models[row.model].id) for row in rows if row.model in models],
        list(_read_estimates(directory / ESTIMATES_FILE, models)) if summary.estimates else [],
        [
            (str(item.get("site")), _validate(ExportedEstimate, item | {"model": own.id}, path))
            for item in summary.estimates
            if (own := models.get(str(item.get("model"))))
        ],
    )


def _export_model(identity: ModelIdentity, path: Path) -> ExportedModel:
    # A plugin's method has a name of its author's choice.
    steps = [
        {"method": step.method if step.method in get_args(Method) else "other"}
        | {"has_new_labels": step.has_new_labels}
        for step in identity.steps
    ]
    document = vars(identity) | {"id": make_model_id(identity.checksum), "steps": steps}
    return _validate(ExportedModel, document, path)


def _identify_masks(name: str, others: Mapping[str, ExportedModel]) -> ExportedModel:
    """Return an id from the directory's name, with too few digits to recover that name."""
    key = normalise_name(name)
    while (model := ExportedModel(f"masks-{compute_digest(key)[:4]}")) in others.values():
        key += name
    return model


def _read_estimates(path: Path, models: Mapping[str, ExportedModel]) -> Iterator[CaseRecord]:
    names = ("model", "site", "case", "subject")
    for location, cells in read_result_table(path, (*names, "review"), RESTORE_REMEDY):
        model, site, case, subject = map(cells.get, names)
        if not (model and site and case and subject):
            raise InputError(location, f"lacks one of {', '.join(names)}", RESTORE_REMEDY)
        if model in models:
            yield CaseRecord(models[model].id, site, case, subject, cells)


def _add_features(results: LocalResults, path: Path) -> LocalResults:
    try:
        cases = _validate(Projection, json.loads(path.read_bytes()), path).cases
    except (OSError, ValueError) as error:
        raise InputError(path, f"cannot be read ({error})", RESTORE_REMEDY) from error
    checksums = dict.fromkeys(item.model_checksum for item in cases)
    return replace(
        results,
        embedded_models=tuple(_export_model(ModelIdentity(item), path) for item in checksums),
        features=[
            CaseRecord(
                make_model_id(item.model_checksum), item.site, item.case, item.subject, vars(item)
            )
            for item in cases
        ],
    )


@dataclass(frozen=True)
class _StoredReport:
    delivered: str
    sites: dict[str, dict[str, Any]]


def _read_adaptations(directory: Path) -> Iterator[tuple[str, ExportedAdaptation]]:
    from siteadapt.adaptation.training.report import get_report_paths  # needs PyTorch

    model, (_, path) = load_model(directory, with_weights=False), get_report_paths(directory)
    if not model.history or model.history[-1].command != "adapt":
        remedy = "Give the --out of evaluate, score or embed"
        raise InputError(directory, "is a model that adapt did not write", remedy)
    if not path.exists():
        raise InputError(directory, f"has no {path.name} beside it", _ADAPT_REMEDY)
    report = _validate(_StoredReport, _escape_text(read_json(path, RESTORE_REMEDY)), path)
    identity = ModelIdentity.from_model(model, compute_model_digest(directory))
    common = {"model": _export_model(identity, path), "delivered": report.delivered}
    for site, entry in report.sites.items():
        yield site, _validate(ExportedAdaptation, {"subjects": 1} | entry | common, path)
