"""The losses on a CPU, in the few operations that a trainer would write.

The references guard every row against NaN and infinity, which doubles their cost. Here any such row shows
in the result, which is free to read on a CPU, and only then does the reference do the work again.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.reference import PseudoLabels

_FULL = (torch.float32, torch.float64)
_NO_LABEL = -(2**63)


def serve(first: Tensor, other: Tensor) -> bool:
    """`other` is an input whose dtype the checks have let differ."""
    dtype = first.dtype
    return first.is_cpu and dtype in _FULL and other.dtype is dtype and not torch.compiler.is_compiling()


def _reduced(losses: Tensor, reduction: str) -> Tensor | None:
    """None unless every row is finite."""
    loss = losses.mean() if reduction == "mean" else losses.sum()
    return None if not math.isfinite(loss.item()) else losses if reduction == "none" else loss


def cross_entropy(logits: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Tensor:
    if target.dtype is torch.int64 or target.dtype is logits.dtype:
        try:
            if weight is None:
                loss = F.cross_entropy(logits, target, ignore_index=_NO_LABEL)
            else:
                losses = F.cross_entropy(logits, target, ignore_index=_NO_LABEL, reduction="none")
                loss = (losses * weight).mean()
            if math.isfinite(loss.item()):
                return loss
        except IndexError:  # a label outside the classes, which a row of weight 0 may have
            pass
    return reference.cross_entropy(logits, target, weight=weight)


def pseudo_label_loss(student: Tensor, teacher: Tensor, threshold: Any, **options: Any) -> PseudoLabels:
    temperature, probabilities, weight = options["temperature"], options["probabilities"], options["weight"]
    teacher = teacher.detach()
    taught = reference.distribution(teacher, temperature, probabilities)
    confidence, labels = taught.max(1)
    bar = threshold
    if isinstance(bar, Tensor):
        reference.check_thresholds(bar)
        bar = bar.to(confidence.dtype)
        bar = bar[labels] if bar.ndim and not options["per_row"] else bar
    mask = confidence > bar if options["strict"] else confidence >= bar
    if options["soft"] and options["label_temperature"] != 1:
        taught = reference.distribution(teacher, temperature * options["label_temperature"], probabilities)
    losses = F.cross_entropy(student, taught if options["soft"] else labels, reduction="none")
    loss = _reduced(losses * (mask if weight is None else mask * weight), options["reduction"])
    if loss is None or (probabilities and not math.isfinite(confidence.sum().item())):
        return reference.pseudo_label_loss(student, teacher, threshold, **options)
    return PseudoLabels(loss, mask, labels, confidence)


def head_pseudo_label_loss(*inputs: Any, scale: float, temperature: float, strict: bool) -> PseudoLabels:
    hidden, weight, teacher_hidden, teacher_weight, threshold = inputs
    student = F.linear(F.normalize(hidden), weight) * scale
    if student.dtype is hidden.dtype and math.isfinite(student.detach().sum().item()):  # not under autocast
        teacher = F.linear(F.normalize(teacher_hidden.detach()), teacher_weight.detach()) * scale
        return pseudo_label_loss(
            student, teacher, threshold, temperature=temperature, strict=strict, per_row=False, weight=None,
            soft=False, label_temperature=1.0, probabilities=False, reduction="mean",
        )  # fmt: skip
    return reference.head_pseudo_label_loss(*inputs, scale=scale, temperature=temperature, strict=strict)


def consistency_loss(student: Tensor, teacher: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    taught = reference.distribution(teacher.detach(), options["temperature"], options["probabilities"])
    is_plain = mask is None and options["reduction"] == "mean"
    if options["kind"] == "mse":
        losses = F.mse_loss(student.softmax(1), taught, reduction="mean" if is_plain else "none")
        losses = losses if is_plain else losses.mean(1)
    else:
        losses = F.kl_div(student.log_softmax(1), taught, reduction="none").sum(1)
    if not losses.ndim:
        loss = losses if math.isfinite(losses.item()) else None
    else:
        loss = _reduced(losses if mask is None else losses * mask, options["reduction"])
    return reference.consistency_loss(student, teacher, mask, **options) if loss is None else loss


def discrepancy(a: Tensor, b: Tensor, p: int = 1) -> Tensor:
    if not a.shape[0]:
        return reference.discrepancy(a, b, p)
    difference = a.softmax(1) - b.softmax(1)
    return (difference.abs() if p == 1 else difference.square()).mean()


def entropy(logits: Tensor) -> Tensor:
    log_probs = logits.log_softmax(1)
    loss = (log_probs.exp() * log_probs).sum() / -max(logits.shape[0], 1)
    return loss if math.isfinite(loss.item()) else reference.entropy(logits)
