"""`describe-model`: show a model's inputs, structures and lineage."""

from pathlib import Path

from siteadapt.planner.model.description import ModelDescription
from siteadapt.planner.model.storage import compute_model_digest, load_model


def describe_model(model: str | Path) -> ModelDescription:
    """Verify the files of the directory `model`, and return its description. Needs no plugin."""
    loaded = load_model(model, with_weights=False)
    return ModelDescription.from_model(loaded, compute_model_digest(model))
