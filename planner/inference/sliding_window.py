"""Sliding-window inference with Gaussian blending."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain, combinations, pairwise, product
from statistics import mode

import torch
from torch import Tensor
from torch.nn import functional

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.inference.precision import PrecisionCheck
from siteadapt.planner.inference.threads import map_in_threads
from siteadapt.planner.inference.tiles import Flip, Tile, TileGrid
from siteadapt.planner.inference.winograd import FastConvolutions
from siteadapt.planner.networks.base import SegmentationNetwork, use_eval_mode
from siteadapt.planner.networks.build import append_prior_channels
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.runtime.device import CPU, Device, has_onednn, upload_tensor
from siteadapt.planner.tasks.decode import compute_foreground_logits
from siteadapt.planner.tasks.semantic import Task
from siteadapt.planner.tasks.task import make_task
from siteadapt.planner.training.spatial import get_patch_shape

_BATCH_VOXELS = {"cpu": 2**17, "cuda": 2**22}
_SLAB_VALUES = 2**22  # larger ones leave the heap fragmented
_MAX_FLOAT32_BUFFER_VALUES = 2**26
_MAX_CONCURRENT_FEATURE_VALUES = 2**26  # of the finest stage; about 1.3 GB of activations
_MAX_EMPTY_LOGIT = -4.0  # a foreground probability of 2%


def compute_tile_starts(size: int, patch: int, overlap: float) -> list[int]:
    """Return evenly spaced tile offsets that cover an axis of length `size`."""
    if size <= patch:
        return [0]
    gap_count = math.ceil((size - patch) / max(1, (1 - overlap) * patch))
    return [round((size - patch) / gap_count * tile) for tile in range(gap_count + 1)]


def count_tiles(shape: Sequence[int], plan: Plan) -> int:
    sizes = zip(shape, get_patch_shape(plan), strict=True)
    return math.prod(
        len(compute_tile_starts(size, tile_size, plan.inference.overlap))
        for size, tile_size in sizes
    )


def list_flip_axes(plan: Plan) -> list[Flip]:
    """Return the mirrored axes of each pass over a tile. The first pass has none."""
    axes = plan.training.mirror_axes if plan.inference.mirror else ()
    return list(chain.from_iterable(combinations(axes, n) for n in range(len(axes) + 1)))


@dataclass(frozen=True)
class SlidingWindowInferer:
    """Averages the logits of `networks` over tiles and, with `inference.mirror`, flips.

    With `is_streamed_by_rows`, a 2D image and its logits have the axes (row, 1, column), so that
    a large one is streamed. `flip_axes` selects a single flip instead of the plan's. The networks
    run in eval mode.

    `is_for_mask` states that the logits are only decoded. Unless the device is `exact`, tiles
    without possible foreground are then not mirrored. Semantic logits then stay on the GPU.
    """

    networks: Sequence[SegmentationNetwork]
    plan: Plan
    labels: Labels
    device: Device
    is_streamed_by_rows: bool = False
    flip_axes: tuple[int, ...] = ()
    is_for_mask: bool = False

    @cached_property
    def task(self) -> Task:
        return make_task(self.plan, self.labels)

    def count_workers(self) -> int:
        """Return the number of threads that may run the networks at once."""
        is_training = any(getattr(network, "training", False) for network in self.networks)
        if not self._is_cpu_unet or self._is_checked or is_training:  # each has shared state
            return 1
        values = self._batch_size * math.prod(self.plan.patch) * self.plan.network.features[0]
        return max(1, min(torch.get_num_threads(), _MAX_CONCURRENT_FEATURE_VALUES // values))

    def predict_logits(self, image: Tensor, prior: Tensor | None = None) -> Iterator[Tensor]:
        """Yield consecutive (channel, slice, row, column) slabs, as soon as each is complete."""
        padded, image_box = self._pad_image(image, prior)
        depth, grid = self._patch_shape[0], self._make_grid(padded)
        tiles = grid.list_tiles(with_cores=self.is_for_mask and not self.device.exact)
        boxes, results = (tile.box for tile in tiles), self._predict_distinct_tiles(padded, tiles)
        sums = self._allocate_buffer((self.task.output_channels, depth, *padded.shape[2:]))
        z, y, x = (upload_tensor(weights, sums.device) for weights in grid.weights)
        output_device = sums.device if self.is_for_mask and not self.labels.instances else CPU
        slab_depth = max(1, _SLAB_VALUES // sums[:, 0].numel())
        bounds = pairwise([*grid.starts[0], padded.shape[1]])
        for slice_weights, (start, next_start) in zip(z, bounds, strict=True):
            for row_weights, column_weights in product(y, x):
                weights = slice_weights[:, None, None] * (row_weights[:, None] * column_weights)
                sums[:, :, *next(boxes)[1:]] += next(results).to(sums.device).mul_(weights)
            finished_depth = next_start - start
            rows = slice(
                max(image_box[0].start - start, 0), min(image_box[0].stop - start, finished_depth)
            )
            for slab in sums[:, rows, *image_box[1:]].split(slab_depth, dim=1):
                yield slab.to(output_device, torch.float32, copy=True)
            for channel in sums:
                channel[: depth - finished_depth] = channel[finished_depth:].clone()
                channel[depth - finished_depth :] = 0

    def sample_tile_logits(
        self, image: Tensor, prior: Tensor | None, max_count: int
    ) -> Iterator[Tensor]:
        """Yield the logits of single tiles, spread over the image."""
        padded, _ = self._pad_image(image, prior)
        return (
            tile.cpu()
            for tile in self._predict_tiles(padded, self._sample_tiles(padded, max_count))
        )

    def extract_features(self, image: Tensor, prior: Tensor | None, max_count: int) -> Tensor:
        """Return the first network's mean encoder features, for patches spread over the image."""
        padded, _ = self._pad_image(image, prior)
        rows = self._map_tile_batches(
            lambda inputs, _: self.networks[0].compute_embedding(inputs),
            padded,
            self._sample_tiles(padded, max_count),
        )
        return torch.stack(list(rows)).cpu()

    @property
    def _patch_shape(self) -> tuple[int, ...]:
        slices, rows, columns = get_patch_shape(self.plan)
        return (rows, slices, columns) if self.is_streamed_by_rows else (slices, rows, columns)

    @property
    def _batch_size(self) -> int:
        return max(1, _BATCH_VOXELS[self.device.torch_device.type] // math.prod(self.plan.patch))

    @property
    def _is_cpu_unet(self) -> bool:
        return self.device.torch_device.type == "cpu" and self.plan.network.builder is None

    @property
    def _is_checked(self) -> bool:
        return self.device.exact and self.device.precision != torch.float32

    @cached_property
    def _precision_check(self) -> PrecisionCheck:
        return PrecisionCheck(self.networks[0], self.labels)

    def _allocate_buffer(self, shape: tuple[int, ...]) -> Tensor:
        """Return zeros. A large buffer is float16, like nnU-Net's, and on the CPU if need be."""
        value_count = math.prod(shape)
        dtype = torch.float16 if value_count > _MAX_FLOAT32_BUFFER_VALUES else torch.float32
        device = self.device.torch_device
        if (
            device.type == "cuda"
            and 8 * value_count * dtype.itemsize > self.device.get_free_bytes()
        ):
            device = CPU
        return torch.zeros(shape, dtype=dtype, device=device)

    def _pad_image(self, image: Tensor, prior: Tensor | None) -> tuple[Tensor, list[slice]]:
        if prior is not None:  # one-hot encoded per tile, to save memory
            image = torch.cat([image, prior[None]])
        sizes = image.shape[1:]
        pad_sizes = [
            max(tile_size - size, 0)
            for tile_size, size in zip(self._patch_shape, sizes, strict=True)
        ]
        image_box = [
            slice(pad_size // 2, pad_size // 2 + size)
            for pad_size, size in zip(pad_sizes, sizes, strict=True)
        ]
        padding = [
            edge
            for pad_size in reversed(pad_sizes)
            for edge in (pad_size // 2, pad_size - pad_size // 2)
        ]
        return functional.pad(image, padding) if any(pad_sizes) else image, image_box

    def _make_grid(self, padded: Tensor) -> TileGrid:
        flips = [self.flip_axes] if self.flip_axes else list_flip_axes(self.plan)
        sizes, config = zip(padded.shape[1:], self._patch_shape, strict=True), self.plan.inference
        starts = [compute_tile_starts(*pair, config.overlap) for pair in sizes]
        return TileGrid(starts, self._patch_shape, flips, config.alternate_flips)

    def _sample_tiles(self, padded: Tensor, max_count: int) -> list[Tile]:
        tiles = self._make_grid(padded).list_tiles()
        order = torch.randperm(len(tiles), generator=torch.Generator().manual_seed(0))
        return [tiles[index] for index in sorted(order[:max_count].tolist())]

    def _extract_tiles(self, padded: Tensor, tiles: Sequence[Tile]) -> Tensor:
        crops = [padded[:, *tile.box] for tile in tiles]
        if self.plan.configuration == "3d_cascade_fullres":
            crops = [append_prior_channels(crop[:-1], crop[-1], self.labels) for crop in crops]
        inputs = upload_tensor(torch.stack(crops), self.device.torch_device)
        return self.device.move_tensor(inputs.view(*inputs.shape[:2], *self.plan.patch))

    def _map_tile_batches(
        self,
        process_batch: Callable[[Tensor, Sequence[Tile]], Tensor],
        padded: Tensor,
        tiles: Sequence[Tile],
    ) -> Iterator[Tensor]:
        """Yield each tile's result. An out-of-memory error halves the batch size."""
        batch_size = self._batch_size
        is_accelerated = self._is_cpu_unet and self.device.precision == torch.float32
        context = FastConvolutions if is_accelerated and has_onednn() else nullcontext

        def run_batch(batch: Sequence[Tile]) -> list[Tensor]:
            nonlocal batch_size
            results: list[Tensor] = []
            while part := batch[len(results) : len(results) + batch_size]:
                try:
                    with (
                        torch.no_grad(),
                        use_eval_mode(self.networks),
                        self.device.autocast(),
                        context(),
                    ):
                        results += process_batch(self._extract_tiles(padded, part), part)
                except torch.OutOfMemoryError:
                    if len(part) == 1:
                        raise
                    batch_size = len(part) // 2
            return results

        batches = list(batched(tiles, batch_size))
        worker_count = min(self.count_workers(), len(batches))
        for results in map_in_threads(run_batch, batches, worker_count):
            while results:  # each is freed before the next batch is allocated
                yield results.pop(0)

    def _predict_distinct_tiles(self, padded: Tensor, tiles: Sequence[Tile]) -> Iterator[Tensor]:
        """Yield each tile's logits. Tiles of only padding or clipped air are predicted once."""
        values = [_get_constant_value(padded[:, *tile.box]) for tile in tiles]
        common_value = mode([value for value in values if value] or [()])
        is_repeated = [value == common_value for value in values]
        if sum(is_repeated) < 2:
            yield from self._predict_tiles(padded, tiles)
            return
        first_tile = replace(tiles[is_repeated.index(True)], core=None)
        distinct = [tile for tile, flag in zip(tiles, is_repeated, strict=True) if not flag]
        results = self._predict_tiles(padded, [first_tile, *distinct])
        repeated_logits = next(results)
        for flag in is_repeated:
            yield repeated_logits.clone() if flag else next(results)

    def _predict_tiles(self, padded: Tensor, tiles: Sequence[Tile]) -> Iterator[Tensor]:
        def compute_checked_logits(inputs: Tensor, batch: Sequence[Tile]) -> Tensor:
            if self._precision_check.is_within_tolerance(inputs):
                return self._compute_mean_logits(inputs, batch)
            with torch.autocast(inputs.device.type, enabled=False):
                return self._compute_mean_logits(inputs, batch)

        compute_logits = compute_checked_logits if self._is_checked else self._compute_mean_logits
        return self._map_tile_batches(compute_logits, padded, tiles)

    def _compute_mean_logits(self, inputs: Tensor, tiles: Sequence[Tile]) -> Tensor:
        shape = (self.task.output_channels, *self._patch_shape)
        totals = torch.zeros((len(tiles), *shape), device=inputs.device)
        flips = [tile.flips for tile in tiles]
        for flip in dict.fromkeys(chain(*flips)):
            indices = [index for index in range(len(tiles)) if flip in flips[index]]
            if not indices:
                continue
            rows = slice(None) if len(indices) == len(tiles) else indices
            flipped = inputs[rows].flip([2 + axis for axis in flip]) if flip else inputs[rows]
            flipped = self.device.move_tensor(flipped)
            for network in self.networks:
                totals[rows] += self.task.unflip_logits(network(flipped)[0], flip).view(-1, *shape)
            for index in indices:
                core, is_first_of_several = (
                    tiles[index].core,
                    flip == flips[index][0] != flips[index][-1],
                )
                if core and is_first_of_several and self._is_empty(totals[index][:, *core]):
                    flips[index] = (flip,)
        for total, tile_flips in zip(totals, flips, strict=True):
            total /= len(tile_flips) * len(self.networks)
        return totals

    def _is_empty(self, logit_sums: Tensor) -> bool:
        """Return whether the networks' summed logits rule out foreground at every voxel."""
        highest = compute_foreground_logits(logit_sums, self.labels).max() / len(self.networks)
        return bool(highest < _MAX_EMPTY_LOGIT)


def _get_constant_value(crop: Tensor) -> tuple[float, ...] | None:
    """Return the value of each channel, or None if one is not constant."""
    first = crop[:, :1, :1, :1]
    # Most tiles are rejected by a sample of their voxels.
    is_constant = all((part == first).all() for part in (crop[:, ::7, ::7, ::7], crop))
    return tuple(first.flatten().tolist()) if is_constant else None
