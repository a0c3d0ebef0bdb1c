"""Sampling augmented batches from preprocessed volumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.io.scan import Array
from siteadapt.planner.networks.build import append_prior_channels
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.preprocessing.volumes import Volume
from siteadapt.planner.runtime.device import CPU
from siteadapt.planner.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from siteadapt.planner.training.intensity import augment_intensity
from siteadapt.planner.training.prior import augment_prior_mask
from siteadapt.planner.training.spatial import extract_patch, get_patch_shape, sample_affine_matrix

_MAX_PADDING_FRACTION = 0.09  # of the patch, on each side of the volume


@dataclass(frozen=True)
class Batch:
    """Training patches: `images` is (sample, channel, *patch) and `classes` is (sample, *patch)."""

    images: Tensor
    classes: Tensor


@dataclass(frozen=True)
class Sampler:
    """Samples patches from `volumes`.

    Voxels outside a volume get `padding_class`. `augmentation_strength` multiplies the probability
    of each intensity transform.
    """

    volumes: Sequence[Volume]
    plan: Plan
    labels: Labels
    padding_class: int = 0
    augmentation_strength: float = 1.0
    is_augmented: bool = True

    def sample_batch(
        self,
        batch_size: int,
        rng: Generator,
        device: torch.device = CPU,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> Batch:
        """Return this process's shard of a batch that is independent of the process count.

        The last samples are centred on foreground; a batch of one is, with probability 0.5.
        """
        random_fraction = 1 - self.plan.training.foreground_share
        random_count = (
            round(random_fraction * batch_size) if batch_size > 1 else int(rng.integers(2))
        )
        shard = process_group.get_shard(list(enumerate(rng.spawn(batch_size))))
        samples = [
            self._sample_patch(index >= random_count, sample_rng, device)
            for index, sample_rng in shard
        ]
        return Batch(*map(torch.stack, zip(*samples, strict=True)))

    def _sample_patch(
        self, is_foreground: bool, rng: Generator, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        volume = self.volumes[int(rng.integers(len(self.volumes)))]
        shape = get_patch_shape(self.plan)
        start = self._sample_patch_start(volume, np.array(shape), is_foreground, rng)
        matrix = sample_affine_matrix(self.plan, rng) if self.is_augmented else np.eye(3)
        augment_prior = partial(augment_prior_mask, rng=rng)
        patch = extract_patch(
            volume, start, shape, matrix, self.padding_class, device, augment_prior
        )
        image = augment_intensity(
            patch.image, self.plan, rng, self.augmentation_strength * self.is_augmented
        )
        if patch.prior is not None:
            image = append_prior_channels(image, patch.prior, self.labels)
        return image.reshape(-1, *self.plan.patch), patch.classes.reshape(self.plan.patch)

    def _sample_patch_start(
        self, volume: Volume, shape: Array, is_foreground: bool, rng: Generator
    ) -> Array:
        max_start = volume.shape - shape
        max_padding = (_MAX_PADDING_FRACTION * shape).astype(int)
        low, high = np.minimum(max_start, 0) - max_padding, np.maximum(max_start, 0) + max_padding
        if volume.is_labelled and (is_foreground or self.labels.ignore is not None):
            positions = volume.read_positions().numpy()
            present_classes = np.flatnonzero(is_foreground & (positions[:-1, 0] >= 0))
            class_index = rng.choice(present_classes) if len(present_classes) else -1
            is_centred = class_index >= 0 or self.labels.ignore is not None
            if is_centred and positions[class_index, 0] >= 0:
                centre = np.unravel_index(rng.choice(positions[class_index]), volume.shape)
                return np.clip(centre - shape // 2, low, high)
        return rng.integers(low, high + 1)
