"""Cross-entropy against hard or soft targets, with optional weights per row."""

import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import launch, uses_kernels
from fastecb.kernels.losses import usual_lines
from fastecb.kernels.losses.checks import check_matrix, check_row_weight, check_target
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


def cross_entropy(logits: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Tensor:
    """The mean over all rows of `weight * -sum(target * log_softmax(logits))`.

    `target` is a label for each row, or probabilities shaped like `logits`. `weight` is a float or a bool
    for each row; a row of weight 0 counts as 0 whatever it holds.
    """
    if weight is None and (loss := usual_lines.hard_cross_entropy(logits, target)) is not None:
        return loss
    check_matrix("logits", logits)
    check_target(target, logits)
    if weight is not None:
        check_row_weight("weight", weight, "logits", logits)
    if (
        usual_lines.serve(logits, logits)
        and (loss := usual_lines.cross_entropy(logits, target, weight)) is not None
    ):
        return loss
    if not uses_kernels(logits):
        return reference.cross_entropy(logits, target, weight=weight)
    return _fused(logits, target, weight)[0]


@triton.jit
def _surprise(log_probs: tl.tensor, soft: tl.tensor) -> tl.tensor:
    """`-log_probs`, but 0 for a banned class that the target leaves empty."""
    return tl.where((soft == 0) & (log_probs == -float("inf")), 0.0, -log_probs)


@row_kernel
def cross_entropy_forward(
    logits: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    loss: tl.tensor,
    stats: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    row_stride: tl.tensor,
    class_stride: tl.tensor,
    target_row_stride: tl.tensor,
    target_class_stride: tl.tensor,
    weight_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    starts, targets = logits + row * row_stride, target + row * target_row_stride
    top, total, _ = softmax_stats(starts, in_rows, class_stride, classes, 1.0, COLUMNS, CHUNKS)
    log_total = tl.log(total)
    if target_class_stride is None:
        label = tl.load(targets, in_rows, 0).to(tl.int64)
        is_class = (label >= 0) & (label < classes)
        chosen = tl.load(starts + label * class_stride, in_rows & is_class, 0.0).to(top.dtype)
        mass = tl.where(is_class, 1.0, float("nan")).to(top.dtype)
        losses = mass * (log_total - (chosen - top))
    else:
        mass, losses = tl.zeros_like(top), tl.zeros_like(top)
        for chunk in range(CHUNKS):
            tile = load_tile(starts, in_rows, class_stride, chunk, classes, COLUMNS, -float("inf"))
            soft = load_tile(targets, in_rows, target_class_stride, chunk, classes, COLUMNS, 0.0)
            mass += tl.sum(soft, 1)
            losses += tl.sum(soft * _surprise(tile - top[:, None] - log_total[:, None], soft), 1)
    if weight is None:
        store_stats(stats, row, in_rows, (top, log_total, mass))
    else:
        factor = tl.load(weight + row * weight_stride, in_rows, 0).to(top.dtype)
        losses = tl.where((factor != 0) | (tl.abs(losses) < float("inf")), losses, 0.0)
        store_stats(stats, row, in_rows, (top, log_total, mass, losses))
        losses *= factor
    store_mean(loss, stats, counter, losses, in_rows, rows, COLUMNS)


@row_kernel
def cross_entropy_backward(
    logits: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    upstream: tl.tensor,
    logits_grad: tl.tensor,
    target_grad: tl.tensor,
    weight_grad: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    row_stride: tl.tensor,
    class_stride: tl.tensor,
    target_row_stride: tl.tensor,
    target_class_stride: tl.tensor,
    weight_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    chunk, targets = tl.program_id(1), target + row * target_row_stride
    tile = load_tile(logits + row * row_stride, in_rows, class_stride, chunk, classes, COLUMNS, 0.0)
    log_probs = tile - load_stat(stats, row, in_rows, 0) - load_stat(stats, row, in_rows, 1)
    if target_class_stride is None:
        column = chunk * COLUMNS + tl.arange(0, COLUMNS)
        soft = (column[None, :] == tl.load(targets, in_rows, 0).to(tl.int32)[:, None]).to(tile.dtype)
    else:
        soft = load_tile(targets, in_rows, target_class_stride, chunk, classes, COLUMNS, 0.0)
    share = per_row(tl.load(upstream), rows)
    if weight is None:
        factor = tl.full((ROWS, 1), 1.0, tile.dtype)
    else:
        factor = tl.load(weight + row * weight_stride, in_rows, 0).to(tile.dtype)[:, None]
    if logits_grad is not None:
        slope = tl.exp(log_probs) * load_stat(stats, row, in_rows, 2) - soft
        store_tile(logits_grad, tl.where(factor == 0, 0.0, slope * factor * share), row, in_rows, classes)
    if target_grad is not None:
        slope = _surprise(log_probs, soft)
        store_tile(target_grad, tl.where(factor == 0, 0.0, slope * factor * share), row, in_rows, classes)
    if weight_grad is not None:
        store_tile(weight_grad, load_stat(stats, row, in_rows, 3) * share, row, in_rows, 1)


def _strides(logits: Tensor, target: Tensor, weight: Tensor | None) -> tuple[int | None, ...]:
    """The kernels know hard targets by their having no class stride."""
    target_strides = (*target.stride(), None)[:2]
    return *logits.stride(), *target_strides, None if weight is None else weight.stride()[0]


def _forward(logits: Tensor, target: Tensor, weight: Tensor | None) -> list[Tensor]:
    results, shape = allocate_loss(logits), logits.shape
    tiling = tiling_for(*shape)
    args = logits, target, weight, *results, tiling.counter(logits), *shape, *_strides(logits, target, weight)
    launch(cross_entropy_forward, tiling.forward_grid, *args, **tiling.options)
    return results


def _backward(
    grads: Gradients, upstream: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None, stats: Tensor
) -> None:
    shape = logits.shape
    tiling = tiling_for(*shape)
    args = logits, target, weight, stats, upstream, *grads, *shape, *_strides(logits, target, weight)
    launch(cross_entropy_backward, tiling.backward_grid, *args, **tiling.options)


_fused = fuse(
    "cross_entropy",
    allocate=allocate_loss,
    forward=_forward,
    save=lambda inputs, results: ((*inputs, results[1]), ()),
    backward=_backward,
    differentiable=3,
)
