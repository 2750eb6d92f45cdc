"""PyTorch's cross-entropy, with its class weights, ignored rows and smoothing.

A row's loss is `-sum(c * log_softmax(logits))`, where `c = weight * lerp(target, 1 / classes, smoothing)`.
"""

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
    store_chunk,
    store_reduced,
    strided_map,
)
from fastecb.kernels.losses.rows import block_of, load_at, load_each, load_tile, row_kernel, softmax_stats


@triton.jit
def _class_weights(
    weight: tl.tuple, column: tl.tensor, is_class: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    if weight is None:
        found = is_class.to(dtype)
    else:
        found = load_each(weight, column.to(tl.int64), is_class).to(dtype)
    return found


@triton.jit
def _read_labels(targets: tl.tuple, weight: tl.tuple, ignored: tl.tensor, dtype: tl.constexpr) -> tuple:
    """Each row's label, whether it counts, and its class's weight: NaN if there is no such class."""
    labels, in_rows, _, classes = targets
    label = tl.load(labels, in_rows, 0)
    counts, is_class = in_rows & (label != ignored), (label >= 0) & (label < classes)
    own = _class_weights(weight, label, counts & is_class, dtype)
    return tl.where(is_class, label, 0), counts, tl.where(counts & ~is_class, float("nan"), own)


@triton.jit
def _spread(
    targets: tl.tuple, weight: tl.tuple, chunk: tl.tensor, smoothing: tl.tensor,
    SOFT: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One chunk of `c`, less a hard label's own part."""
    column, classes = chunk * COLUMNS + tl.arange(0, COLUMNS), targets[3]
    share = tl.zeros((targets[0].shape[0], COLUMNS), smoothing.dtype) + smoothing / classes
    if SOFT:
        share += (1 - smoothing) * load_tile(targets, chunk, COLUMNS, 0.0)
    return share * _class_weights(weight, column, column < classes, smoothing.dtype)[None, :]


@row_kernel
def class_cross_entropy_forward(
    loss: tl.tensor, divisor: tl.tensor, sums: tl.tensor, counter: tl.tensor,
    logits: tl.tuple, target: tl.tuple, weight: tl.tuple, rows: tl.tensor, sizes: tl.tuple,
    ignored: tl.tensor, smoothing: tl.float64,
    SOFT: tl.constexpr, SMOOTH: tl.constexpr, REDUCTION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    scores, targets = map_rows(logits, row, in_rows, sizes), map_rows(target, row, in_rows, sizes)
    top, total, _ = softmax_stats(scores, 1.0, COLUMNS, CHUNKS)
    log_total, smooth = tl.log(total), tl.full((), smoothing, top.dtype)
    losses, own = tl.zeros_like(top), tl.zeros_like(top) + 1
    if SOFT or SMOOTH:
        for chunk in range(CHUNKS):
            spread = _spread(targets, weight, chunk, smooth, SOFT, COLUMNS)
            gap = load_tile(scores, chunk, COLUMNS, 0.0) - top[:, None]
            losses += tl.sum(spread * (log_total[:, None] - gap), 1)
    if not SOFT:
        label, counts, own = _read_labels(targets, weight, ignored, top.dtype)
        chosen = load_at(scores, label, counts).to(top.dtype)
        losses = tl.where(counts, losses + (1 - smooth) * own * (log_total - (chosen - top)), 0.0)
    store_reduced(loss, divisor, sums, counter, losses, own, row, in_rows, REDUCTION)


@row_kernel
def class_cross_entropy_backward(
    divisor: tl.tensor, upstream: tl.tuple, grad: tl.tuple, target_grad: tl.tuple,
    logits: tl.tuple, target: tl.tuple, weight: tl.tuple, rows: tl.tensor, sizes: tl.tuple,
    ignored: tl.tensor, smoothing: tl.float64,
    SOFT: tl.constexpr, SMOOTH: tl.constexpr, REDUCTION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    scores, targets = map_rows(logits, row, in_rows, sizes), map_rows(target, row, in_rows, sizes)
    top, total, _ = softmax_stats(scores, 1.0, COLUMNS, CHUNKS)
    log_total, smooth = tl.log(total), tl.full((), smoothing, top.dtype)
    share, mass = load_each(upstream, row, in_rows), tl.zeros_like(top)
    if REDUCTION == MEAN:
        share /= tl.load(divisor)
    if not SOFT:
        label, counts, own = _read_labels(targets, weight, ignored, top.dtype)
        share, own = tl.where(counts, share, 0.0), (1 - smooth) * own
        mass += own
    if SOFT or SMOOTH:
        for chunk in range(CHUNKS):
            mass += tl.sum(_spread(targets, weight, chunk, smooth, SOFT, COLUMNS), 1)
    for chunk in range(CHUNKS):
        column = chunk * COLUMNS + tl.arange(0, COLUMNS)
        tile = load_tile(scores, chunk, COLUMNS, 0.0)
        log_probs = tile - top[:, None] - log_total[:, None]
        slope = tl.exp(log_probs) * mass[:, None]
        if SOFT or SMOOTH:
            slope -= _spread(targets, weight, chunk, smooth, SOFT, COLUMNS)
        if not SOFT:
            slope -= tl.where(column[None, :] == label[:, None], own[:, None], 0.0)
        if grad is not None:
            store_chunk(map_rows(grad, row, in_rows, sizes), slope * share[:, None], chunk)
        if target_grad is not None:
            weights = _class_weights(weight, column, column < sizes[0], top.dtype)
            slope = (smooth - 1) * weights[None, :] * log_probs * share[:, None]
            store_chunk(map_rows(target_grad, row, in_rows, sizes), slope, chunk)


def _shared_arguments(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float, reduction: int
) -> tuple[Any, ...]:
    layout, is_soft = layout_of(logits), target.is_floating_point()
    inputs = strided_map(logits), strided_map(target if is_soft else target[:, None]), flat(weight)
    return *inputs, layout.rows, layout.sizes, int(ignored), smoothing, is_soft, smoothing > 0, int(reduction)


def _allocate(logits: Tensor, *inputs: Any) -> list[Tensor]:
    loss = allocate_reduced(logits, inputs[-1])
    return [loss, loss.new_empty(())]


def _forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float, reduction: int
) -> list[Tensor]:
    results, layout = _allocate(logits, reduction), layout_of(logits)
    shared = _shared_arguments(logits, target, weight, ignored, smoothing, reduction)
    args = *results, *layout.meeting(results[0]), *shared
    launch(class_cross_entropy_forward, layout.grid, *args, **layout.options)
    return results


def _backward(grads: Gradients, upstream: Tensor, *saved: Any) -> None:
    logits, target, weight, divisor, *options = saved
    layout, shared = layout_of(logits), _shared_arguments(logits, target, weight, *options)
    args = divisor, flat(upstream), *map(strided_map, grads), *shared
    launch(class_cross_entropy_backward, layout.grid, *args, **layout.options)


fused = fuse(
    "class_cross_entropy",
    allocate=_allocate,
    forward=_forward,
    save=lambda inputs, results: ((*inputs[:3], results[1]), tuple(map(float, inputs[3:]))),
    backward=_backward,
    differentiable=2,
    memory_format=torch.preserve_format,
)
