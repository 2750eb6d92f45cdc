"""MixUp, with its random numbers made from a step's uniform draws."""

import math

import torch


def mix(first: torch.Tensor, second: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    """`share` of the first and the rest of the second: views, or labels as probabilities."""
    mixed = torch.lerp(second, first, share.to(first.dtype))
    return mixed.contiguous(memory_format=torch.channels_last) if mixed.ndim == 4 else mixed


def permutation(draws: torch.Tensor) -> torch.Tensor:
    return draws.argsort(stable=True)


def larger_beta_share(alpha: float, draws: torch.Tensor) -> torch.Tensor:
    """`max(b, 1 - b)` for `b ~ Beta(alpha, alpha)`, from two draws with no rejection. `alpha` exceeds 1/2."""
    radius = (1 - draws[0] ** (2 / (2 * alpha - 1))).sqrt()
    return (1 + radius * torch.cos(2 * math.pi * draws[1]).abs()) / 2
