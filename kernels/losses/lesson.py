"""A student's loss against a teacher, row by row: the kernels of the pseudo-label and consistency losses."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels.launch import launch
from fastecb.kernels.losses.fuse import Gradients, fuse
from fastecb.kernels.losses.maps import (
    MEAN,
    allocate_reduced,
    flat,
    layout_of,
    row_offsets,
    row_shape,
    store_chunk,
    store_reduced,
    strides,
)
from fastecb.kernels.losses.rows import block_of, load_tile, per_row, row_kernel, softmax_stats
from fastecb.kernels.losses.selection import allocate_selection, confidence_of, select_rows

# Cross-entropy against the teacher's class and against its distribution, which select rows, and the
# two that do not.
KINDS = ("hard", "soft", "kl", "mse")
HARD, SOFT, KL, MSE = (tl.constexpr(KINDS.index(name)) for name in KINDS)
# What a teacher's row holds: logits, probabilities to raise to a power, or probabilities to take as given.
LOGITS, POWERS, GIVEN = (tl.constexpr(number) for number in range(3))


@triton.jit
def _terms(
    teachers: tl.tensor, in_rows: tl.tensor, stride: tl.tensor, chunk: tl.tensor, classes: tl.tensor,
    top: tl.tensor, sharpness: tl.tensor, FORM: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One chunk of the teacher's distribution, before it is divided by its sum."""
    if FORM == LOGITS:
        tile = load_tile(teachers, in_rows, stride, chunk, classes, COLUMNS, -float("inf"))
        terms = tl.exp((tile - top[:, None]) * sharpness)
    else:
        terms = load_tile(teachers, in_rows, stride, chunk, classes, COLUMNS, 0.0)
        if FORM == POWERS:
            terms = tl.exp((tl.log(terms) - tl.log(top)[:, None]) * sharpness)
    return terms


