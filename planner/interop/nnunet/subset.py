"""Keeping some of an imported model's structures."""

from collections.abc import Sequence
from dataclasses import replace

from siteadapt.planner.model.model import EnsembleMember, Model
from siteadapt.planner.networks.build import Weights
from siteadapt.planner.runtime.errors import InputError


def keep_structures(model: Model, indices: Sequence[int]) -> Model:
    """Return `model` with only the structures at `indices`, which keep their values.

    The outputs of other classes become background heads. If they were removed, a kept class would
    win wherever it scores second, as one kidney does within the other.
    """
    labels = model.labels
    if len(indices) == len(labels.structures):
        return model
    if any(member.previous for member in model.members):
        cause = "cannot select among the classes of a cascade, whose second stage takes them all"
        raise InputError("--structures", cause, "Import it whole, and pass --structures to predict")
    kept_labels = replace(labels, structures=tuple(labels.structures[index] for index in indices))
    kept_rows, merged_rows = list(indices), []
    if not labels.regions:
        kept_rows = [0, *(index + 1 for index in indices)]
        merged_rows = sorted(set(range(labels.output_channel_count)) - set(kept_rows))

    def split_heads(weights: Weights) -> Weights:
        heads = {name: tensor for name, tensor in weights.items() if name.startswith("heads.")}
        weights = weights | {name: tensor[kept_rows] for name, tensor in heads.items()}
        if merged_rows:
            weights |= {f"background_{name}": tensor[merged_rows] for name, tensor in heads.items()}
        return weights

    def convert_member(member: EnsembleMember) -> EnsembleMember:
        network = replace(member.plan.network, background_classes=len(merged_rows))
        folds = tuple(map(split_heads, member.folds))
        return replace(member, plan=replace(member.plan, network=network), folds=folds)

    return replace(
        model,
        labels=kept_labels,
        members=tuple(map(convert_member, model.members)),
        # A group's largest component cannot be found without all of its classes.
        keep_largest=tuple(g for g in model.keep_largest if set(g) <= set(kept_labels.values)),
    )
