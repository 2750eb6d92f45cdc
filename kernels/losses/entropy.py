"""Mean entropy, for entropy minimisation and MME."""

import triton.language as tl
from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import launch, uses_kernels
from fastecb.kernels.losses import usual_lines
from fastecb.kernels.losses.checks import check_matrix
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


def entropy(logits: Tensor) -> Tensor:
    """The mean over rows of `-sum(p * log(p))`, where `p = softmax(logits)`."""
    check_matrix("logits", logits)
    if usual_lines.serve(logits, logits) and (loss := usual_lines.entropy(logits)) is not None:
        return loss
    return _fused(logits)[0] if uses_kernels(logits) else reference.entropy(logits)


@row_kernel
def entropy_forward(
    logits: tl.tensor,
    loss: tl.tensor,
    stats: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    row_stride: tl.tensor,
    class_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    starts = logits + row * row_stride
    top, total, _ = softmax_stats(starts, in_rows, class_stride, classes, 1.0, COLUMNS, CHUNKS)
    moment = tl.zeros_like(top)
    for chunk in range(CHUNKS):
        gap = load_tile(starts, in_rows, class_stride, chunk, classes, COLUMNS, -float("inf")) - top[:, None]
        moment += tl.sum(tl.where(gap == -float("inf"), 0.0, tl.exp(gap) * gap), 1)
    log_total = tl.log(total)
    entropies = log_total - moment / total
    store_stats(stats, row, in_rows, (top, log_total, entropies))
    store_mean(loss, stats, counter, entropies, in_rows, rows, COLUMNS)


@row_kernel
def entropy_backward(
    logits: tl.tensor,
    stats: tl.tensor,
    upstream: tl.tensor,
    grad: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    row_stride: tl.tensor,
    class_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    tile = load_tile(
        logits + row * row_stride, in_rows, class_stride, tl.program_id(1), classes, COLUMNS, 0.0
    )
    log_probs = tile - load_stat(stats, row, in_rows, 0) - load_stat(stats, row, in_rows, 1)
    slope = -tl.exp(log_probs) * (log_probs + load_stat(stats, row, in_rows, 2))
    slope = tl.where(log_probs == -float("inf"), 0.0, slope)
    store_tile(grad, slope * per_row(tl.load(upstream), rows), row, in_rows, classes)


def _forward(logits: Tensor) -> list[Tensor]:
    results, shape = allocate_loss(logits), logits.shape
    tiling = tiling_for(*shape)
    args = logits, *results, tiling.counter(logits), *shape, *logits.stride()
    launch(entropy_forward, tiling.forward_grid, *args, **tiling.options)
    return results


def _backward(grads: Gradients, upstream: Tensor, logits: Tensor, stats: Tensor) -> None:
    shape = logits.shape
    tiling = tiling_for(*shape)
    args = logits, stats, upstream, *grads, *shape, *logits.stride()
    launch(entropy_backward, tiling.backward_grid, *args, **tiling.options)


_fused = fuse(
    "entropy",
    allocate=allocate_loss,
    forward=_forward,
    save=lambda inputs, results: ((inputs[0], results[1]), ()),
    backward=_backward,
    differentiable=1,
)
