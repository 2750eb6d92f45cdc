"""The losses on a CPU, in no more operations than a trainer would write.

The references guard every row against NaN and infinity, which doubles their cost. Here any such row shows in
the result, which is free to read on a CPU. A function then returns None, and the reference does the work.
"""

import math
import os

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.reference import PseudoLabels, check_thresholds, distribution

_FULL = (torch.float32, torch.float64)
_NO_LABEL = -(2**63)
# As Triton itself settled it at import.
_MAY_INTERPRET = os.environ.get("TRITON_INTERPRET") == "1"


def serve(first: Tensor, other: Tensor) -> bool:
    """Whether these are CPU logits of one shape and full precision, and so pass their checks too."""
    return (
        isinstance(first, Tensor)
        and first.is_cpu
        and not (is_compiling() or (_MAY_INTERPRET and uses_kernels(first)))
        and first.dtype in _FULL
        and first.ndim > 1
        and first.numel() > 0
        and (
            other is first
            or (
                isinstance(other, Tensor)
                and other.is_cpu
                and other.dtype is first.dtype
                and other.shape == first.shape
            )
        )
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


def hard_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor | None:
    """The commonest call is so quick that checks would show. PyTorch refuses most of what they would."""
    try:
        if (
            not (logits.is_cpu and labels.is_cpu)
            or labels.dtype is not torch.int64
            or logits.dtype not in _FULL
        ):
            return None
        if (
            (_MAY_INTERPRET and uses_kernels(logits))
            or is_compiling()
            or logits.ndim != 2
            or not labels.numel()
        ):
            return None
        return F.cross_entropy(logits, labels, None, None, _NO_LABEL)
    except (AttributeError, IndexError, RuntimeError, ValueError):
        return None


def cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None) -> Tensor | None:
    if target.dtype is not torch.int64 and target.dtype is not logits.dtype:
        return None
    try:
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
    taught = distribution(teacher, temperature, probabilities)
    confidence, labels = taught.max(1)
    if soft and label_temperature != 1:
        del taught  # so that the next takes its memory
        taught = distribution(teacher, temperature * label_temperature, probabilities)
    if probabilities and not math.isfinite(confidence.sum().item()):
        return None
    if isinstance(threshold, Tensor):
        check_thresholds(threshold)
        threshold = threshold.to(confidence.dtype)
        threshold = threshold[labels] if threshold.ndim and not per_row else threshold
    mask = confidence.gt(threshold) if strict else confidence.ge(threshold)
    losses = F.cross_entropy(student, taught if soft else labels, reduction="none")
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
        log_taught = (teacher if temperature == 1 else teacher / temperature).log_softmax(1)
        return _reduced((log_taught.exp() * (log_taught - student.log_softmax(1))).sum(1), mask, reduction)
    taught = distribution(teacher, temperature, probabilities)
    if kind == "kl":
        return _reduced(F.kl_div(student.log_softmax(1), taught, reduction="none").sum(1), mask, reduction)
    if mask is None and reduction == "mean":
        return torch.ops.aten.mse_loss.default(student.softmax(1), taught)
    return _reduced(F.mse_loss(student.softmax(1), taught, reduction="none").mean(1), mask, reduction)


def discrepancy(a: Tensor, b: Tensor, p: int) -> Tensor:
    if p == 2:
        return torch.ops.aten.mse_loss.default(a.softmax(1), b.softmax(1))
    difference = (a.softmax(1) - b.softmax(1)).reshape(-1)
    return difference.dot(difference.detach().sign().div_(len(difference)))


def entropy(logits: Tensor) -> Tensor | None:
    log_probs = logits.log_softmax(1)
    loss = (log_probs.exp() * log_probs).sum() / -len(logits)
    return loss if math.isfinite(loss.item()) else None
