"""Fused losses with the signatures and results of `torch.nn.functional`'s."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.losses import class_cross_entropy
from fastecb.kernels.losses.checks import FLOATS, mixed_by_autocast
from fastecb.kernels.losses.maps import REDUCTIONS, as_map, row_shape

__all__ = ["cross_entropy"]

# Backward is handed `ignore_index` as a float.
_EXACT_AS_FLOAT = 2**53


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, in one launch forward and one backward."""
    if not (
        isinstance(input, Tensor)
        and uses_kernels(input)
        and size_average is None
        and reduce is None
        and reduction in REDUCTIONS
        and 0 <= label_smoothing <= 1
        and _is_served(input, target, weight, ignore_index)
    ):  # PyTorch computes it, or says what is wrong
        return F.cross_entropy(
            input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
        )
    logits = as_map(input)
    if target.is_floating_point():
        target = as_map(target)
    elif input.ndim > 4:
        target = target.flatten(1, -2)
    loss = class_cross_entropy.fused(
        logits, target, weight, int(ignore_index), float(label_smoothing), REDUCTIONS.index(reduction)
    )[0]
    if loss.ndim and input.ndim > 4:
        loss = loss.view(row_shape(input))
    return loss if loss.dtype == input.dtype or mixed_by_autocast(input, input) else loss.to(input.dtype)


def _is_served(logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> bool:
    def goes_with_logits(other: Tensor, shape: tuple[int, ...]) -> bool:
        is_alike = other.dtype == logits.dtype or mixed_by_autocast(other, logits)
        return is_alike and other.shape == shape and other.device == logits.device

    if logits.ndim < 2 or not logits.numel() or logits.dtype not in FLOATS or not isinstance(target, Tensor):
        return False
    if weight is not None and (weight.requires_grad or not goes_with_logits(weight, logits.shape[1:2])):
        return False
    if target.dtype != torch.int64:
        return -_EXACT_AS_FLOAT < ignore_index < 0 and goes_with_logits(target, logits.shape)
    is_placed = target.shape == row_shape(logits) and target.device == logits.device
    return is_placed and abs(ignore_index) < _EXACT_AS_FLOAT
