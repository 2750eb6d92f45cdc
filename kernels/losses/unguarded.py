"""The losses on a CPU, in no more operations than a trainer would write.

The references guard every row against NaN and infinity, at up to three times the cost. Here any such row
shows in the result, which is free to read on a CPU. A function then returns None, and the reference runs.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.reference import PseudoLabels, check_thresholds, distribution

_NO_LABEL = -(2**63)


def serves(first: Tensor, *others: Tensor) -> bool:
    """Whether these checked inputs are on a CPU, with some rows and one full-precision dtype."""
    return (
        first.is_cpu
        and first.dtype in (torch.float32, torch.float64)
        and all(other.dtype is first.dtype for other in others)
        and first.numel() > 0
        and not (is_compiling() or uses_kernels(first))
    )


def _reduced(losses: Tensor, factor: Tensor | None, reduction: str) -> Tensor | None:
    if factor is None:
        loss = losses.mean() if reduction == "mean" else losses.sum()
    elif reduction == "mean" and losses.ndim == 1:  # A dot product has the cheapest backward.
        is_cast = factor.dtype is torch.bool and losses.dtype is torch.get_default_dtype()
        loss = losses.dot((factor if is_cast else factor.to(losses.dtype)) / len(losses))
    else:
        return _reduced(losses * factor, None, reduction)
    return None if not math.isfinite(loss.item()) else losses if reduction == "none" else loss


def cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None) -> Tensor | None:
    if target.dtype is not torch.int64 and target.dtype is not logits.dtype:
        return None
    try:
        if weight is None and target.ndim == 1:
            return F.cross_entropy(logits, target, ignore_index=_NO_LABEL)
        losses = F.cross_entropy(logits, target, ignore_index=_NO_LABEL, reduction="none")
    except IndexError:  # a label outside the classes, which a row of weight 0 may have
        return None
    return _reduced(losses, weight, "mean")


def pseudo_label_loss(
    student: Tensor, teacher: Tensor, threshold: float | Tensor, temperature: float, strict: bool,
    per_row: bool = False, weight: Tensor | None = None, soft: bool = False, label_temperature: float = 1.0,
    probabilities: bool = False, reduction: str = "mean",
) -> PseudoLabels | None:  # fmt: skip
    teacher = teacher.detach() if teacher.requires_grad else teacher
    target = distribution(teacher, temperature, probabilities)
    confidence, labels = target.max(1)
    if soft and label_temperature != 1:
        del target  # so that the next takes its memory
        target = distribution(teacher, temperature * label_temperature, probabilities)
    if probabilities and not math.isfinite(confidence.sum().item()):
        return None
    if isinstance(threshold, Tensor):
        check_thresholds(threshold)
        threshold = threshold.to(confidence.dtype)
        threshold = threshold[labels] if threshold.ndim and not per_row else threshold
    mask = confidence.gt(threshold) if strict else confidence.ge(threshold)
    losses = F.cross_entropy(student, target if soft else labels, reduction="none")
    loss = _reduced(losses, mask if weight is None else mask * weight, reduction)
    return None if loss is None else PseudoLabels(loss, mask, labels, confidence)


def head_pseudo_label_loss(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor,
    threshold: float | Tensor, scale: float, temperature: float, strict: bool,
) -> PseudoLabels | None:  # fmt: skip
    student = F.linear(F.normalize(hidden), weight) * scale
    if student.dtype is not hidden.dtype:  # autocast
        return None
    teacher = F.linear(F.normalize(teacher_hidden), teacher_weight).detach().mul_(scale)
    return pseudo_label_loss(student, teacher, threshold, temperature, strict)


def consistency_loss(
    student: Tensor, teacher: Tensor, mask: Tensor | None, kind: str, temperature: float,
    probabilities: bool, reduction: str,
) -> Tensor | None:  # fmt: skip
    teacher = teacher.detach() if teacher.requires_grad else teacher
    if kind == "kl" and not probabilities:
        log_target = (teacher if temperature == 1 else teacher / temperature).log_softmax(1)
        return _reduced((log_target.exp() * (log_target - student.log_softmax(1))).sum(1), mask, reduction)
    target = distribution(teacher, temperature, probabilities)
    if kind == "kl":
        return _reduced(F.kl_div(student.log_softmax(1), target, reduction="none").sum(1), mask, reduction)
    if mask is None and reduction == "mean":
        return torch.ops.aten.mse_loss.default(student.softmax(1), target)
    return _reduced(F.mse_loss(student.softmax(1), target, reduction="none").mean(1), mask, reduction)


def discrepancy(a: Tensor, b: Tensor, p: int) -> Tensor:
    if p == 2:
        return torch.ops.aten.mse_loss.default(a.softmax(1), b.softmax(1))
    difference = (a.softmax(1) - b.softmax(1)).reshape(-1)
    return difference.dot(difference.detach().sign().div_(len(difference)))


def entropy(logits: Tensor) -> Tensor | None:
    log_probs = logits.log_softmax(1)
    loss = (log_probs.exp() * log_probs).sum() / -len(logits)
    return loss if math.isfinite(loss.item()) else None
