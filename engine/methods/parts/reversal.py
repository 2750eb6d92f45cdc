"""The gradient reversal layer, which lets one backward pass serve both sides of a minimax game."""

import torch


def reverse_gradient(values: torch.Tensor, strength: float | torch.Tensor = 1.0) -> torch.Tensor:
    """`values` unchanged, with the gradient multiplied by `-strength` on its way back."""
    constant = values.detach()
    return constant - strength * (values - constant)
