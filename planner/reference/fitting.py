"""Fitting a head on the cached tokens of augmented views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, cycle, islice

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.networks.build import Weights, copy_weights
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.preprocessing.volumes import Volume
from siteadapt.planner.reference.encoders import ENCODERS, TOKEN_SIDE, load_encoder
from siteadapt.planner.reference.head import Head
from siteadapt.planner.reference.inference import encode_views
from siteadapt.planner.reference.reference import Reference, build_head
from siteadapt.planner.reference.views import MAX_VIEW_SIDE, ViewSampler
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.runtime.progress import track_progress
from siteadapt.planner.tasks.loss import SegmentationLoss
from siteadapt.planner.training.method import seed_global_generators
from siteadapt.planner.training.optimisers import compute_lr_factor, make_optimisers

_BATCH_SIZE = 8
_LEARNING_RATE = 0.004
_STEP_WORK_PER_TOKEN = 35  # of one view's tokens, in the unit of `planning.budget`
_MIN_VIEW_COUNT = 16
_MIN_STEP_COUNT = 60
_MAX_VIEW_BYTES = 2**30
_ENCODING_FRACTION = 0.75  # of the work; further views add more than further steps
_MAX_STEPS_PER_VIEW = 2
_HOLDOUT_END_PROGRESS = 0.7
_CHUNK_SIZE = 64  # views that are augmented before they are encoded


@dataclass(frozen=True)
class HeadFitter:
    """Fits heads for the encoder and the geometry of `reference`, from its head if it has one."""

    reference: Reference
    plan: Plan
    labels: Labels
    device: Device
    seed: int

    def count_views(self, work: float) -> int:
        """Return the number of views that `work` pays for."""
        encoder = ENCODERS[self.reference.encoder]
        count = _ENCODING_FRACTION * work / (self._token_count * encoder.work_per_token)
        max_count = _MAX_VIEW_BYTES / (2 * self._token_count * encoder.channel_count)
        return round(np.clip(count, _MIN_VIEW_COUNT, max_count))

    def fit_head(
        self, stacks: Sequence[Volume], work: float, holdout: Sequence[Volume] = ()
    ) -> tuple[Weights, Weights]:
        """Return the head's final weights, and those from before it first saw `holdout`."""
        if not stacks:
            return self.reference.head, self.reference.head
        rng = np.random.default_rng(self.seed)
        view_count = self.count_views(work)
        holdout_count = view_count * len(holdout) // (len(stacks) + len(holdout))
        sources = [
            *_repeat_shuffled(stacks, view_count - holdout_count, rng),
            *_repeat_shuffled(holdout, holdout_count, rng),
        ]
        tokens, classes = self._encode_views(sources, rng)
        affordable = (1 - _ENCODING_FRACTION) * work / (self._token_count * _STEP_WORK_PER_TOKEN)
        step_count = max(_MIN_STEP_COUNT, round(min(affordable, _MAX_STEPS_PER_VIEW * view_count)))
        with seed_global_generators(self.seed, self.device.torch_device):
            head = build_head(self.reference.encoder, self.reference.geometry, self.labels)
            if self.reference.head:
                head.load_state_dict(self.reference.head)
            self.device.move_module(head)
            early_count = view_count - holdout_count
            early_weights = self._train_head(head, tokens, classes, early_count, step_count, rng)
        return copy_weights(head), early_weights

    @property
    def _token_count(self) -> int:
        return (min(self.reference.geometry.side, MAX_VIEW_SIDE) // TOKEN_SIDE) ** 2

    def _encode_views(
        self, stacks: Sequence[Volume], rng: Generator
    ) -> tuple[list[Tensor], Tensor]:
        """Return the tokens and the classes of one view of each of `stacks`."""
        encoder = load_encoder(self.reference.find_encoder_path(), self.device.torch_device)
        in_plane_axes = (axis - self.plan.ndim + 2 for axis in self.plan.training.mirror_axes)
        sampler = ViewSampler(self.reference.geometry, [a for a in in_plane_axes if a >= 0])
        tokens, classes = list[Tensor](), list[Tensor]()
        chunks = list(batched(stacks, _CHUNK_SIZE))
        for chunk in track_progress(chunks, "Fitting the reference model"):
            views = [sampler.sample_view(stack, rng) for stack in chunk]
            tokens += encode_views(encoder, [image for image, _ in views], self.device).split(1)
            classes += [view_classes for _, view_classes in views]
        return tokens, torch.stack(classes)

    def _train_head(
        self,
        head: Head,
        tokens: Sequence[Tensor],
        classes: Tensor,
        early_count: int,
        step_count: int,
        rng: Generator,
    ) -> Weights:
        """Train on the first `early_count` views, then on all. Return the weights in between."""
        training = replace(self.plan.training, optimiser="muon", batch_dice=True)
        loss = SegmentationLoss(replace(self.plan, training=training), self.labels)
        optimisers, device = make_optimisers("muon", head), self.device.torch_device
        early_weights: Weights = {}
        for step in range(step_count):
            if not early_weights and step >= _HOLDOUT_END_PROGRESS * step_count:
                early_weights = copy_weights(head)
            indices = rng.integers(len(tokens) if early_weights else early_count, size=_BATCH_SIZE)
            batch = torch.cat([tokens[index] for index in indices]).to(device, torch.float32)
            loss(head(self.device.move_tensor(batch)), classes[indices].to(device)).backward()
            factor = compute_lr_factor(training, step / step_count)
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = _LEARNING_RATE * factor
                optimiser.step()
                optimiser.zero_grad()
        return early_weights


def _repeat_shuffled(stacks: Sequence[Volume], count: int, rng: Generator) -> list[Volume]:
    return [stacks[index] for index in islice(cycle(rng.permutation(len(stacks))), count)]
