"""The tiles of a sliding window: their positions, blending weights and mirror passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

Flip = tuple[int, ...]
Box = tuple[slice, ...]

_SIGMA_FRACTION = 1 / 8  # of the patch, as in nnU-Net
_ALTERNATING_SIGMA_FRACTION = 1 / 4  # wider, so that neighbours are averaged and not just joined
_MIN_CORE_WEIGHT = 0.2  # along one axis


@dataclass(frozen=True)
class Tile:
    """A box of the padded image, and the passes whose mean is its logits.

    With a `core`, only the first pass runs unless it finds possible foreground in that part.
    """

    box: Box
    flips: tuple[Flip, ...]
    core: Box | None = None


class TileGrid:
    """The tiles at `starts` along each axis, in row-major order.

    With `may_alternate`, four or more tiles that all overlap by half get one of two `flips` each,
    in a checkerboard pattern.
    """

    def __init__(
        self,
        starts: Sequence[list[int]],
        patch: Sequence[int],
        flips: Sequence[Flip],
        may_alternate: bool,
    ) -> None:
        self.starts, self._patch, self._flips = starts, patch, tuple(flips)
        self._is_alternating = (
            may_alternate
            and len(flips) == 2
            and sum(len(offsets) > 1 for offsets in starts) >= 2
            and all(2 * offsets[-1] <= size for offsets, size in zip(starts, patch, strict=True))
        )
        fraction = _ALTERNATING_SIGMA_FRACTION if self._is_alternating else _SIGMA_FRACTION
        self.weights = [
            _compute_blending_weights(starts, tile_size, fraction * tile_size)
            for starts, tile_size in zip(self.starts, patch, strict=True)
        ]

    def list_tiles(self, with_cores: bool = False) -> list[Tile]:
        """A tile's core is where it has a large weight. The cores cover the image."""
        boxes = (
            [slice(start, start + tile_size) for start in starts]
            for starts, tile_size in zip(self.starts, self._patch, strict=True)
        )
        cores = (list(map(_find_core, weights)) for weights in self.weights)
        parities = map(sum, product(*(range(len(starts)) for starts in self.starts)))
        return [
            Tile(
                box,
                (self._flips[parity % 2],) if self._is_alternating else self._flips,
                core if with_cores else None,
            )
            for box, core, parity in zip(product(*boxes), product(*cores), parities, strict=True)
        ]


def _compute_blending_weights(starts: list[int], tile_size: int, sigma: float) -> Tensor:
    """Return each tile's Gaussian weights along one axis, scaled to sum to 1 at every voxel."""
    gaussian = torch.exp(-((torch.arange(tile_size) - tile_size // 2) / sigma).square() / 2)
    total = torch.zeros(starts[-1] + tile_size)
    for start in starts:
        total[start : start + tile_size] += gaussian
    return torch.stack([gaussian / total[start : start + tile_size] for start in starts])


def _find_core(weights: Tensor) -> slice:
    indices = (weights >= weights.max() * _MIN_CORE_WEIGHT).nonzero()
    return slice(int(indices[0]), int(indices[-1]) + 1)
