"""Find which structures lie inside others, from the voxel counts of their intersections."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations, product
from typing import Self

# Of a structure's voxels. Contours that share a border are rasterised to slightly different voxels.
OVERLAP_TOLERANCE = 0.01

Pair = tuple[int, int]  # the indices of an inner and an outer structure


@dataclass(frozen=True)
class Intersections:
    """The number of voxels that each two structures of one label share, by their indices."""

    counts: Counter[Pair]

    @classmethod
    def from_combinations(cls, voxel_counts: Mapping[frozenset[int], int]) -> Self:
        counts: Counter[Pair] = Counter()
        for indices, voxel_count in voxel_counts.items():
            counts.update(dict.fromkeys(product(indices, indices), voxel_count))
        return cls(counts)

    def get_size(self, index: int) -> int:
        return self.counts[index, index]

    def is_inside(self, inner: int, outer: int) -> bool:
        return self.counts[inner, outer] >= (1 - OVERLAP_TOLERANCE) * self.get_size(inner)

    def list_overlaps(self) -> list[Pair]:
        """Return each pair that shares voxels, with the smaller structure first."""
        return [
            (first, second)
            for first, second in sorted(self.counts)
            if (self.get_size(first), second) < (self.get_size(second), first)
        ]


def find_nested_pairs(labels: Collection[Intersections]) -> set[Pair]:
    """Return the pairs that are nested in most labels where they overlap, transitively closed."""
    votes: Counter[Pair] = Counter()
    for label in labels:
        for pair in label.counts:
            votes[pair] += label.is_inside(*pair)
    pairs = {
        (inner, outer)
        for inner, outer in list(votes)
        if votes[inner, outer] and (votes[inner, outer], inner) > (votes[outer, inner], outer)
    }
    for middle in {outer for _, outer in pairs}:
        inners = [inner for inner, outer in pairs if outer == middle]
        outers = [outer for inner, outer in pairs if inner == middle]
        pairs.update(pair for pair in product(inners, outers) if pair[0] != pair[1])
    return pairs


def find_conflicts(
    label: Intersections, nested: Collection[Pair], annotated: Collection[int]
) -> Iterator[tuple[Pair, bool]]:
    """Yield each pair that `nested` cannot represent, and whether it is within the tolerance."""
    for inner, outer in label.list_overlaps():
        if not any(pair in nested for pair in permutations((inner, outer))):
            is_small = label.counts[inner, outer] <= OVERLAP_TOLERANCE * label.get_size(inner)
            yield (inner, outer), is_small
    for inner, outer in sorted(nested):
        if outer in annotated and label.counts[inner, outer] < label.get_size(inner):
            yield (inner, outer), label.is_inside(inner, outer)
