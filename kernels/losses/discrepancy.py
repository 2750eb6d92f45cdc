"""The discrepancy between two classifiers, as ECB and MCD use it."""

import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import launch, uses_kernels
from fastecb.kernels.losses import usual_lines
from fastecb.kernels.losses.checks import check_matrix, check_partner
from fastecb.kernels.losses.fuse import Gradients, fuse
from fastecb.kernels.losses.rows import (
    allocate_loss,
    block_of,
    load_stat,
    load_tile,
    per_row,
    row_kernel,
    softmax_stats,
    store_mean,
    store_stats,
    store_tile,
    tiling_for,
)

# A fused multiply-add rounds one side of a difference and not the other. Equal inputs would then differ
# by an ulp, whose sign is the whole gradient at p=1.
_OPTIONS = {"enable_fp_fusion": False}


def discrepancy(a: Tensor, b: Tensor, p: int = 1) -> Tensor:
    """The mean over rows and classes of `abs(softmax(a) - softmax(b)) ** p`, for `p` of 1 or 2."""
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p!r}")
    if usual_lines.serve(a, b) and a.ndim == 2:
        return usual_lines.discrepancy(a, b, p)
    check_matrix("a", a)
    check_partner("b", b, a.shape, "a", a)
    return _fused(a, b, float(p))[0] if uses_kernels(a) else reference.discrepancy(a, b, p)


@triton.jit
def _probabilities(
    starts: tl.tensor,
    in_rows: tl.tensor,
    stride: tl.tensor,
    chunk: tl.tensor,
    classes: tl.tensor,
    top: tl.tensor,
    inverse_total: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    tile = load_tile(starts, in_rows, stride, chunk, classes, COLUMNS, -float("inf"))
    return tl.exp(tile - top) * inverse_total


@triton.jit
def _slope(difference: tl.tensor, SQUARED: tl.constexpr) -> tl.tensor:
    """The derivative of `abs(difference) ** p`."""
    return (
        2 * difference
        if SQUARED
        else tl.where(difference > 0, 1.0, tl.where(difference < 0, -1.0, difference))
    )


@row_kernel
def discrepancy_forward(
    a: tl.tensor,
    b: tl.tensor,
    loss: tl.tensor,
    stats: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    a_row_stride: tl.tensor,
    a_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_stride: tl.tensor,
    SQUARED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    a_starts, b_starts = a + row * a_row_stride, b + row * b_row_stride
    a_top, a_total, _ = softmax_stats(a_starts, in_rows, a_stride, classes, 1.0, COLUMNS, CHUNKS)
    b_top, b_total, _ = softmax_stats(b_starts, in_rows, b_stride, classes, 1.0, COLUMNS, CHUNKS)
    a_inverse, b_inverse = 1.0 / a_total, 1.0 / b_total
    sums, a_mean_slope, b_mean_slope = tl.zeros_like(a_top), tl.zeros_like(a_top), tl.zeros_like(a_top)
    for chunk in range(CHUNKS):
        a_probs = _probabilities(
            a_starts, in_rows, a_stride, chunk, classes, a_top[:, None], a_inverse[:, None], COLUMNS
        )
        b_probs = _probabilities(
            b_starts, in_rows, b_stride, chunk, classes, b_top[:, None], b_inverse[:, None], COLUMNS
        )
        difference = a_probs - b_probs
        slope = _slope(difference, SQUARED)
        sums += tl.sum(difference * difference if SQUARED else tl.abs(difference), 1)
        a_mean_slope += tl.sum(a_probs * slope, 1)
        b_mean_slope += tl.sum(b_probs * slope, 1)
    store_stats(stats, row, in_rows, (a_top, a_inverse, a_mean_slope, b_top, b_inverse, b_mean_slope))
    store_mean(loss, stats, counter, sums / classes, in_rows, rows, COLUMNS)


@row_kernel
def discrepancy_backward(
    a: tl.tensor,
    b: tl.tensor,
    stats: tl.tensor,
    upstream: tl.tensor,
    a_grad: tl.tensor,
    b_grad: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    a_row_stride: tl.tensor,
    a_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_stride: tl.tensor,
    SQUARED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    chunk, a_starts, b_starts = tl.program_id(1), a + row * a_row_stride, b + row * b_row_stride
    a_top, a_inverse = load_stat(stats, row, in_rows, 0), load_stat(stats, row, in_rows, 1)
    b_top, b_inverse = load_stat(stats, row, in_rows, 3), load_stat(stats, row, in_rows, 4)
    a_probs = _probabilities(a_starts, in_rows, a_stride, chunk, classes, a_top, a_inverse, COLUMNS)
    b_probs = _probabilities(b_starts, in_rows, b_stride, chunk, classes, b_top, b_inverse, COLUMNS)
    slope = _slope(a_probs - b_probs, SQUARED)
    share = per_row(tl.load(upstream), rows) / classes
    if a_grad is not None:
        store_tile(
            a_grad, a_probs * (slope - load_stat(stats, row, in_rows, 2)) * share, row, in_rows, classes
        )
    if b_grad is not None:
        store_tile(
            b_grad, b_probs * (load_stat(stats, row, in_rows, 5) - slope) * share, row, in_rows, classes
        )


def _forward(a: Tensor, b: Tensor, p: float) -> list[Tensor]:
    results, shape = allocate_loss(a), a.shape
    tiling = tiling_for(*shape)
    args = a, b, *results, tiling.counter(a), *shape, *a.stride(), *b.stride(), p == 2
    launch(discrepancy_forward, tiling.forward_grid, *args, **tiling.options, **_OPTIONS)
    return results


def _backward(grads: Gradients, upstream: Tensor, a: Tensor, b: Tensor, stats: Tensor, p: float) -> None:
    shape = a.shape
    tiling = tiling_for(*shape)
    args = a, b, stats, upstream, *grads, *shape, *a.stride(), *b.stride(), p == 2
    launch(discrepancy_backward, tiling.backward_grid, *args, **tiling.options, **_OPTIONS)


_fused = fuse(
    "discrepancy",
    allocate=allocate_loss,
    forward=_forward,
    save=lambda inputs, results: ((*inputs[:2], results[1]), inputs[2:]),
    backward=_backward,
    differentiable=2,
)
