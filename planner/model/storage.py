"""A model on disk: model.json and a safetensors file per network. Loading runs no code."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Optional

from pydantic import Field

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.model.calibration import Calibration
from siteadapt.planner.model.history import HistoryEvent
from siteadapt.planner.model.migrations import FORMAT_VERSION, MIGRATIONS
from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.reference.reference import (
    Blend,
    HoldoutScores,
    Reference,
    StackGeometry,
    build_head,
)
from siteadapt.planner.reference.weights_file import (
    ENCODER_FILE,
    PRETRAINED_ENCODER,
    copy_encoder_file,
    verify_encoder_file,
)
from siteadapt.planner.runtime.atomic import write_atomically, write_tensors
from siteadapt.planner.runtime.documents import parse_document, read_json, to_json
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_checksum, compute_digest
from siteadapt.planner.runtime.migration import Document, migrate_document
from siteadapt.planner.runtime.version import VERSION
from siteadapt.planner.runtime.workspace import STATE_DIRECTORY

if TYPE_CHECKING:
    from siteadapt.planner.networks.build import Weights

MODEL_FILE = "model.json"
_COPY_MODEL_REMEDY = "Copy the whole model directory again"
_TIMING_DETAILS = ("training_seconds", "batch_wait_share")


@dataclass(frozen=True)
class _StoredWeights:
    file: Annotated[str, Field(pattern=r"^[\w-]+\.safetensors$")]
    sha256: str


@dataclass(frozen=True)
class _StoredMember:
    plan: Plan
    folds: Annotated[tuple[_StoredWeights, ...], Field(min_length=1)]
    previous: Optional["_StoredMember"]


@dataclass(frozen=True)
class _StoredBlend:
    head: _StoredWeights
    weight: Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class _StoredReference:
    encoder: Literal["facebook/dinov2-small", "mind"]
    geometry: StackGeometry
    head: _StoredWeights
    is_independent: bool
    holdout: HoldoutScores | None
    blend: _StoredBlend | None
    corroboration: float | None
    origin: str | None = None


@dataclass(frozen=True)
class _StoredModel:
    format_version: int
    siteadapt_version: str
    channels: tuple[str, ...]
    channels_named: bool
    labels: Labels
    members: Annotated[tuple[_StoredMember, ...], Field(min_length=1)]
    keep_largest: tuple[tuple[int, ...], ...]
    source: SourceProfile | None
    history: tuple[HistoryEvent, ...]
    calibration: Calibration | None = None
    reference: _StoredReference | None = None


def has_saved_model(directory: Path) -> bool:
    return (directory / MODEL_FILE).exists()


def save_model(model: Model, directory: Path) -> None:
    """Write the model. model.json is written last, so its presence marks a complete model."""
    members = tuple(
        _save_member(member, directory, f"weights-{index}")
        for index, member in enumerate(model.members)
    )
    stored = _StoredModel(
        FORMAT_VERSION,
        VERSION,
        model.channels,
        model.channels_named,
        model.labels,
        members,
        model.keep_largest,
        model.source,
        model.history,
        model.calibration,
        _save_reference(model.reference, directory) if model.reference else None,
    )
    write_atomically(directory / MODEL_FILE, to_json(stored))


def load_model(directory: str | Path, *, with_weights: bool = True) -> Model:
    """Read a model, migrate it to the current format, and verify its weights.

    Without `with_weights`, each state dict is empty, and neither a plugin nor PyTorch is imported.
    """
    directory = Path(directory)
    stored = _read_model_file(directory)
    members = tuple(
        _load_member(member, directory, stored.labels, with_weights) for member in stored.members
    )
    return Model(
        stored.channels,
        stored.labels,
        members,
        stored.history,
        stored.keep_largest,
        stored.source,
        stored.calibration,
        stored.channels_named,
        _load_reference(stored.reference, directory, stored.labels, with_weights)
        if stored.reference
        else None,
    )


def compute_model_digest(directory: str | Path) -> str:
    """Return the model's checksum: a hash of model.json as stored, which no migration changes.

    It covers the checksum of every weights file, and omits dates, notes, site names and timings.
    """
    directory = Path(directory)
    _read_model_file(directory)
    document = read_model_document(directory)
    if not has_lineage(document):  # stored results refer to such a model by the hash of its text
        return compute_digest((directory / MODEL_FILE).read_text("utf-8"))
    for event in document["history"]:
        event |= {"date": None, "note": None}
        event["details"] = event.get("details", {}) | dict.fromkeys(_TIMING_DETAILS)
        for site in event.get("sites", ()):
            site["name"] = None
    return compute_digest(document)


def list_lineage_checksums(directory: Path) -> list[str]:
    """Return the checksums of a model and of all the models that it descends from."""
    history = _read_model_file(directory).history
    return [compute_model_digest(directory), *(item for event in history for item in event.parents)]


def has_lineage(document: Document) -> bool:
    """Return whether the events of a valid model.json have parents, sites, a date and a note."""
    return any("parents" in event for event in document["history"])


def read_model_document(directory: Path) -> Document:
    """Return model.json as stored, neither migrated nor validated."""
    path = directory / MODEL_FILE
    if not path.exists():
        if (directory / "plans.json").exists():
            raise InputError(directory, "is an nnU-Net directory", "Convert it with import-nnunet")
        if (directory / STATE_DIRECTORY).exists():
            raise InputError(
                directory, "holds no finished model", "Repeat the command that started it"
            )
        cause = f"has no {MODEL_FILE}" if directory.exists() else "does not exist"
        raise InputError(directory, cause, "Give the directory that train-source or adapt wrote")
    document: Document = read_json(path, _COPY_MODEL_REMEDY)
    return document


def _read_model_file(directory: Path) -> _StoredModel:
    path, stored = directory / MODEL_FILE, read_model_document(directory)
    document = migrate_document(stored, MIGRATIONS, path, _COPY_MODEL_REMEDY)
    return parse_document(_StoredModel, document, path, _COPY_MODEL_REMEDY)


def _save_member(member: EnsembleMember, directory: Path, prefix: str) -> _StoredMember:
    folds = [
        _save_weights(weights, directory, f"{prefix}-{member.plan.configuration}-{fold}")
        for fold, weights in enumerate(member.folds)
    ]
    previous = (
        _save_member(member.previous, directory, f"{prefix}-previous") if member.previous else None
    )
    return _StoredMember(member.plan, tuple(folds), previous)


def _save_weights(weights: "Weights", directory: Path, stem: str) -> _StoredWeights:
    path = directory / f"{stem}.safetensors"
    write_tensors(path, weights)
    return _StoredWeights(path.name, compute_checksum(path))


def _save_reference(reference: Reference, directory: Path) -> _StoredReference:
    """Write the heads, and the pretrained encoder if predictions need it."""
    blend = None
    if reference.blend:
        blend_head = _save_weights(reference.blend.head, directory, "reference-blend")
        blend = _StoredBlend(blend_head, reference.blend.weight)
        if encoder_path := reference.find_encoder_path():
            copy_encoder_file(encoder_path, directory)
    head = _save_weights(reference.head, directory, "reference-head")
    return _StoredReference(
        reference.encoder,  # type: ignore[arg-type]
        reference.geometry,
        head,
        reference.is_independent,
        reference.holdout,
        blend,
        reference.corroboration,
        reference.origin or head.sha256,
    )


def _load_reference(
    stored: _StoredReference, directory: Path, labels: Labels, with_weights: bool
) -> Reference:
    expected = None
    if with_weights:
        import torch

        with torch.device("meta"):
            expected = build_head(stored.encoder, stored.geometry, labels).state_dict()
    blend, encoder_path = None, None
    if stored.blend:
        head = _load_weights(directory, stored.blend.head, expected, None)
        blend = Blend(head, stored.blend.weight)
        if stored.encoder == PRETRAINED_ENCODER:
            encoder_path = verify_encoder_file(directory / ENCODER_FILE, _COPY_MODEL_REMEDY)
    return Reference(
        stored.encoder,
        stored.geometry,
        _load_weights(directory, stored.head, expected, None),
        stored.is_independent,
        stored.holdout,
        blend,
        stored.corroboration,
        encoder_path,
        stored.origin or stored.head.sha256,
    )


def _load_member(
    stored: _StoredMember, directory: Path, labels: Labels, with_weights: bool
) -> EnsembleMember:
    if (stored.plan.configuration == "3d_cascade_fullres") != (stored.previous is not None):
        raise InputError(
            directory / MODEL_FILE,
            "previous must be set for 3d_cascade_fullres, and only for it",
            _COPY_MODEL_REMEDY,
        )
    if bool(stored.plan.objects) != labels.instances:
        raise InputError(
            directory / MODEL_FILE,
            f"plan.objects does not match the task, which is {labels.task}",
            _COPY_MODEL_REMEDY,
        )
    expected = None
    if with_weights:
        from siteadapt.planner.networks.build import build_network_template

        expected = build_network_template(stored.plan, labels).state_dict()
    builder = stored.plan.network.builder
    folds = tuple(_load_weights(directory, fold, expected, builder) for fold in stored.folds)
    previous = (
        _load_member(stored.previous, directory, labels, with_weights) if stored.previous else None
    )
    return EnsembleMember(stored.plan, folds, previous)


def _load_weights(
    directory: Path, stored: _StoredWeights, expected: "Weights | None", builder: str | None
) -> "Weights":
    """Return weights with the shapes of `expected`. If it is None, only verify the checksum."""
    path = directory / stored.file
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})", _COPY_MODEL_REMEDY) from error
    if hashlib.sha256(content).hexdigest() != stored.sha256:
        raise InputError(path, "is damaged: its checksum differs", _COPY_MODEL_REMEDY)
    if expected is None:
        return {}
    from safetensors.torch import load

    weights = load(content)
    for name in sorted(weights.keys() | expected.keys()):
        actual_shape, expected_shape = (
            tuple(state[name].shape) if name in state else "absent" for state in (weights, expected)
        )
        if actual_shape != expected_shape:
            raise InputError(
                path,
                f"does not fit the network in {MODEL_FILE}: "
                f"{name} is {actual_shape} in the file and {expected_shape} in the network",
                f"Use the version of the network {builder!r} that the model was trained with"
                if builder
                else _COPY_MODEL_REMEDY,
            )
    return weights
