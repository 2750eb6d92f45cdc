"""How like the labelled images an image is, to tell those of no known class."""

import torch
from torch import Tensor

from fastecb.engine.teacher.neighbours import similarities
from fastecb.engine.teacher.probe import Labeled

NEAREST = 3


def _nearness(cosines: Tensor) -> Tensor:
    return cosines.topk(min(NEAREST, cosines.shape[1])).values.mean(1)


def familiarity(features: Tensor, predicted: Tensor, known: Labeled) -> Tensor:
    """Two columns: the mean cosine to the nearest known images, and the same without its predicted class.

    The second is what the image would score if its class were unknown, across this same shift.
    """
    parts = []
    for rows, block in similarities(features, known.features):
        others = block.masked_fill(predicted[rows, None] == known.labels, -1)
        parts.append(torch.stack([_nearness(block), _nearness(others)], 1))
    return torch.cat(parts)
