"""GSDE's two second opinions on the target's classes, in memory that grows linearly with the images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.engine.teacher.neighbours import similarities

NEIGHBOURS, EDGES, SPREAD, FLOOR = 5, 20, 0.75, 1e-8
ROUNDS = 130  # SPREAD to this power is below float64's rounding.


def _nearest(rows: Tensor, count: int, *, but_itself: bool) -> tuple[Tensor, Tensor]:
    found = []
    for some, block in similarities(rows, rows):
        if but_itself:
            block.diagonal(some.start).fill_(-torch.inf)
        found.append(block.topk(max(min(count, len(rows) - but_itself), 1)))
    return torch.cat([values for values, _ in found]), torch.cat([indices for _, indices in found])


def neighbours_vote(features: Tensor, probabilities: Tensor) -> Tensor:
    return probabilities[_nearest(features, NEIGHBOURS, but_itself=True)[1]].mean(1)


def propagated(source: Tensor, labels: Tensor, target: Tensor) -> Tensor:
    """The source's one-hot `labels`, spread over the graph of both domains' nearest features."""
    weights, nearest = _nearest(F.normalize(torch.cat([source, target]).double()), EDGES, but_itself=False)
    own = torch.arange(len(nearest), device=nearest.device)[:, None]
    edges = list(zip(nearest.T, weights.masked_fill(nearest == own, 0).T[..., None], strict=True))

    def over_edges(values: Tensor) -> Tensor:
        total = torch.zeros_like(values)
        for ends, weight in edges:
            total.addcmul_(weight, values[ends]).index_add_(0, ends, weight * values)
        return total

    ones = torch.ones_like(weights[:, :1])
    scale = (over_edges(ones) + FLOOR).rsqrt()
    solved = given = torch.cat([F.pad(labels.double(), (0, 0, 0, len(target))), ones], 1)
    for _ in range(ROUNDS):
        solved = given + SPREAD * scale * over_edges(scale * solved)
    # The authors add FLOOR to every entry of the matrix, a change of rank one.
    spread, response = solved[:, :-1], solved[:, -1:]
    spread = (spread - response * FLOOR * spread.sum(0) / (1 + FLOOR * response.sum()))[len(source) :]
    spread = spread - spread.amin(1, keepdim=True).clamp_max(0)
    return F.normalize(spread, 1, eps=torch.finfo(spread.dtype).tiny).to(target.dtype)
