"""Active learning: the image to label next is the most typical of each cluster that has no label yet."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.engine.teacher.clusters import k_means


def worth_labeling(labeled: Tensor, unlabeled: Tensor, count: int, seed: int = 0) -> Tensor:
    """Rows of `unlabeled`, those of the largest clusters first. Both hold features of target images."""
    features = F.normalize(torch.cat([labeled, unlabeled]))
    features = F.normalize(features - features.mean(0))
    centres, members = k_means(features, len(labeled) + count, seed)
    sizes = members.bincount(minlength=len(centres))
    sizes[members[: len(labeled)]] = 0
    features, members = features[len(labeled) :], members[len(labeled) :]

    typical_first = (features * centres[members]).sum(1).argsort(descending=True, stable=True)
    places = torch.arange(len(features))
    first_place = torch.full_like(sizes, len(features)).scatter_reduce(
        0, members[typical_first], places, "amin"
    )
    # Copies of one image can leave too few clusters, and then the next most typical fill the count.
    priority = torch.where(first_place[members[typical_first]] == places, sizes[members[typical_first]], -1)
    return typical_first[priority.argsort(descending=True, stable=True)[:count]]