@triton.jit
def _sum_of_terms(
    teachers: tl.tensor, in_rows: tl.tensor, stride: tl.tensor, classes: tl.tensor, top: tl.tensor,
    sharpness: tl.tensor, FORM: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros_like(top)
    if FORM == GIVEN:
        total += 1
    else:
        for chunk in range(CHUNKS):
            terms = _terms(teachers, in_rows, stride, chunk, classes, top, sharpness, FORM, COLUMNS)
            total += tl.sum(terms, 1)
    return total


@row_kernel
def lesson_forward(
    student: tl.tensor, teacher: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
    thresholds: tl.tensor, thresholds_stride: tl.tensor, loss: tl.tensor,
    mask: tl.tensor, labels: tl.tensor, confidences: tl.tensor, sums: tl.tensor, counter: tl.tensor,
    threshold: tl.float64, sharpness: tl.float64,
    FORM: tl.constexpr, STRICT: tl.constexpr, PER_ROW: tl.constexpr,
    rows: tl.tensor, classes: tl.tensor, height: tl.tensor, width: tl.tensor,
    image_stride: tl.tensor, stride: tl.tensor, height_stride: tl.tensor, width_stride: tl.tensor,
    teacher_image: tl.tensor, teacher_stride: tl.tensor, teacher_height: tl.tensor, teacher_width: tl.tensor,
    label_sharpness: tl.float64, LABEL_FORM: tl.constexpr, KIND: tl.constexpr, REDUCTION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    starts = student + row_offsets(row, height, width, image_stride, height_stride, width_stride)
    teachers = teacher + row_offsets(row, height, width, teacher_image, teacher_height, teacher_width)
    sharp = tl.full((), sharpness, loss.dtype.element_ty)
    peak, whole, label = softmax_stats(teachers, in_rows, teacher_stride, classes, sharp, COLUMNS, CHUNKS)
    top, total, _ = softmax_stats(starts, in_rows, stride, classes, 1.0, COLUMNS, CHUNKS)
    log_total, losses = tl.log(total), tl.zeros_like(top)
    factor, fault = tl.zeros_like(top) + 1, tl.zeros_like(top)
    if weight is not None:
        factor = tl.load(weight + row * weight_stride, in_rows, 0).to(top.dtype)
    if mask is not None:
        if FORM == POWERS:
            whole = _sum_of_terms(
                teachers, in_rows, teacher_stride, classes, peak, sharp, FORM, COLUMNS, CHUNKS
            )
        confidence = tl.where(whole > 0, peak, float("nan")) if FORM == GIVEN else confidence_of(whole)
        kept, label, bad = select_rows(
            mask, labels, confidences, row, in_rows, confidence, label,
            thresholds, thresholds_stride, threshold, STRICT, PER_ROW,
        )  # fmt: skip
        factor, fault = tl.where(kept, factor, 0.0), fault + bad
    if KIND == HARD:
        losses = log_total - (tl.load(starts + label * stride, in_rows, 0.0).to(top.dtype) - top)
    else:
        sharp = tl.full((), label_sharpness, top.dtype)
        whole = _sum_of_terms(
            teachers, in_rows, teacher_stride, classes, peak, sharp, LABEL_FORM, COLUMNS, CHUNKS
        )
        for chunk in range(CHUNKS):
            terms = _terms(
                teachers, in_rows, teacher_stride, chunk, classes, peak, sharp, LABEL_FORM, COLUMNS
            )
            tile = load_tile(starts, in_rows, stride, chunk, classes, COLUMNS, -float("inf"))
            soft, log_probs = terms / whole[:, None], tile - top[:, None] - log_total[:, None]
            if KIND == MSE:
                difference = tl.exp(log_probs) - soft
                losses += tl.sum(difference * difference, 1) / classes
            else:
                gap = tl.log(soft) - log_probs if KIND == KL else -log_probs
                losses += tl.sum(tl.where(soft == 0, 0.0, soft * gap), 1)
        losses = tl.where(total > 0, losses, float("nan"))
    losses = tl.where(factor == 0, 0.0, losses * factor) + fault
    store_reduced(loss, None, sums, counter, losses, tl.zeros_like(top) + 1, row, in_rows, REDUCTION)


@row_kernel
def lesson_backward(
    student: tl.tensor, teacher: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
    mask: tl.tensor, labels: tl.tensor, upstream: tl.tensor, upstream_stride: tl.tensor, grad: tl.tensor,
    grad_image: tl.tensor, grad_stride: tl.tensor, grad_height: tl.tensor, grad_width: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, height: tl.tensor, width: tl.tensor,
    image_stride: tl.tensor, stride: tl.tensor, height_stride: tl.tensor, width_stride: tl.tensor,
    teacher_image: tl.tensor, teacher_stride: tl.tensor, teacher_height: tl.tensor, teacher_width: tl.tensor,
    label_sharpness: tl.float64, LABEL_FORM: tl.constexpr, KIND: tl.constexpr, REDUCTION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    share = tl.load(upstream + row * upstream_stride, in_rows, 0.0)
    if REDUCTION == MEAN:
        share = per_row(share, rows)
    kept = in_rows  # Only these rows are read.
    if weight is not None:
        factor = tl.load(weight + row * weight_stride, in_rows, 0).to(share.dtype)
        kept, share = kept & (factor != 0), share * factor
    if mask is not None:
        kept = kept & tl.load(mask + row, in_rows, 0)
    starts = student + row_offsets(row, height, width, image_stride, height_stride, width_stride)
    top, total, _ = softmax_stats(starts, kept, stride, classes, 1.0, COLUMNS, CHUNKS)
    log_total, mass = tl.log(total), tl.zeros_like(top)
    if KIND == HARD:
        label = tl.load(labels + row, kept, 0)
        mass += 1
    else:
        teachers = teacher + row_offsets(row, height, width, teacher_image, teacher_height, teacher_width)
        sharp = tl.full((), label_sharpness, top.dtype)
        peak, _total, _label = softmax_stats(teachers, kept, teacher_stride, classes, sharp, COLUMNS, CHUNKS)
        whole = _sum_of_terms(
            teachers, kept, teacher_stride, classes, peak, sharp, LABEL_FORM, COLUMNS, CHUNKS
        )
        for chunk in range(CHUNKS):
            terms = _terms(teachers, kept, teacher_stride, chunk, classes, peak, sharp, LABEL_FORM, COLUMNS)
            soft = terms / whole[:, None]
            if KIND == MSE:
                tile = load_tile(starts, kept, stride, chunk, classes, COLUMNS, -float("inf"))
                probs = tl.exp(tile - top[:, None] - log_total[:, None])
                soft = probs * (probs - soft)
            mass += tl.sum(soft, 1)
    grads = grad + row_offsets(row, height, width, grad_image, grad_height, grad_width)
    for chunk in range(CHUNKS):
        tile = load_tile(starts, kept, stride, chunk, classes, COLUMNS, -float("inf"))
        probs = tl.exp(tile - top[:, None] - log_total[:, None])
        if KIND == HARD:
            soft = ((chunk * COLUMNS + tl.arange(0, COLUMNS))[None, :] == label[:, None]).to(top.dtype)
        else:
            terms = _terms(teachers, kept, teacher_stride, chunk, classes, peak, sharp, LABEL_FORM, COLUMNS)
            soft = terms / whole[:, None]
        if KIND == MSE:
            slope = 2 * probs * (probs - soft - mass[:, None]) / classes
        else:
            slope = probs * mass[:, None] - soft
        slope = tl.where(kept[:, None], slope * share[:, None], 0.0)
        store_chunk(grads, slope, in_rows, grad_stride, chunk, classes)


def _form(probabilities: bool, sharpness: float) -> int:
    return (LOGITS if not probabilities else GIVEN if sharpness == 1 else POWERS).value


def _allocate(student: Tensor, *inputs: Any) -> list[Tensor]:
    kind, reduction = inputs[-2:]
    loss = allocate_reduced(student, reduction)
    return [loss, *allocate_selection(loss, row_shape(student))] if KINDS[kind] in KINDS[:2] else [loss]


def _forward(
    student: Tensor,
    teacher: Tensor,
    weight: Tensor | None,
    thresholds: Tensor | None,
    threshold: float,
    sharpness: float,
    strict: bool,
    per_row: bool,
    label_sharpness: float,
    probabilities: bool,
    kind: int,
    reduction: int,
) -> list[Tensor]:
    results, layout = _allocate(student, kind, reduction), layout_of(student)
    written = *(*results, None, None, None)[:4], *layout.meeting(results[0])
    selecting = threshold, sharpness, _form(probabilities, sharpness), strict, per_row
    teaching = label_sharpness, _form(probabilities, label_sharpness), kind, reduction
    shapes = *layout.sizes, *strides(student), *strides(teacher)
    args = student, teacher, *flat(weight), *flat(thresholds), *written, *selecting, *shapes, *teaching
    launch(lesson_forward, layout.grid, *args, **layout.options)
    return results


def _save(inputs: tuple[Any, ...], results: list[Tensor]) -> tuple[tuple[Any, ...], tuple[float, ...]]:
    student, teacher, weight, *_, kind, _ = inputs
    mask, labels = results[1:3] or (None, None)
    # Hard labels stand in for their teacher, which may then change or be freed.
    needed = (None, weight, mask, labels) if KINDS[kind] == "hard" else (teacher, weight, mask, None)
    return (student, *needed), tuple(map(float, inputs[-4:]))


def _backward(
    grads: Gradients,
    upstream: Tensor,
    student: Tensor,
    teacher: Tensor | None,
    weight: Tensor | None,
    mask: Tensor | None,
    labels: Tensor | None,
    label_sharpness: float,
    probabilities: float,
    kind: float,
    reduction: float,
) -> None:
    layout = layout_of(student)
    teaching = label_sharpness, _form(bool(probabilities), label_sharpness), int(kind), int(reduction)
    shapes = *strides(grads[0]), *layout.sizes, *strides(student), *strides(teacher)
    args = student, teacher, *flat(weight), mask, labels, *flat(upstream), grads[0], *shapes, *teaching
    launch(lesson_backward, layout.grid, *args, **layout.options)


fused = fuse(
    "lesson",
    allocate=_allocate,
    forward=_forward,
    save=_save,
    backward=_backward,
    differentiable=1,
    memory_format=torch.preserve_format,
)
