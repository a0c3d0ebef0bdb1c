"""Decoding (channel, *spatial) logits. Channels after those of the classes are ignored."""

import torch
from torch import Tensor

from siteadapt.planner.data.labels import Labels


def compute_probabilities(logits: Tensor, labels: Labels) -> Tensor:
    return (
        logits.sigmoid() if labels.regions else logits[: labels.output_channel_count].softmax(dim=0)
    )


def decode_classes(scores: Tensor, labels: Labels, threshold: float) -> Tensor:
    """Return class indices. `threshold` is for regions: 0 on logits, 0.5 on probabilities."""
    classes = torch.zeros(scores.shape[1:], dtype=torch.uint8, device=scores.device)
    if labels.regions:
        for channel, structure in zip(scores, labels.structures, strict=True):
            classes.masked_fill_(channel > threshold, labels.values.index(structure.value))
        return classes
    # Channel by channel: argmax over the first axis is many times slower.
    highest = scores[0].clone()
    for index in range(1, labels.output_channel_count):
        classes.masked_fill_(scores[index] > highest, index)
        torch.maximum(highest, scores[index], out=highest)
    return classes


def compute_logit_margins(logits: Tensor, labels: Labels) -> Tensor:
    """Return the gap between the two highest logits, or for regions the smallest |logit|."""
    if labels.regions:
        return logits.abs().amin(dim=0)
    highest, second = torch.maximum(logits[0], logits[1]), torch.minimum(logits[0], logits[1])
    for channel in logits[2 : labels.output_channel_count]:
        second = torch.maximum(second, torch.minimum(highest, channel))
        highest = torch.maximum(highest, channel)
    return highest - second


def compute_foreground_logits(logits: Tensor, labels: Labels) -> Tensor:
    """Return the logit of the most probable structure, relative to the background."""
    if labels.regions:
        return logits.amax(dim=0)
    return logits[1 : labels.output_channel_count].amax(dim=0) - logits[0]


def compute_structure_probabilities(logits: Tensor, labels: Labels) -> list[Tensor]:
    """Return the probabilities of each of `labels.structures`."""
    probabilities = compute_probabilities(logits, labels)
    if labels.regions:
        return list(probabilities)
    return [probabilities[labels.values.index(structure.value)] for structure in labels.structures]
