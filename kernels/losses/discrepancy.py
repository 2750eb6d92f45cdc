"""The discrepancy between two classifiers, as ECB and MCD use it."""

import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.losses import unguarded
from fastecb.kernels.losses.checks import check_matrix, check_partner
from fastecb.kernels.losses.fuse import Gradients, fuse
from fastecb.kernels.losses.rows import (
    allocate_loss,
    block_of,
    launch_backward,
    launch_forward,
    load_stat,
    load_tile,
    per_row,
    row_kernel,
    rows_of,
    softmax_stats,
    store_mean,
    store_stats,
    store_tile,
)

# A fused multiply-add rounds one side of a difference and not the other. Equal inputs would then differ
# by an ulp, whose sign is the whole gradient at p=1.
_OPTIONS = {"enable_fp_fusion": False}


def discrepancy(a: Tensor, b: Tensor, p: int = 1) -> Tensor:
    """The mean over rows and classes of `abs(softmax(a) - softmax(b)) ** p` (Saito et al., 2018).

    Args:
        a, b: Two classifiers' `(N, C)` logits. Both get a gradient.
        p: 1 or 2.

    Example:
        >>> discrepancy(torch.zeros(1, 2), torch.tensor([[99.0, 0.0]]))
        tensor(0.5000)
    """
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p!r}")
    check_matrix("a", a)
    check_partner("b", b, a.shape, "a", a)
    if unguarded.serves(a, b):
        return unguarded.discrepancy(a, b, p)
    return _fused(a, b, float(p))[0] if uses_kernels(a) else reference.discrepancy(a, b, p)


@triton.jit
def _probabilities(
    rows: tl.tuple, chunk: tl.tensor, top: tl.tensor, inverse_total: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    return tl.exp(load_tile(rows, chunk, COLUMNS, -float("inf")) - top) * inverse_total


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
    loss: tl.tensor,
    stats: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    SQUARED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    a_rows, b_rows = rows_of(a, row, in_rows, classes), rows_of(b, row, in_rows, classes)
    a_top, a_total, _ = softmax_stats(a_rows, 1.0, COLUMNS, CHUNKS)
    b_top, b_total, _ = softmax_stats(b_rows, 1.0, COLUMNS, CHUNKS)
    a_inverse, b_inverse = 1.0 / a_total, 1.0 / b_total
    sums, a_mean_slope, b_mean_slope = tl.zeros_like(a_top), tl.zeros_like(a_top), tl.zeros_like(a_top)
    for chunk in range(CHUNKS):
        a_probs = _probabilities(a_rows, chunk, a_top[:, None], a_inverse[:, None], COLUMNS)
        b_probs = _probabilities(b_rows, chunk, b_top[:, None], b_inverse[:, None], COLUMNS)
        difference = a_probs - b_probs
        slope = _slope(difference, SQUARED)
        sums += tl.sum(difference * difference if SQUARED else tl.abs(difference), 1)
        a_mean_slope += tl.sum(a_probs * slope, 1)
        b_mean_slope += tl.sum(b_probs * slope, 1)
    store_stats(stats, row, in_rows, (a_top, a_inverse, a_mean_slope, b_top, b_inverse, b_mean_slope))
    store_mean(loss, stats, counter, sums / classes, in_rows, rows, COLUMNS)


@row_kernel
def discrepancy_backward(
    upstream: tl.tensor,
    stats: tl.tensor,
    a_grad: tl.tensor,
    b_grad: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    SQUARED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    a_rows, b_rows = rows_of(a, row, in_rows, classes), rows_of(b, row, in_rows, classes)
    a_top, a_inverse = load_stat(stats, row, in_rows, 0), load_stat(stats, row, in_rows, 1)
    b_top, b_inverse = load_stat(stats, row, in_rows, 3), load_stat(stats, row, in_rows, 4)
    a_probs = _probabilities(a_rows, tl.program_id(1), a_top, a_inverse, COLUMNS)
    b_probs = _probabilities(b_rows, tl.program_id(1), b_top, b_inverse, COLUMNS)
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
    return launch_forward(discrepancy_forward, a, b, SQUARED=p == 2, **_OPTIONS)


def _backward(grads: Gradients, upstream: Tensor, a: Tensor, b: Tensor, stats: Tensor, p: float) -> None:
    launch_backward(discrepancy_backward, grads, upstream, a, b, stats, SQUARED=p == 2, **_OPTIONS)


_fused = fuse(
    "discrepancy",
    allocate=allocate_loss,
    forward=_forward,
    save=lambda inputs, results: ((*inputs[:2], results[1]), inputs[2:]),
    backward=_backward,
    differentiable=2,
)
