"""Predicting whole scans with the reference model."""

import hashlib
import math
import threading
from collections.abc import Sequence
from itertools import batched, product
from weakref import WeakKeyDictionary

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.networks.build import Weights
from siteadapt.planner.preprocessing.spatial_transform import SpatialTransform
from siteadapt.planner.preprocessing.volumes import Volume
from siteadapt.planner.reference.encoders import ENCODERS, TOKEN_SIDE, Encoder, load_encoder
from siteadapt.planner.reference.reference import Reference, StackGeometry, build_head
from siteadapt.planner.reference.stacks import make_stack
from siteadapt.planner.reference.views import MAX_VIEW_SIDE
from siteadapt.planner.reference.weights_file import PRETRAINED_ENCODER
from siteadapt.planner.runtime.device import Device

_MAX_TILE_TOKENS = 20  # along a side; attention is quadratic in a tile's area
_BATCH_SIZES = {"cpu": 4, "cuda": 64}
_TOKEN_CACHE_BYTES = 2**28
_TYPICAL_SLICE_COUNT = 16

# Teaching, blending and validating all encode the same scans.
_token_caches: WeakKeyDictionary[Encoder, LRUCache[object, Tensor]] = WeakKeyDictionary()
_token_cache_lock = threading.Lock()


class ReferencePredictor:
    """Predicts (channel, slice, row, column) logits on a coarse grid that covers the U-Net's.

    It uses the validating head of `reference`, unless another `head` is given.
    """

    def __init__(
        self, reference: Reference, labels: Labels, device: Device, head: Weights | None = None
    ) -> None:
        self._geometry, self._device = reference.geometry, device
        self._encoder = load_encoder(reference.find_encoder_path(), device.torch_device)
        assert self._encoder.name == reference.encoder
        with torch.random.fork_rng(devices=[]):
            self._head = build_head(reference.encoder, reference.geometry, labels)
        self._head.load_state_dict(head or reference.head)
        device.move_module(self._head.eval())

    def predict_scan(self, image: Scan, transform: SpatialTransform) -> Tensor:
        """Return the logits of a conformed `image`."""
        stack, spacing = make_stack(image, transform, self._geometry)
        return self._predict_logits(stack, spacing.numpy())

    def predict_stack(self, stack: Volume) -> Tensor:
        return self._predict_logits(stack.read_image(), stack.spacing)

    def _predict_logits(self, stack: Tensor, spacing: Array) -> Tensor:
        indices = _select_slices(stack.shape[1], spacing, self._geometry)
        tokens = self._encode_slices(stack[:, indices].transpose(0, 1).contiguous())
        with torch.no_grad():
            logits = self._head(tokens.to(self._device.torch_device, torch.float32))[0].cpu()
        position = np.interp(range(stack.shape[1]), indices, range(len(indices)))
        weight = torch.from_numpy(position % 1).float().view(-1, 1, 1, 1)
        low, high = np.floor(position).astype(int), np.ceil(position).astype(int)
        return torch.lerp(logits[low], logits[high], weight).transpose(0, 1).contiguous()

    def _encode_slices(self, slices: Tensor) -> Tensor:
        key = hashlib.sha256(slices.numpy().data).digest(), slices.shape, self._device.precision
        with _token_cache_lock:
            cache = _token_caches.setdefault(
                self._encoder, LRUCache(_TOKEN_CACHE_BYTES, lambda tensor: tensor.nbytes)
            )
            tokens = cache.get(key)
        if tokens is None:
            tokens = _encode_tiles(self._encoder, slices.expand(-1, 3, -1, -1), self._device)
            if tokens.nbytes <= _TOKEN_CACHE_BYTES:
                with _token_cache_lock:
                    cache[key] = tokens
        return tokens


def compute_stack_work(stack: Volume, encoder: str, geometry: StackGeometry) -> float:
    """Return the work of encoding `stack`, in the unit of `planning.budget`."""
    slice_count = len(_select_slices(stack.shape[0], stack.spacing, geometry))
    token_count = slice_count * math.prod(stack.shape[1:]) / TOKEN_SIDE**2
    return token_count * ENCODERS[encoder].work_per_token


def estimate_encoding_work(reference: Reference | None, is_volumetric: bool) -> float:
    """Return `compute_stack_work` for a typical scan, also before a reference is fitted."""
    side = reference.geometry.side if reference else MAX_VIEW_SIDE
    encoder = ENCODERS[reference.encoder if reference else PRETRAINED_ENCODER]
    slice_count = _TYPICAL_SLICE_COUNT if is_volumetric else 1
    return slice_count * (side / TOKEN_SIDE) ** 2 * encoder.work_per_token


def encode_views(encoder: Encoder, views: Sequence[Tensor], device: Device) -> Tensor:
    """Return the tokens of equally large `views`, as float16 on the CPU."""
    results = []
    for batch in batched(views, _BATCH_SIZES[device.torch_device.type]):
        with torch.no_grad(), device.autocast():
            tokens = encoder(torch.stack(batch).to(device.torch_device))
        results.append(tokens.to("cpu", torch.float16, memory_format=torch.channels_last))
    return torch.cat(results)


def _select_slices(depth: int, spacing: Array, geometry: StackGeometry) -> list[int]:
    """Return evenly spaced slice indices, the first and the last included."""
    step = max(1, round(geometry.slice_spacing / spacing[0]))
    return np.linspace(0, depth - 1, math.ceil((depth - 1) / step) + 1).round().astype(int).tolist()


def _encode_tiles(encoder: Encoder, slices: Tensor, device: Device) -> Tensor:
    grid = [side // TOKEN_SIDE for side in slices.shape[2:]]
    tokens = torch.empty(len(slices), *grid, encoder.channel_count, dtype=torch.float16)
    tokens = tokens.permute(0, 3, 1, 2)
    parts = (np.array_split(range(size), math.ceil(size / _MAX_TILE_TOKENS)) for size in grid)
    for tile in product(*parts):
        rows, columns = (slice(part[0], part[-1] + 1) for part in tile)
        top, bottom, left, right = (
            TOKEN_SIDE * edge for edge in (rows.start, rows.stop, columns.start, columns.stop)
        )
        views = list(slices[..., top:bottom, left:right])
        tokens[..., rows, columns] = encode_views(encoder, views, device)
    return tokens
