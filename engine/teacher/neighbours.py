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


def nearest(rows: Tensor, count: int, *, but_itself: bool = True) -> tuple[Tensor, Tensor]:
    """Each row's largest products with the rows, and their numbers. A lone row gets itself."""
    count = max(min(count, len(rows) - but_itself), 1)
    products = rows.new_empty((len(rows), count))
    numbers = torch.empty_like(products, dtype=torch.int64)
    for some, block in similarities(rows, rows):
        if but_itself:
            block.diagonal(some.start).fill_(-torch.inf)
        products[some], numbers[some] = block.topk(count)
    return products, numbers


class Edges:
    """A symmetric sparse matrix: each row is joined to its `neighbours` by its `weights`, and they to it."""

    def __init__(self, weights: Tensor, neighbours: Tensor, to_itself: float = 0.0) -> None:
        self._edges = list(zip(neighbours.T.contiguous(), weights.T[..., None], strict=True))
        self._to_itself = to_itself
        self.degrees = self @ weights.new_ones((len(weights), 1))

    def __matmul__(self, values: Tensor) -> Tensor:
        total = self._to_itself * values
        for ends, weights in self._edges:
            total.addcmul_(weights, values.index_select(0, ends)).index_add_(0, ends, weights * values)
        return total


class Graph(Edges):
    """Each image joined to its nearest others by their cosine cubed."""

    def __init__(self, features: Tensor) -> None:
        cosines, neighbours = nearest(features, NEIGHBOURS)
        # An image that is like no other keeps its own value, through a faint edge to itself.
        super().__init__(cosines.clamp(min=0) ** 3, neighbours, to_itself=1e-12)

    def spread(self, values: Tensor, held: int = 0) -> Tensor:
        """Label propagation: each row moved towards its neighbours', but for the first `held`."""
        spread = values
        for _ in range(SPREAD_ROUNDS):
            spread = (self @ spread / self.degrees).lerp_(values, 1 - FROM_NEIGHBOURS)
            spread[:held] = values[:held]
        return spread
