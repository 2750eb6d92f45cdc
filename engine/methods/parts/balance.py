"""Class-balanced sampling."""

import torch


def class_balanced(labels: torch.Tensor) -> torch.Tensor:
    """Weights under which each class is drawn equally often, and an image labelled -1 never."""
    counts = torch.bincount(labels + 1)
    return (labels >= 0).double() / counts[labels + 1]
