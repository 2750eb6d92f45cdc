"""The losses' argument checks. None of them reads a tensor's values."""

import math
from numbers import Real

import torch
from torch import Tensor

from fastecb.kernels.launch import accumulator
from fastecb.kernels.losses.maps import REDUCTIONS, row_shape

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LABELS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_NUMBERS = (float, int, Real)  # The last takes in NumPy's, and is slow to ask.


def check_matrix(name: str, matrix: Tensor, *, or_map: bool = False) -> None:
    if not isinstance(matrix, Tensor) or matrix.dtype not in FLOATS:
        _check_tensor(name, matrix)
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {matrix.dtype}")
    shape = matrix.shape
    if (len(shape) < 2 if or_map else len(shape) != 2) or shape[1] == 0:
        count = "at least two" if or_map else "two"
        raise ValueError(f"{name} must have {count} dimensions and a class, not shape {tuple(shape)}")


def check_teaching(
    student: Tensor, teacher: Tensor, temperature: float, probabilities: bool, reduction: str
) -> None:
    check_matrix("student", student, or_map=True)
    (_check_factor if probabilities else check_partner)("teacher", teacher, student.shape, "student", student)
    check_positive("temperature", temperature)
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def check_partner(name: str, tensor: Tensor, shape: tuple[int, ...], lead_name: str, lead: Tensor) -> None:
    """`tensor` has `shape`, and the device and dtype of `lead`. Autocast mixes dtypes, so it may differ."""
    _check_place(name, tensor, shape, lead_name, lead)
    if tensor.dtype != lead.dtype and not mixed_by_autocast(tensor, lead):
        raise TypeError(f"{name} is {tensor.dtype}, but {lead_name} is {lead.dtype}")


def check_target(target: Tensor, logits: Tensor) -> None:
    _check_tensor("target", target)
    if target.dtype in _LABELS:
        _check_place("target", target, (logits.shape[0],), "logits", logits)
    elif target.ndim == 1:
        raise TypeError(f"target must be integer labels or rows of probabilities, not 1-d {target.dtype}")
    else:
        _check_factor("target", target, logits.shape, "logits", logits)


def check_row_weight(name: str, weight: Tensor, lead_name: str, lead: Tensor) -> None:
    _check_tensor(name, weight)
    check = _check_place if weight.dtype == torch.bool else _check_factor
    check(name, weight, row_shape(lead), lead_name, lead)


def check_threshold(threshold: float | Tensor, shape: tuple[int, ...], lead_name: str, lead: Tensor) -> None:
    """`shape` is that of a tensor with more than one."""
    if type(threshold) is not float and isinstance(threshold, Tensor):
        _check_place("threshold", threshold, shape if threshold.ndim else (), lead_name, lead)
        if threshold.dtype not in FLOATS:
            raise TypeError(f"threshold must be a floating-point tensor, not {threshold.dtype}")
    elif not isinstance(threshold, _NUMBERS):
        raise TypeError(f"threshold must be a float or a tensor, not {type(threshold).__name__}")
    elif not 0 <= threshold <= 1:
        raise ValueError(f"threshold must lie between 0 and 1, not {threshold}")


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, _NUMBERS):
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


def _check_factor(name: str, factor: Tensor, shape: tuple[int, ...], lead_name: str, lead: Tensor) -> None:
    """Probabilities and weights may be float32 beside half-precision logits."""
    _check_tensor(name, factor)
    check = _check_place if factor.dtype == accumulator(lead.dtype) else check_partner
    check(name, factor, shape, lead_name, lead)


def mixed_by_autocast(tensor: Tensor, lead: Tensor) -> bool:
    castable = tensor.dtype in FLOATS[:3] and lead.dtype in FLOATS[:3]
    return castable and not lead.is_meta and torch.is_autocast_enabled(lead.device.type)
