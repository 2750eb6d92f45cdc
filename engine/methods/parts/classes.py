"""Rows by class, with shapes that do not depend on the labels. A label of -1 is no class."""

import torch


def one_hot(labels: torch.Tensor, classes: int, like: torch.Tensor) -> torch.Tensor:
    return (labels[:, None] == torch.arange(classes, device=labels.device)).to(like.dtype)


def class_means(rows: torch.Tensor, labels: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class's mean row, or zeros, and a column of whether it has any."""
    members = one_hot(labels, classes, rows).T
    counts = members.sum(1, keepdim=True)
    return members @ rows / counts.clamp_min(1), counts > 0
