"""The fused head's backward kernels: one computes the student's logits again, and one both products."""

import math

import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels.launch import launch
from fastecb.kernels.losses.fuse import Gradients
from fastecb.kernels.losses.head_logits import cosine_logits, floored
from fastecb.kernels.losses.rows import (
    block_of,
    load_stat,
    load_tile,
    per_row,
    row_kernel,
    rows_of,
    store_tile,
    strided,
)


@row_kernel
def head_slopes(
    hidden: tl.tuple,
    weight: tl.tuple,
    stats: tl.tensor,
    mask: tl.tensor,
    labels: tl.tensor,
    slopes: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    scale: tl.float64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    STEP: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """The derivative of each row's loss by `hidden @ weight.T`, holding the norms fixed."""
    gain = tl.full((), scale, slopes.dtype.element_ty)
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    block = tl.program_id(1)
    column = block * CLASSES + tl.arange(0, CLASSES)
    top, log_total = load_stat(stats, row, in_rows, 0), load_stat(stats, row, in_rows, 1)
    kept, label = tl.load(mask + row, in_rows, 0), tl.load(labels + row, in_rows, 0)
    own = rows_of(hidden, row, in_rows, WIDTH)
    logits, norm = cosine_logits(own, weight, block, classes, gain, WIDTH, CLASSES, STEP, DOT)
    slope = tl.exp(logits - top - log_total) - (column[None, :] == label[:, None]).to(gain.dtype)
    store_tile(
        slopes, tl.where(kept[:, None], slope * (gain / floored(norm))[:, None], 0.0), row, in_rows, classes
    )


@triton.jit
def _product(
    left: tl.tuple,
    right: tl.tuple,
    right_mask: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Chunk `program_id(1)` of some rows of `left @ right`, leaving out `right`'s rows beyond its mask."""
    inner = left[3]
    total = tl.zeros((left[0].shape[0], COLUMNS), left[0].dtype.element_ty)
    for step in range(tl.cdiv(inner, STEP)):
        index, inside = block_of(step, inner, STEP)
        if right_mask is not None:
            inside = tl.load(right_mask + index, inside, 0) != 0
        a = load_tile(left, step, STEP, 0.0)
        b = load_tile(rows_of(right, index, inside, WIDTH), tl.program_id(1), COLUMNS, 0.0)
        if total.dtype == tl.float64:
            total += tl.sum(a[:, :, None] * b[None, :, :], 1)
        else:
            total = tl.dot(a, b, total, input_precision="ieee")
    return total


@row_kernel
def head_gradients(
    hidden: tl.tuple,
    weight: tl.tuple,
    stats: tl.tensor,
    mask: tl.tensor,
    slopes: tl.tensor,
    upstream: tl.tensor,
    hidden_grad: tl.tensor,
    weight_grad: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The first programs write rows of `hidden_grad`, and the rest rows of `weight_grad`."""
    share = per_row(tl.load(upstream), rows)
    block = tl.program_id(0)
    if hidden_grad is not None:
        row, in_rows = block_of(block, rows, ROWS)
        block -= tl.cdiv(rows, ROWS)
        if block < 0:
            own = load_tile(rows_of(hidden, row, in_rows, WIDTH), tl.program_id(1), COLUMNS, 0.0)
            radial, kept = load_stat(stats, row, in_rows, 2), tl.load(mask + row, in_rows, 0)
            pull = _product((slopes + row * classes, in_rows, 1, classes), weight, None, WIDTH, COLUMNS, STEP)
            store_tile(
                hidden_grad, tl.where(kept[:, None], (pull - radial * own) * share, 0.0), row, in_rows, WIDTH
            )
    if weight_grad is not None:  # noqa: SIM102 (settled when compiling, unlike the next)
        if block >= 0:
            column, in_classes = block_of(block, classes, ROWS)
            push = _product((slopes + column, in_classes, classes, rows), hidden, mask, WIDTH, COLUMNS, STEP)
            store_tile(weight_grad, push * share, column, in_classes, WIDTH)


def launch_gradients(grads: Gradients, upstream: Tensor, tile: dict[str, int], *head: Tensor) -> None:
    """Fill those of `grads` that are not None. `head` is the first five arguments of `head_gradients`."""
    hidden, weight, stats, mask, slopes = head
    width = hidden.shape[1]
    if blocks := sum(math.ceil(grad.shape[0] / tile["ROWS"]) for grad in grads if grad is not None):
        args = strided(hidden), strided(weight), stats, mask, slopes, upstream, *grads, *slopes.shape
        launch(head_gradients, (blocks, math.ceil(width / tile["COLUMNS"])), *args, WIDTH=width, **tile)
