"""Nearest neighbours by cosine, and the graph that they make, in memory that grows linearly."""

from collections.abc import Iterator

import torch
from torch import Tensor

NEIGHBOURS = 10
# Similarities held at once.
BLOCK_ENTRIES = 2**25
SPREAD_ROUNDS = 10
FROM_NEIGHBOURS = 0.8


def similarities(queries: Tensor, references: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some of the queries' rows at a time, with their cosines to every reference. All have length 1."""
    height = max(1, BLOCK_ENTRIES // len(references))
    for start in range(0, len(queries), height):
        rows = slice(start, start + height)
        yield rows, queries[rows] @ references.T


class Graph:
    """Each image joined to its nearest others by their cosine cubed, both ways, with rows that sum to 1."""

    def __init__(self, features: Tensor) -> None:
        count, kept = len(features), min(NEIGHBOURS, len(features) - 1)
        cosines = features.new_empty((count, kept))
        nearest = torch.empty_like(cosines, dtype=torch.int64)
        for rows, block in similarities(features, features):
            block.diagonal(rows.start).fill_(-torch.inf)
            cosines[rows], nearest[rows] = block.topk(kept)
        self._nearest, self._weights = nearest.T.contiguous(), (cosines.clamp(min=0) ** 3).T[..., None]
        self._totals = self._summed(features.new_ones((count, 1)))

    def _summed(self, values: Tensor) -> Tensor:
        # An image that is like no other keeps its own value, through this faint edge to itself.
        total = 1e-12 * values
        for nearest, weights in zip(self._nearest, self._weights, strict=True):
            total.addcmul_(weights, values.index_select(0, nearest)).index_add_(0, nearest, weights * values)
        return total

    def spread(self, values: Tensor, held: int = 0) -> Tensor:
        """Each row moved towards its neighbours', but for the first `held`."""
        spread = values
        for _ in range(SPREAD_ROUNDS):
            spread = (self._summed(spread) / self._totals).lerp_(values, 1 - FROM_NEIGHBOURS)
            spread[:held] = values[:held]
        return spread
