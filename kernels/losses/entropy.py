"""Mean entropy, for entropy minimisation and MME."""

from functools import partial

import triton.language as tl
from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.losses import unguarded
from fastecb.kernels.losses.checks import check_matrix
from fastecb.kernels.losses.fuse import fuse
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


def entropy(logits: Tensor) -> Tensor:
    """The mean over rows of `-sum(p * log(p))`, where `p = softmax(logits)`.

    Args:
        logits: `(N, C)`.

    Example:
        >>> entropy(torch.zeros(4, 2))
        tensor(0.6931)
    """
    check_matrix("logits", logits)
    if unguarded.serves(logits) and (loss := unguarded.entropy(logits)) is not None:
        return loss
    return _fused(logits)[0] if uses_kernels(logits) else reference.entropy(logits)


@row_kernel
def entropy_forward(
    loss: tl.tensor,
    stats: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    logits: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    own = rows_of(logits, row, in_rows, classes)
    top, total, _ = softmax_stats(own, 1.0, COLUMNS, CHUNKS)
    moment = tl.zeros_like(top)
    for chunk in range(CHUNKS):
        gap = load_tile(own, chunk, COLUMNS, -float("inf")) - top[:, None]
        moment += tl.sum(tl.where(gap == -float("inf"), 0.0, tl.exp(gap) * gap), 1)
    log_total = tl.log(total)
    entropies = log_total - moment / total
    store_stats(stats, row, in_rows, (top, log_total, entropies))
    store_mean(loss, stats, counter, entropies, in_rows, rows, COLUMNS)


@row_kernel
def entropy_backward(
    upstream: tl.tensor,
    stats: tl.tensor,
    grad: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    logits: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    tile = load_tile(rows_of(logits, row, in_rows, classes), tl.program_id(1), COLUMNS, 0.0)
    log_probs = tile - load_stat(stats, row, in_rows, 0) - load_stat(stats, row, in_rows, 1)
    slope = -tl.exp(log_probs) * (log_probs + load_stat(stats, row, in_rows, 2))
    slope = tl.where(log_probs == -float("inf"), 0.0, slope)
    store_tile(grad, slope * per_row(tl.load(upstream), rows), row, in_rows, classes)


def _forward(logits: Tensor) -> list[Tensor]:
    return launch_forward(entropy_forward, logits)


_fused = fuse(
    "entropy",
    allocate=allocate_loss,
    forward=_forward,
    save=lambda inputs, results: ((inputs[0], results[1]), ()),
    backward=partial(launch_backward, entropy_backward),
    differentiable=1,
)
