"""The masked pseudo-label loss of ECB, FixMatch and FlexMatch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import launch, uses_kernels
from fastecb.kernels.losses.checks import check_matrix, check_partner, check_positive, check_threshold
from fastecb.kernels.losses.cross_entropy import backward as cross_entropy_backward
from fastecb.kernels.losses.fuse import Gradients, fuse
from fastecb.kernels.losses.rows import (
    allocate_loss,
    block_of,
    row_kernel,
    softmax_stats,
    store_mean,
    store_stats,
    tiling_for,
)
from fastecb.kernels.reference import PseudoLabels


def pseudo_label_loss(
    student: Tensor,
    teacher: Tensor,
    threshold: float | Tensor,
    *,
    temperature: float = 1.0,
    strict: bool = False,
) -> PseudoLabels:
    """Cross-entropy of `student` against `teacher`'s argmax on the confident rows, averaged over all rows.

    A row is kept if the top probability of `softmax(teacher / temperature)` reaches `threshold`, or
    exceeds it if `strict`. `threshold` is a float, a 0-d tensor or one value a class. No gradient reaches
    `teacher` or `threshold`.
    """
    check_matrix("student", student)
    shape = student.shape
    check_partner("teacher", teacher, shape, "student", student)
    check_threshold(threshold, shape[1], "student", student)
    check_positive("temperature", temperature)
    if not uses_kernels(student):
        return reference.pseudo_label_loss(
            student, teacher, threshold, temperature=temperature, strict=strict
        )
    loss, _, mask, labels, confidence = _fused(
        student, teacher, *split_threshold(threshold), 1 / temperature, bool(strict)
    )
    return PseudoLabels(loss, mask, labels, confidence)


def split_threshold(threshold: float | Tensor) -> tuple[Tensor | None, float]:
    """A threshold as a tensor and as a number, of which the kernels use the first that is there."""
    return (None, float(threshold)) if isinstance(threshold, int | float) else (threshold.detach(), 0.0)


def threshold_stride(thresholds: Tensor | None) -> int:
    return thresholds.stride()[0] if thresholds is not None and thresholds.ndim else 0


def allocate_pseudo_labels(student: Tensor, *_: Any) -> list[Tensor]:
    """The loss, the row statistics, the mask, the labels and the confidence."""
    loss, stats = allocate_loss(student)
    confidence = loss.new_empty(student.shape[0])
    mask = torch.empty_like(confidence, dtype=torch.bool)
    return [loss, stats, mask, torch.empty_like(confidence, dtype=torch.int64), confidence]


@triton.jit
def select_rows(
    mask: tl.tensor,
    labels: tl.tensor,
    confidences: tl.tensor,
    row: tl.tensor,
    in_rows: tl.tensor,
    teacher_total: tl.tensor,
    label: tl.tensor,
    thresholds: tl.tensor,
    thresholds_stride: tl.tensor,
    threshold: tl.tensor,
    STRICT: tl.constexpr,
) -> tuple:
    """Store what the teacher decides. Returns the mask, the labels, and NaN where a threshold is bad."""
    if teacher_total.dtype == tl.float64:
        confidence = 1.0 / teacher_total
    else:
        # `/` is approximate in float32, and a confidence of 1/5 must meet a threshold of 0.2.
        confidence = tl.div_rn(tl.full(row.shape, 1.0, tl.float32), teacher_total)
    has_softmax = teacher_total > 0  # not with a NaN, +inf, or every class banned
    confidence = tl.where(has_softmax, confidence, float("nan"))
    label = tl.where(has_softmax, label, 0).to(tl.int64)
    if thresholds is None:
        bar = tl.full(row.shape, threshold, confidence.dtype)
    else:
        bar = tl.load(thresholds + label * thresholds_stride, in_rows, 0.0).to(confidence.dtype)
    kept = confidence > bar if STRICT else confidence >= bar
    tl.store(mask + row, kept, in_rows)
    tl.store(labels + row, label, in_rows)
    tl.store(confidences + row, confidence, in_rows)
    return kept, label, tl.where((bar >= 0) & (bar <= 1), 0.0, float("nan"))


@row_kernel
def pseudo_label_forward(
    student: tl.tensor,
    teacher: tl.tensor,
    thresholds: tl.tensor,
    loss: tl.tensor,
    stats: tl.tensor,
    mask: tl.tensor,
    labels: tl.tensor,
    confidences: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    row_stride: tl.tensor,
    class_stride: tl.tensor,
    teacher_row_stride: tl.tensor,
    teacher_class_stride: tl.tensor,
    thresholds_stride: tl.tensor,
    threshold: tl.float64,
    sharpness: tl.float64,
    STRICT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    starts, teacher_starts = student + row * row_stride, teacher + row * teacher_row_stride
    sharp = tl.full((), sharpness, loss.dtype.element_ty)
    _, teacher_total, label = softmax_stats(
        teacher_starts, in_rows, teacher_class_stride, classes, sharp, COLUMNS, CHUNKS
    )
    top, total, _ = softmax_stats(starts, in_rows, class_stride, classes, 1.0, COLUMNS, CHUNKS)
    kept, label, fault = select_rows(
        mask,
        labels,
        confidences,
        row,
        in_rows,
        teacher_total,
        label,
        thresholds,
        thresholds_stride,
        threshold,
        STRICT,
    )
    chosen = tl.load(starts + label * class_stride, in_rows, 0.0).to(top.dtype)
    log_total = tl.log(total)
    store_stats(stats, row, in_rows, (top, log_total, tl.zeros_like(top) + 1))
    store_mean(
        loss, stats, counter, tl.where(kept, log_total - (chosen - top), 0.0) + fault, in_rows, rows, COLUMNS
    )


def _forward(
    student: Tensor,
    teacher: Tensor,
    thresholds: Tensor | None,
    threshold: float,
    sharpness: float,
    strict: bool,
) -> list[Tensor]:
    results, shape = allocate_pseudo_labels(student), student.shape
    tiling = tiling_for(*shape)
    tensors = student, teacher, thresholds, *results, tiling.counter(student)
    strides = *student.stride(), *teacher.stride(), threshold_stride(thresholds)
    args = *tensors, *shape, *strides, threshold, sharpness, strict
    launch(pseudo_label_forward, tiling.forward_grid, *args, **tiling.options)
    return results


def _backward(
    grads: Gradients, upstream: Tensor, student: Tensor, stats: Tensor, mask: Tensor, labels: Tensor
) -> None:
    cross_entropy_backward([grads[0], None, None], upstream, student, labels, mask, stats)


_fused = fuse(
    "pseudo_label_loss",
    allocate=allocate_pseudo_labels,
    forward=_forward,
    save=lambda inputs, results: ((inputs[0], *results[1:4]), ()),
    backward=_backward,
    differentiable=1,
)
