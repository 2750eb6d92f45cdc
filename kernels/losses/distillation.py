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
    map_rows,
    row_shape,
    store_chunk,
    store_reduced,
    strided_map,
)
from fastecb.kernels.losses.rows import (
    block_of,
    load_at,
    load_each,
    load_tile,
    per_row,
    row_kernel,
    softmax_stats,
)
from fastecb.kernels.losses.selection import allocate_selection, confidence_of, select_rows

# Cross-entropy against the teacher's class and against its distribution, which select rows, and the
# two that do not.
KINDS = ("hard", "soft", "kl", "mse")
HARD, SOFT, KL, MSE = (tl.constexpr(KINDS.index(name)) for name in KINDS)
# What a teacher's row holds: logits, probabilities to raise to a power, or probabilities to take as given.
LOGITS, POWERS, GIVEN = (tl.constexpr(number) for number in range(3))


@triton.jit
def _terms(
    teachers: tl.tuple, chunk: tl.tensor, top: tl.tensor, sharpness: tl.tensor,
    FORM: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One chunk of the teacher's distribution, before it is divided by its sum."""
    if FORM == LOGITS:
        tile = load_tile(teachers, chunk, COLUMNS, -float("inf"))
        terms = tl.exp((tile - top[:, None]) * sharpness)
    else:
        terms = load_tile(teachers, chunk, COLUMNS, 0.0)
        if FORM == POWERS:
            terms = tl.exp((tl.log(terms) - tl.log(top)[:, None]) * sharpness)
    return terms


@triton.jit
def _sum_of_terms(
    teachers: tl.tuple, top: tl.tensor, sharpness: tl.tensor,
    FORM: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros_like(top)
    if FORM == GIVEN:
        total += 1
    else:
        for chunk in range(CHUNKS):
            terms = _terms(teachers, chunk, top, sharpness, FORM, COLUMNS)
            total += tl.sum(terms, 1)
    return total


@row_kernel
def distillation_forward(
    loss: tl.tensor, selection: tl.tuple, sums: tl.tensor, counter: tl.tensor, thresholds: tl.tuple,
    threshold: tl.float64, sharpness: tl.float64,
    FORM: tl.constexpr, STRICT: tl.constexpr, PER_ROW: tl.constexpr,
    student: tl.tuple, teacher: tl.tuple, weight: tl.tuple, rows: tl.tensor, sizes: tl.tuple,
    label_sharpness: tl.float64, LABEL_FORM: tl.constexpr, KIND: tl.constexpr, REDUCTION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    students, teachers = map_rows(student, row, in_rows, sizes), map_rows(teacher, row, in_rows, sizes)
    sharp = tl.full((), sharpness, loss.dtype.element_ty)
    peak, whole, label = softmax_stats(teachers, sharp, COLUMNS, CHUNKS)
    top, total, _ = softmax_stats(students, 1.0, COLUMNS, CHUNKS)
    log_total, losses = tl.log(total), tl.zeros_like(top)
    factor, fault = tl.zeros_like(top) + 1, tl.zeros_like(top)
    if weight is not None:
        factor = load_each(weight, row, in_rows).to(top.dtype)
    if selection is not None:
        if FORM == POWERS:
            whole = _sum_of_terms(teachers, peak, sharp, FORM, COLUMNS, CHUNKS)
        confidence = tl.where(whole > 0, peak, float("nan")) if FORM == GIVEN else confidence_of(whole)
        kept, label, bad = select_rows(
            selection, row, in_rows, confidence, label, thresholds, threshold, STRICT, PER_ROW
        )
        factor, fault = tl.where(kept, factor, 0.0), fault + bad
    if KIND == HARD:
        losses = log_total - (load_at(students, label, in_rows).to(top.dtype) - top)
    else:
        sharp = tl.full((), label_sharpness, top.dtype)
        whole = _sum_of_terms(teachers, peak, sharp, LABEL_FORM, COLUMNS, CHUNKS)
        for chunk in range(CHUNKS):
            terms = _terms(teachers, chunk, peak, sharp, LABEL_FORM, COLUMNS)
            tile = load_tile(students, chunk, COLUMNS, -float("inf"))
            soft, log_probs = terms / whole[:, None], tile - top[:, None] - log_total[:, None]
            if KIND == MSE:
                difference = tl.exp(log_probs) - soft
                losses += tl.sum(difference * difference, 1) / sizes[0]
            else:
                gap = tl.log(soft) - log_probs if KIND == KL else -log_probs
                losses += tl.sum(tl.where(soft == 0, 0.0, soft * gap), 1)
        losses = tl.where(total > 0, losses, float("nan"))
    losses = tl.where(factor == 0, 0.0, losses * factor) + fault
    store_reduced(loss, None, sums, counter, losses, tl.zeros_like(top) + 1, row, in_rows, REDUCTION)


@row_kernel
def distillation_backward(
    upstream: tl.tuple, grad: tl.tuple, mask: tl.tensor, labels: tl.tensor,
    student: tl.tuple, teacher: tl.tuple, weight: tl.tuple, rows: tl.tensor, sizes: tl.tuple,
    label_sharpness: tl.float64, LABEL_FORM: tl.constexpr, KIND: tl.constexpr, REDUCTION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    share = load_each(upstream, row, in_rows)
    if REDUCTION == MEAN:
        share = per_row(share, rows)
    kept = in_rows  # Only these rows are read.
    if weight is not None:
        factor = load_each(weight, row, in_rows).to(share.dtype)
        kept, share = kept & (factor != 0), share * factor
    if mask is not None:
        kept = kept & tl.load(mask + row, in_rows, 0)
    students = map_rows(student, row, kept, sizes)
    top, total, _ = softmax_stats(students, 1.0, COLUMNS, CHUNKS)
    log_total, mass = tl.log(total), tl.zeros_like(top)
    if KIND == HARD:
        label = tl.load(labels + row, kept, 0)
        mass += 1
    else:
        teachers = map_rows(teacher, row, kept, sizes)
        sharp = tl.full((), label_sharpness, top.dtype)
        peak, _total, _label = softmax_stats(teachers, sharp, COLUMNS, CHUNKS)
        whole = _sum_of_terms(teachers, peak, sharp, LABEL_FORM, COLUMNS, CHUNKS)
        for chunk in range(CHUNKS):
            terms = _terms(teachers, chunk, peak, sharp, LABEL_FORM, COLUMNS)
            soft = terms / whole[:, None]
            if KIND == MSE:
                tile = load_tile(students, chunk, COLUMNS, -float("inf"))
                probs = tl.exp(tile - top[:, None] - log_total[:, None])
                soft = probs * (probs - soft)
            mass += tl.sum(soft, 1)
    grads = map_rows(grad, row, in_rows, sizes)
    for chunk in range(CHUNKS):
        tile = load_tile(students, chunk, COLUMNS, -float("inf"))
        probs = tl.exp(tile - top[:, None] - log_total[:, None])
        if KIND == HARD:
            soft = ((chunk * COLUMNS + tl.arange(0, COLUMNS))[None, :] == label[:, None]).to(top.dtype)
        else:
            terms = _terms(teachers, chunk, peak, sharp, LABEL_FORM, COLUMNS)
            soft = terms / whole[:, None]
        if KIND == MSE:
            slope = 2 * probs * (probs - soft - mass[:, None]) / sizes[0]
        else:
            slope = probs * mass[:, None] - soft
        slope = tl.where(kept[:, None], slope * share[:, None], 0.0)
        store_chunk(grads, slope, chunk)


def _form(probabilities: bool, sharpness: float) -> int:
    return (LOGITS if not probabilities else GIVEN if sharpness == 1 else POWERS).value


def _shared_arguments(
    student: Tensor, teacher: Tensor | None, weight: Tensor | None, *teaching: Any
) -> tuple[Any, ...]:
    layout, (sharpness, probabilities, kind, reduction) = layout_of(student), teaching
    inputs = strided_map(student), strided_map(teacher), flat(weight), layout.rows, layout.sizes
    return *inputs, sharpness, _form(probabilities, sharpness), int(kind), int(reduction)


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
    written = results[0], tuple(results[1:]) or None, *layout.meeting(results[0])
    selecting = flat(thresholds), threshold, sharpness, _form(probabilities, sharpness), strict, per_row
    shared = _shared_arguments(student, teacher, weight, label_sharpness, probabilities, kind, reduction)
    launch(distillation_forward, layout.grid, *written, *selecting, *shared, **layout.options)
    return results


def _save(inputs: tuple[Any, ...], results: list[Tensor]) -> tuple[tuple[Any, ...], tuple[float, ...]]:
    student, teacher, weight, *_, kind, _ = inputs
    mask, labels = results[1:3] or (None, None)
    # Hard labels stand in for their teacher, which may then change or be freed.
    needed = (None, weight, mask, labels) if KINDS[kind] == "hard" else (teacher, weight, mask, None)
    return (student, *needed), tuple(map(float, inputs[-4:]))


def _backward(grads: Gradients, upstream: Tensor, *saved: Any) -> None:
    student, teacher, weight, mask, labels, *teaching = saved
    layout, shared = layout_of(student), _shared_arguments(student, teacher, weight, *teaching)
    args = flat(upstream), strided_map(grads[0]), mask, labels, *shared
    launch(distillation_backward, layout.grid, *args, **layout.options)


fused = fuse(
    "distillation",
    allocate=_allocate,
    forward=_forward,
    save=_save,
    backward=_backward,
    differentiable=1,
    memory_format=torch.preserve_format,
)
