"""The losses' argument checks. None of them reads a tensor's values."""

import math

import torch
from torch import Tensor

from fastecb.kernels.launch import accumulator

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LABELS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_matrix(name: str, matrix: Tensor) -> None:
    _check_tensor(name, matrix)
    if matrix.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {matrix.dtype}")
    shape = matrix.shape
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"{name} must have two dimensions and at least one column, not shape {tuple(shape)}")


def check_partner(name: str, tensor: Tensor, shape: tuple[int, ...], lead_name: str, lead: Tensor) -> None:
    """`tensor` has `shape`, and the device and dtype of `lead`. Autocast mixes dtypes, so it may differ."""
    _check_place(name, tensor, shape, lead_name, lead)
    if tensor.dtype != lead.dtype and not _mixed_by_autocast(tensor, lead):
        raise TypeError(f"{name} is {tensor.dtype}, but {lead_name} is {lead.dtype}")


def check_target(target: Tensor, logits: Tensor) -> None:
    _check_tensor("target", target)
    if target.dtype in _LABELS:
        _check_place("target", target, logits.shape[:1], "logits", logits)
    elif target.ndim == 1:
        raise TypeError(f"target must be integer labels or rows of probabilities, not 1-d {target.dtype}")
    else:
        _check_factor("target", target, logits.shape, logits)


def check_row_weight(weight: Tensor, logits: Tensor) -> None:
    _check_tensor("weight", weight)
    if weight.dtype == torch.bool:
        _check_place("weight", weight, logits.shape[:1], "logits", logits)
    else:
        _check_factor("weight", weight, logits.shape[:1], logits)


def check_threshold(threshold: float | Tensor, classes: int, lead_name: str, lead: Tensor) -> None:
    if isinstance(threshold, int | float):
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must lie between 0 and 1, not {threshold}")
        return
    if not isinstance(threshold, Tensor):
        raise TypeError(f"threshold must be a float or a tensor, not {type(threshold).__name__}")
    _check_place("threshold", threshold, (classes,) if threshold.ndim else (), lead_name, lead)
    if threshold.dtype not in _FLOATS:
        raise TypeError(f"threshold must be a floating-point tensor, not {threshold.dtype}")


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a float, not {type(value).__name__}")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")


def _check_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def _check_place(name: str, tensor: Tensor, shape: tuple[int, ...], lead_name: str, lead: Tensor) -> None:
    _check_tensor(name, tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != lead.device:
        raise ValueError(f"{name} is on {tensor.device}, but {lead_name} is on {lead.device}")


def _check_factor(name: str, factor: Tensor, shape: tuple[int, ...], logits: Tensor) -> None:
    """Probabilities and weights may be float32 beside half-precision logits."""
    if factor.dtype == accumulator(logits.dtype):
        _check_place(name, factor, shape, "logits", logits)
    else:
        check_partner(name, factor, shape, "logits", logits)


def _mixed_by_autocast(tensor: Tensor, lead: Tensor) -> bool:
    castable = tensor.dtype in _FLOATS[:3] and lead.dtype in _FLOATS[:3]
    return castable and not lead.is_meta and torch.is_autocast_enabled(lead.device.type)
