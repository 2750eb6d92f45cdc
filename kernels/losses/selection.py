"""Which rows a teacher is sure enough of: what the pseudo-label losses share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels.losses.rows import load_each


def split_threshold(threshold: float | Tensor) -> tuple[Tensor | None, float]:
    """A threshold as a tensor and as a number, of which the kernels use the first that is there."""
    return (threshold.detach(), 0.0) if isinstance(threshold, Tensor) else (None, float(threshold))


def allocate_selection(loss: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
    """The mask, the labels and the confidence."""
    confidence = loss.new_empty(shape)
    mask = torch.empty_like(confidence, dtype=torch.bool)
    return [mask, torch.empty_like(confidence, dtype=torch.int64), confidence]


@triton.jit
def confidence_of(total: tl.tensor) -> tl.tensor:
    """The top probability, from the softmax's denominator. NaN with a NaN, +inf, or every class banned."""
    if total.dtype == tl.float64:
        confidence = 1.0 / total
    else:
        # `/` is approximate in float32, and a confidence of 1/5 must meet a threshold of 0.2.
        confidence = tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total)
    return tl.where(total > 0, confidence, float("nan"))


@triton.jit
def select_rows(
    selection: tl.tuple,
    row: tl.tensor,
    in_rows: tl.tensor,
    confidence: tl.tensor,
    label: tl.tensor,
    thresholds: tl.tuple,
    threshold: tl.tensor,
    STRICT: tl.constexpr,
    PER_ROW: tl.constexpr = False,
) -> tuple:
    """Store what the teacher decides. Returns the mask, the labels, and NaN where a threshold is bad."""
    mask, labels, confidences = selection
    label = tl.where(confidence >= 0, label, 0).to(tl.int64)
    if thresholds is None:
        bar = tl.full(row.shape, threshold, confidence.dtype)
    else:
        bar = load_each(thresholds, row if PER_ROW else label, in_rows).to(confidence.dtype)
    kept = confidence > bar if STRICT else confidence >= bar
    tl.store(mask + row, kept, in_rows)
    tl.store(labels + row, label, in_rows)
    tl.store(confidences + row, confidence, in_rows)
    return kept, label, tl.where((bar >= 0) & (bar <= 1), 0.0, float("nan"))
