"""Cross-entropy against hard or soft targets, with optional weights per row.

With no target, the kernels take the prediction itself for one, which gives its entropy.
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.losses import unguarded
from fastecb.kernels.losses.checks import check_matrix, check_row_weight, check_target
from fastecb.kernels.losses.fuse import fuse
from fastecb.kernels.losses.rows import (
    allocate_loss,
    block_of,
    launch_backward,
    launch_forward,
    load_at,
    load_each,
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


def cross_entropy(logits: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Tensor:
    """The mean over all rows of `weight * -sum(target * log_softmax(logits))`.

    Args:
        logits: `(N, C)`.
        target: `N` labels, or `(N, C)` probabilities.
        weight: A float or a bool for each row. A row of weight 0 counts as 0, whatever it holds.

    Example:
        >>> cross_entropy(torch.zeros(2, 2), torch.tensor([0, -1]), weight=torch.tensor([True, False]))
        tensor(0.3466)
    """
    check_matrix("logits", logits)
    check_target(target, logits)
    if weight is not None:
        check_row_weight("weight", weight, "logits", logits)
    if unguarded.serves(logits) and (loss := unguarded.cross_entropy(logits, target, weight)) is not None:
        return loss
    if not uses_kernels(logits):
        return reference.cross_entropy(logits, target, weight=weight)
    return fused(logits, target, weight)[0]


@triton.jit
def _surprise(log_probs: tl.tensor, soft: tl.tensor) -> tl.tensor:
    """`-log_probs`, but 0 for a banned class that the target leaves empty."""
    return tl.where((soft == 0) & (log_probs == -float("inf")), 0.0, -log_probs)


@row_kernel
def cross_entropy_forward(
    loss: tl.tensor,
    stats: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    logits: tl.tuple,
    target: tl.tuple,
    weight: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    own = rows_of(logits, row, in_rows, classes)
    top, total, _ = softmax_stats(own, 1.0, COLUMNS, CHUNKS)
    log_total = tl.log(total)
    if target is None:
        mass = tl.zeros_like(top)
        for chunk in range(CHUNKS):
            gap = load_tile(own, chunk, COLUMNS, -float("inf")) - top[:, None]
            mass += tl.sum(tl.where(gap == -float("inf"), 0.0, tl.exp(gap) * gap), 1)
        losses = log_total - mass / total
        mass = -losses  # The entropy's slope, p * -H - p log p, then has cross-entropy's form.
    elif len(target) == 2:  # a vector of labels
        label = load_each(target, row, in_rows).to(tl.int64)
        is_class = (label >= 0) & (label < classes)
        chosen = load_at(own, label, in_rows & is_class).to(top.dtype)
        mass = tl.where(is_class, 1.0, float("nan")).to(top.dtype)
        losses = mass * (log_total - (chosen - top))
    else:
        mass, losses = tl.zeros_like(top), tl.zeros_like(top)
        for chunk in range(CHUNKS):
            tile = load_tile(own, chunk, COLUMNS, -float("inf"))
            soft = load_tile(rows_of(target, row, in_rows, classes), chunk, COLUMNS, 0.0)
            mass += tl.sum(soft, 1)
            losses += tl.sum(soft * _surprise(tile - top[:, None] - log_total[:, None], soft), 1)
    if weight is None:
        store_stats(stats, row, in_rows, (top, log_total, mass))
    else:
        factor = load_each(weight, row, in_rows).to(top.dtype)
        losses = tl.where((factor != 0) | (tl.abs(losses) < float("inf")), losses, 0.0)
        store_stats(stats, row, in_rows, (top, log_total, mass, losses))
        losses *= factor
    store_mean(loss, stats, counter, losses, in_rows, rows, COLUMNS)


@row_kernel
def cross_entropy_backward(
    upstream: tl.tensor,
    stats: tl.tensor,
    logits_grad: tl.tensor,
    target_grad: tl.tensor,
    weight_grad: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    logits: tl.tuple,
    target: tl.tuple,
    weight: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    chunk = tl.program_id(1)
    tile = load_tile(rows_of(logits, row, in_rows, classes), chunk, COLUMNS, 0.0)
    log_probs = tile - load_stat(stats, row, in_rows, 0) - load_stat(stats, row, in_rows, 1)
    if target is None:
        soft = tl.where(log_probs == -float("inf"), 0.0, tl.exp(log_probs) * log_probs)
    elif len(target) == 2:  # a vector of labels
        column = chunk * COLUMNS + tl.arange(0, COLUMNS)
        soft = (column[None, :] == load_each(target, row, in_rows).to(tl.int32)[:, None]).to(tile.dtype)
    else:
        soft = load_tile(rows_of(target, row, in_rows, classes), chunk, COLUMNS, 0.0)
    share = per_row(tl.load(upstream), rows)
    if weight is None:
        factor = tl.full((ROWS, 1), 1.0, tile.dtype)
    else:
        factor = load_each(weight, row, in_rows).to(tile.dtype)[:, None]
    if logits_grad is not None:
        slope = tl.exp(log_probs) * load_stat(stats, row, in_rows, 2) - soft
        store_tile(logits_grad, tl.where(factor == 0, 0.0, slope * factor * share), row, in_rows, classes)
    if target_grad is not None:
        slope = _surprise(log_probs, soft)
        store_tile(target_grad, tl.where(factor == 0, 0.0, slope * factor * share), row, in_rows, classes)
    if weight_grad is not None:
        store_tile(weight_grad, load_stat(stats, row, in_rows, 3) * share, row, in_rows, 1)


def _forward(logits: Tensor, target: Tensor | None, weight: Tensor | None) -> list[Tensor]:
    return launch_forward(cross_entropy_forward, logits, target, weight)


fused = fuse(
    "cross_entropy",
    allocate=allocate_loss,
    forward=_forward,
    save=lambda inputs, results: ((*inputs, results[1]), ()),
    backward=partial(launch_backward, cross_entropy_backward),
    differentiable=3,
)
