"""The losses in plain PyTorch, with every guard: what the kernels are tested against."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.kernels.launch import accumulator

NORM_EPS = 1e-12


class PseudoLabels(NamedTuple):
    loss: Tensor
    """Over all rows, kept or not. The only field with a gradient."""
    mask: Tensor
    """Whether each row was kept (bool)."""
    labels: Tensor
    """The teacher's class for each row (int64)."""
    confidence: Tensor
    """The teacher's probability for that class."""


def cross_entropy(logits: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Tensor:
    logits = _widen(logits)
    losses = _row_losses(logits, target)
    if weight is not None:
        # 0 x NaN is NaN, forward and backward, so such rows are emptied first.
        emptied = (weight == 0) & ~losses.isfinite()
        logits = logits.masked_fill(emptied[:, None], 0)
        target = target.masked_fill(emptied[:, None] if target.ndim == 2 else emptied, 0)
        losses = _row_losses(logits, target).masked_fill(emptied, 0) * weight
    if not target.is_floating_point():
        invalid = (target < 0) | (target >= logits.shape[1])
        _refuse(invalid, f"target must hold labels from 0 to {logits.shape[1] - 1}")
    return _mean(losses)


def pseudo_label_loss(
    student: Tensor,
    teacher: Tensor,
    threshold: float | Tensor,
    *,
    temperature: float = 1.0,
    strict: bool = False,
    per_row: bool = False,
    weight: Tensor | None = None,
    soft: bool = False,
    label_temperature: float = 1.0,
    probabilities: bool = False,
    reduction: str = "mean",
) -> PseudoLabels:
    teacher = _widen(teacher.detach())
    mask, labels, confidence, fault = _select(teacher, threshold, temperature, strict, per_row, probabilities)
    factor = mask if weight is None else weight.detach().masked_fill(~mask, 0)
    target = labels
    if soft:
        target = _emptied(distribution(teacher, temperature * label_temperature, probabilities), factor)
    losses = _row_losses(_emptied(_widen(student), factor), target) * factor
    return PseudoLabels(_reduced(losses + fault, reduction), mask, labels, confidence)


def consistency_loss(
    student: Tensor,
    teacher: Tensor,
    mask: Tensor | None = None,
    *,
    kind: str = "mse",
    temperature: float = 1.0,
    probabilities: bool = False,
    reduction: str = "mean",
) -> Tensor:
    student, target = _widen(student), distribution(_widen(teacher.detach()), temperature, probabilities)
    if mask is not None:
        student, target = _emptied(student, mask), _emptied(target, mask)
    if kind == "mse":
        losses = (student.softmax(1) - target).square().mean(1)
    else:
        losses = _row_losses(student, target) + torch.xlogy(target, target).sum(1)
    return _reduced(losses if mask is None else losses * mask.detach(), reduction)


def head_pseudo_label_loss(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    threshold: float | Tensor,
    *,
    scale: float = 20.0,
    temperature: float = 1.0,
    strict: bool = False,
) -> PseudoLabels:
    teacher = _head(teacher_hidden.detach(), teacher_weight.detach(), scale)
    mask, labels, confidence, fault = _select(teacher, threshold, temperature, strict)
    student = _emptied(_head(_emptied(student_hidden, mask), student_weight, scale), mask)
    return PseudoLabels(_mean(_row_losses(student, labels) * mask + fault), mask, labels, confidence)


def discrepancy(a: Tensor, b: Tensor, p: int = 1) -> Tensor:
    difference = _widen(a).softmax(1) - _widen(b).softmax(1)
    return _mean(difference.abs() if p == 1 else difference.square())


def entropy(logits: Tensor) -> Tensor:
    log_probs = _widen(logits).log_softmax(1)
    return _mean(-(log_probs.exp() * log_probs.masked_fill(log_probs.isneginf(), 0)).sum(1))


def distribution(teacher: Tensor, temperature: float, probabilities: bool) -> Tensor:
    """Probabilities at a temperature of 1 are taken as they are, whatever their sum."""
    if temperature == 1:
        return teacher if probabilities else teacher.softmax(1)
    return ((teacher.log() if probabilities else teacher) / temperature).softmax(1)


def check_thresholds(thresholds: Tensor) -> None:
    if thresholds.is_cpu and not torch.compiler.is_compiling() and thresholds.numel():
        low, high = thresholds.aminmax()
        if not 0 <= low.item() <= high.item() <= 1:
            raise ValueError("threshold must lie between 0 and 1")


def _widen(values: Tensor) -> Tensor:
    return values.to(accumulator(values.dtype))


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(values.numel(), 1)


def _refuse(invalid: Tensor, message: str) -> None:
    """Raise where looking costs no sync and breaks no graph. Elsewhere the loss is NaN."""
    if invalid.is_cpu and not torch.compiler.is_compiling() and invalid.any():
        raise ValueError(message)


def _row_losses(logits: Tensor, target: Tensor) -> Tensor:
    log_probs = logits.log_softmax(1)
    if target.is_floating_point():
        return -(target * log_probs.masked_fill((target == 0) & log_probs.isneginf(), 0)).sum(1)
    labels = target.long().clamp(0, logits.shape[1] - 1)
    return -log_probs.gather(1, labels[:, None])[:, 0] * torch.where(labels == target, 1, torch.nan)


def _emptied(values: Tensor, factor: Tensor) -> Tensor:
    """With zeros in the rows that do not count, since 0 x NaN is NaN, forward and backward."""
    return values.masked_fill((factor == 0)[:, None], 0)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else _mean(losses)


def _head(hidden: Tensor, weight: Tensor, scale: float) -> Tensor:
    if not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type):
        with torch.autocast(hidden.device.type, enabled=False):
            return _head(hidden, weight, scale)
    return scale * (F.normalize(_widen(hidden), eps=NORM_EPS) @ _widen(weight).T)


def _select(
    teacher: Tensor,
    threshold: float | Tensor,
    temperature: float,
    strict: bool,
    per_row: bool = False,
    probabilities: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
    """The mask, labels and confidence, then 0, or NaN where a row met a threshold outside 0 to 1."""
    top, labels = teacher.max(1)
    if probabilities and temperature == 1:
        confidence = top.masked_fill(top.isinf(), torch.nan)
    else:
        gaps = teacher.log() - top.log()[:, None] if probabilities else teacher - top[:, None]
        confidence = (gaps / temperature).exp().sum(1).reciprocal()
    labels = labels.masked_fill(confidence.isnan(), 0)
    fault: Tensor | float = 0.0
    if isinstance(threshold, Tensor):
        check_thresholds(threshold)
        threshold = threshold.detach().to(teacher.dtype)
        threshold = threshold[labels] if threshold.ndim and not per_row else threshold
        fault = torch.where((threshold >= 0) & (threshold <= 1), 0, torch.nan)
    return confidence > threshold if strict else confidence >= threshold, labels, confidence, fault
