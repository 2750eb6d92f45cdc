"""Logistic regression on frozen features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LOGIT_SCALE = 20.0
PENALTY = 0.01
ITERATIONS = 40


class Labeled(NamedTuple):
    features: Tensor
    labels: Tensor


class Probe:
    """Fitted to groups of labelled features, each of which weighs the same whatever its size."""

    def __init__(self, groups: Sequence[Labeled], classes: int) -> None:
        groups = [group for group in groups if len(group.labels)]
        like = groups[0].features
        self._weight = like.new_zeros((classes, like.shape[1]), requires_grad=True)
        search = torch.optim.LBFGS(
            [self._weight], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            search.zero_grad()
            fit = sum(F.cross_entropy(self._logits(features), labels) for features, labels in groups)
            total = fit / len(groups) + PENALTY * self._weight.square().sum()
            total.backward()
            return total.detach()

        search.step(loss)
        self._weight = self._weight.detach()

    def _logits(self, features: Tensor) -> Tensor:
        return LOGIT_SCALE * (features @ self._weight.T)

    def __call__(self, features: Tensor) -> Tensor:
        """Each class's probability."""
        return self._logits(features).softmax(1)
