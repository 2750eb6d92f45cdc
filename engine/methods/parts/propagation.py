"""GSDE's two second opinions on the target's classes, in memory that grows linearly with the images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.engine.teacher.neighbours import Edges, nearest

NEIGHBOURS, EDGES, SPREAD, FLOOR = 5, 20, 0.75, 1e-8
ROUNDS = 130  # SPREAD to this power is below float64's rounding.


def neighbours_vote(features: Tensor, probabilities: Tensor) -> Tensor:
    return probabilities[nearest(features, NEIGHBOURS)[1]].mean(1)


def propagated(source: Tensor, labels: Tensor, target: Tensor) -> Tensor:
    """The source's one-hot `labels`, spread over the graph of both domains' nearest features."""
    weights, ends = nearest(F.normalize(torch.cat([source, target]).double()), EDGES, but_itself=False)
    own = torch.arange(len(ends), device=ends.device)[:, None]
    edges = Edges(weights.masked_fill(ends == own, 0), ends)
    scale = (edges.degrees + FLOOR).rsqrt()
    solved = given = torch.cat([F.pad(labels.double(), (0, 0, 0, len(target))), torch.ones_like(scale)], 1)
    for _ in range(ROUNDS):
        solved = given + SPREAD * scale * (edges @ (scale * solved))
    # The authors add FLOOR to every entry of the matrix, a change of rank one.
    spread, response = solved[:, :-1], solved[:, -1:]
    spread = (spread - response * FLOOR * spread.sum(0) / (1 + FLOOR * response.sum()))[len(source) :]
    spread = spread - spread.amin(1, keepdim=True).clamp_max(0)
    return F.normalize(spread, 1, eps=torch.finfo(spread.dtype).tiny).to(target.dtype)
