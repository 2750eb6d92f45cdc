"""Several branches as one encoder and one head, which predict the mean of their probabilities."""

import math
from typing import Any

import torch
from torch import nn

from fastecb.engine.runs.storage import Tensors, within


class Encoders(nn.ModuleList):
    def forward(self, views: torch.Tensor) -> torch.Tensor:
        return torch.cat([encoder(views) for encoder in self], 1)


class Heads(nn.ModuleList):
    def _with_their_columns(self, rows: torch.Tensor) -> list[tuple[Any, torch.Tensor]]:
        return list(zip(self, rows.chunk(len(self), 1), strict=True))

    def fc1(self, features: torch.Tensor) -> torch.Tensor:
        return torch.cat([head.fc1(own) for head, own in self._with_their_columns(features)], 1)

    def classify(self, hidden: torch.Tensor) -> torch.Tensor:
        each = [head.classify(own).log_softmax(1) for head, own in self._with_their_columns(hidden)]
        return torch.stack(each).logsumexp(0) - math.log(len(self))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.classify(self.fc1(features))


def members(deployed: str) -> list[str]:
    return deployed.split("+")


def as_deployed(state: Tensors, branches: list[str]) -> Tensors:
    """Those branches' weights under a model file's names. Several are numbered."""
    return {
        f"cnn{part}.{f'{number}.' * (len(branches) > 1)}{key}": value
        for number, branch in enumerate(branches)
        for part in ("", "_head")
        for key, value in within(state, f"{branch}{part}.").items()
    }
