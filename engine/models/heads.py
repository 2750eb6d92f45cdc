"""The classifier on top of an encoder's features."""

import torch
import torch.nn.functional as F
from torch import nn

HIDDEN_WIDTH = 512
LOGIT_SCALE = 20.0


class Head(nn.Module):
    scale = LOGIT_SCALE

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(features, HIDDEN_WIDTH)
        self.fc2 = nn.Linear(HIDDEN_WIDTH, classes, bias=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.classify(self.fc1(features))

    def classify(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.embed(hidden)) * self.scale

    def embed(self, hidden: torch.Tensor) -> torch.Tensor:
        """The unit vectors that the class prototypes read."""
        return F.normalize(hidden)
