"""k-means, and how well predicted classes agree with its clusters.

scikit-learn has both, but training must run without it, and on a GPU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.engine.teacher.neighbours import similarities

ROUNDS = 25
# k-means finds a local optimum, so a score is the mean over several.
STARTS = 3
SHUFFLES = 4


def k_means(features: Tensor, count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Of rows of length 1, by cosine: the centres, and each row's cluster."""
    centres = _scattered_rows(features, min(count, len(features)), torch.Generator().manual_seed(seed))
    members = _nearest_centre(features, centres)
    for _ in range(ROUNDS):
        sums = torch.zeros_like(centres).index_add_(0, members, features)
        centres = torch.where(sums.any(1, keepdim=True), F.normalize(sums), centres)
        earlier, members = members, _nearest_centre(features, centres)
        if torch.equal(earlier, members):
            break
    return centres, members


def _scattered_rows(features: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """k-means++: each is drawn by its squared distance from those before it."""
    distances, rows = features.new_full((len(features),), 2.0), []
    for point in torch.rand(count, generator=generator, dtype=torch.float64).tolist():
        totals = distances.double().cumsum(0)
        rows.append(min(int(torch.searchsorted(totals, point * totals[-1])), len(features) - 1))
        distances = distances.minimum((1 - features @ features[rows[-1]]).clamp(min=0))
    return features[rows]


def _nearest_centre(features: Tensor, centres: Tensor) -> Tensor:
    return torch.cat([block.argmax(1) for _, block in similarities(features, centres)])


def entropy(shares: Tensor) -> Tensor:
    """Of each row, in nats."""
    return torch.special.entr(shares).sum(-1)


def _label_entropy(labels: Tensor) -> float:
    return float(entropy(labels.unique(return_counts=True)[1].double() / len(labels)))


def adjusted_mutual_information(first: Tensor, second: Tensor) -> float:
    """1 for the same grouping, and about 0 for chance, whose level is found by shuffling."""
    first, second = first.cpu(), second.cpu()
    apart, width = _label_entropy(first) + _label_entropy(second), int(second.max()) + 1

    def shared(other: Tensor) -> float:
        return apart - _label_entropy(first * width + other)

    generator = torch.Generator().manual_seed(0)
    shuffled = (second[torch.randperm(len(second), generator=generator)] for _ in range(SHUFFLES))
    chance = sum(map(shared, shuffled)) / SHUFFLES
    room = apart / 2 - chance
    return (shared(second) - chance) / room if room > 1e-9 else 0.0


class Clusters:
    """Several clusterings of the same features."""

    def __init__(self, features: Tensor, count: int) -> None:
        features = F.normalize(features - features.mean(0))
        self._clusterings = [k_means(features, count, seed)[1] for seed in range(STARTS)]

    def agreement(self, predicted: Tensor) -> float:
        return sum(adjusted_mutual_information(predicted, found) for found in self._clusterings) / STARTS
