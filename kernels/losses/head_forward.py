"""The fused head's forward kernel.

Rows and classes are spread over the grid. Each program reduces its logits to a few numbers a row, and the
last one to finish merges those into the loss.
"""

import triton
import triton.language as tl

from fastecb.kernels.losses.head_logits import cosine_logits, floored
from fastecb.kernels.losses.last_program import is_last_program
from fastecb.kernels.losses.rows import (
    block_of,
    extend_softmax,
    first_index,
    per_row,
    row_kernel,
    rows_of,
    store_stats,
)
from fastecb.kernels.losses.selection import confidence_of, select_rows

SUMMARIES = 8  # numbers that a program leaves for each of its rows
_SUMMARIES = tl.constexpr(SUMMARIES)


@triton.jit
def _pick(tile: tl.tensor, index: tl.tensor) -> tl.tensor:
    """One element of each row."""
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == index[:, None], tile, 0.0), 1)


@triton.jit
def _load_summary(
    starts: tl.tensor, in_rows: tl.tensor, INDEX: tl.constexpr, PADDING: tl.constexpr
) -> tl.tensor:
    split = tl.arange(0, starts.shape[1])[None, :]
    # Padding after the load, not in its mask, lets it be vectorised.
    summary = tl.load(starts + INDEX * starts.shape[1], in_rows[:, None], 0.0, volatile=True)
    return tl.where(split < tl.num_programs(1), summary, PADDING)


@triton.jit
def _merge(
    summaries: tl.tensor, row: tl.tensor, in_rows: tl.tensor, sharpness: tl.tensor, SPLITS: tl.constexpr
) -> tuple:
    """Merge the summaries of all the programs that worked on these rows."""
    starts = summaries + row[:, None] * (_SUMMARIES * SPLITS) + tl.arange(0, SPLITS)[None, :]
    teacher_tops = _load_summary(starts, in_rows, 0, -float("inf"))
    teacher_totals = _load_summary(starts, in_rows, 1, 0.0)
    labels = _load_summary(starts, in_rows, 2, 0.0)
    chosen = _load_summary(starts, in_rows, 3, 0.0)
    tops = _load_summary(starts, in_rows, 4, -float("inf"))
    totals = _load_summary(starts, in_rows, 5, 0.0)
    moments = _load_summary(starts, in_rows, 6, 0.0)
    norms = _load_summary(starts, in_rows, 7, 0.0)
    teacher_top, top = tl.max(teacher_tops, 1), tl.max(tops, 1)
    teacher_total = tl.sum(teacher_totals * tl.exp((teacher_tops - teacher_top[:, None]) * sharpness), 1)
    winner = first_index(teacher_tops, teacher_top)
    rescale = tl.exp(tops - top[:, None])
    total = tl.sum(totals * rescale, 1)
    mean_logit = tl.sum(moments * rescale, 1) / total
    label = _pick(labels, winner).to(tl.int32)
    return teacher_total, label, _pick(chosen, winner), top, tl.log(total), mean_logit, tl.max(norms, 1)


@row_kernel
def head_forward(
    loss: tl.tensor,
    stats: tl.tensor,
    selection: tl.tuple,
    summaries: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    hidden: tl.tuple,
    weight: tl.tuple,
    teacher_hidden: tl.tuple,
    teacher_weight: tl.tuple,
    thresholds: tl.tuple,
    threshold: tl.float64,
    scale: tl.float64,
    sharpness: tl.float64,
    STRICT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    STEP: tl.constexpr,
    DOT: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPLITS: tl.constexpr,
    MERGED_ROWS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = loss.dtype.element_ty
    gain, sharp = tl.full((), scale, dtype), tl.full((), sharpness, dtype)
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    students, teachers = rows_of(hidden, row, in_rows, WIDTH), rows_of(teacher_hidden, row, in_rows, WIDTH)
    top, teacher_top = tl.full((ROWS,), -float("inf"), dtype), tl.full((ROWS,), -float("inf"), dtype)
    total, teacher_total = tl.zeros_like(top), tl.zeros_like(top)
    label, chosen = tl.zeros_like(top), tl.zeros_like(top)
    moment, norm = tl.zeros_like(top), tl.zeros_like(top)
    for chunk in range(CHUNKS):
        block = tl.program_id(1) * CHUNKS + chunk
        teacher, _norm = cosine_logits(
            teachers, teacher_weight, block, classes, gain, WIDTH, CLASSES, STEP, DOT
        )
        student, norm = cosine_logits(students, weight, block, classes, gain, WIDTH, CLASSES, STEP, DOT)
        new_top, teacher_total, _rescale, _terms = extend_softmax(teacher_top, teacher_total, teacher, sharp)
        best = first_index(teacher, new_top)
        label = tl.where(new_top > teacher_top, (block * CLASSES + best).to(dtype), label)
        chosen = tl.where(new_top > teacher_top, _pick(student, best), chosen)
        teacher_top = new_top
        top, total, rescale, terms = extend_softmax(top, total, student, 1.0)
        moment = moment * rescale + tl.sum(tl.where(terms == 0, 0.0, terms * student), 1)
    summary = (teacher_top, teacher_total, label, chosen, top, total, moment, norm)
    for index in tl.static_range(_SUMMARIES):
        tl.store(summaries + (row * _SUMMARIES + index) * SPLITS + tl.program_id(1), summary[index], in_rows)
    if is_last_program(counter):
        _finish(
            summaries, loss, stats, selection, rows, thresholds, threshold, sharp, STRICT, SPLITS, MERGED_ROWS
        )


@triton.jit
def _finish(
    summaries: tl.tensor,
    loss: tl.tensor,
    stats: tl.tensor,
    selection: tl.tuple,
    rows: tl.tensor,
    thresholds: tl.tuple,
    threshold: tl.tensor,
    sharpness: tl.tensor,
    STRICT: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sums = tl.zeros((ROWS,), sharpness.dtype)
    for block in range(tl.cdiv(rows, ROWS)):
        row, in_rows = block_of(block, rows, ROWS)
        teacher_total, label, chosen, top, log_total, mean_logit, norm = _merge(
            summaries, row, in_rows, sharpness, SPLITS
        )
        kept, _label, fault = select_rows(
            selection, row, in_rows, confidence_of(teacher_total), label, thresholds, threshold, STRICT
        )
        sums += tl.where(in_rows, tl.where(kept, log_total - (chosen - top), 0.0) + fault, 0.0)
        # Normalising takes this multiple of the hidden row out of its gradient, unless the norm was floored.
        radial = tl.where(norm < floored(norm), 0.0, (mean_logit - chosen) / norm / norm)
        store_stats(stats, row, in_rows, (top, log_total, radial))
    tl.store(loss, per_row(tl.sum(sums, 0), rows))
