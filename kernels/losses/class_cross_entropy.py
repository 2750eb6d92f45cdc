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
    row_offsets,
    store_chunk,
    store_reduced,
    strides,
)
from fastecb.kernels.losses.rows import block_of, load_tile, row_kernel, softmax_stats


@triton.jit
def _class_weights(
    weight: tl.tensor, stride: tl.tensor, column: tl.tensor, is_class: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    if weight is None:
        found = is_class.to(dtype)
    else:
        found = tl.load(weight + column.to(tl.int64) * stride, is_class, 0.0).to(dtype)
    return found


@triton.jit
def _read_labels(
    labels: tl.tensor,
    in_rows: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    classes: tl.tensor,
    ignored: tl.tensor,
    dtype: tl.constexpr,
) -> tuple:
    """Each row's label, whether it counts, and its class's weight: NaN if there is no such class."""
    label = tl.load(labels, in_rows, 0)
    counts, is_class = in_rows & (label != ignored), (label >= 0) & (label < classes)
    own = _class_weights(weight, weight_stride, label, counts & is_class, dtype)
    return tl.where(is_class, label, 0), counts, tl.where(counts & ~is_class, float("nan"), own)


@triton.jit
def _spread(
    targets: tl.tensor,
    target_stride: tl.tensor,
    weights: tl.tensor,
    in_rows: tl.tensor,
    chunk: tl.tensor,
    classes: tl.tensor,
    smoothing: tl.tensor,
    SOFT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """One chunk of `c`, less a hard label's own part."""
    share = tl.zeros((in_rows.shape[0], COLUMNS), smoothing.dtype) + smoothing / classes
    if SOFT:
        share += (1 - smoothing) * load_tile(targets, in_rows, target_stride, chunk, classes, COLUMNS, 0.0)
    return share * weights[None, :]


@row_kernel
def class_cross_entropy_forward(
    logits: tl.tensor, target: tl.tensor, weight: tl.tensor,
    loss: tl.tensor, divisor: tl.tensor, sums: tl.tensor, counter: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, height: tl.tensor, width: tl.tensor,
    image_stride: tl.tensor, stride: tl.tensor, height_stride: tl.tensor, width_stride: tl.tensor,
    target_image: tl.tensor, target_stride: tl.tensor, target_height: tl.tensor, target_width: tl.tensor,
    weight_stride: tl.tensor, ignored: tl.tensor, smoothing: tl.float64,
    SOFT: tl.constexpr, SMOOTH: tl.constexpr, REDUCTION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    starts = logits + row_offsets(row, height, width, image_stride, height_stride, width_stride)
    targets = target + row_offsets(row, height, width, target_image, target_height, target_width)
    top, total, _ = softmax_stats(starts, in_rows, stride, classes, 1.0, COLUMNS, CHUNKS)
    log_total, smooth = tl.log(total), tl.full((), smoothing, top.dtype)
    losses, own = tl.zeros_like(top), tl.zeros_like(top) + 1
    if SOFT or SMOOTH:
        for chunk in range(CHUNKS):
            column = chunk * COLUMNS + tl.arange(0, COLUMNS)
            weights = _class_weights(weight, weight_stride, column, column < classes, top.dtype)
            spread = _spread(targets, target_stride, weights, in_rows, chunk, classes, smooth, SOFT, COLUMNS)
            gap = load_tile(starts, in_rows, stride, chunk, classes, COLUMNS, 0.0) - top[:, None]
            losses += tl.sum(spread * (log_total[:, None] - gap), 1)
    if not SOFT:
        label, counts, own = _read_labels(
            targets, in_rows, weight, weight_stride, classes, ignored, top.dtype
        )
        chosen = tl.load(starts + label * stride, counts, 0.0).to(top.dtype)
        losses = tl.where(counts, losses + (1 - smooth) * own * (log_total - (chosen - top)), 0.0)
    store_reduced(loss, divisor, sums, counter, losses, own, row, in_rows, REDUCTION)


@row_kernel
def class_cross_entropy_backward(
    logits: tl.tensor, target: tl.tensor, weight: tl.tensor, divisor: tl.tensor,
    upstream: tl.tensor, upstream_stride: tl.tensor, grad: tl.tensor, target_grad: tl.tensor,
    grad_image: tl.tensor, grad_stride: tl.tensor, grad_height: tl.tensor, grad_width: tl.tensor,
    other_image: tl.tensor, other_stride: tl.tensor, other_height: tl.tensor, other_width: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, height: tl.tensor, width: tl.tensor,
    image_stride: tl.tensor, stride: tl.tensor, height_stride: tl.tensor, width_stride: tl.tensor,
    target_image: tl.tensor, target_stride: tl.tensor, target_height: tl.tensor, target_width: tl.tensor,
    weight_stride: tl.tensor, ignored: tl.tensor, smoothing: tl.float64,
    SOFT: tl.constexpr, SMOOTH: tl.constexpr, REDUCTION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, in_rows = block_of(tl.program_id(0), rows, ROWS)
    starts = logits + row_offsets(row, height, width, image_stride, height_stride, width_stride)
    targets = target + row_offsets(row, height, width, target_image, target_height, target_width)
    top, total, _ = softmax_stats(starts, in_rows, stride, classes, 1.0, COLUMNS, CHUNKS)
    log_total, smooth = tl.log(total), tl.full((), smoothing, top.dtype)
    share, mass = tl.load(upstream + row * upstream_stride, in_rows, 0.0), tl.zeros_like(top)
    if REDUCTION == MEAN:
        share /= tl.load(divisor)
    if not SOFT:
        label, counts, own = _read_labels(
            targets, in_rows, weight, weight_stride, classes, ignored, top.dtype
        )
        share, own = tl.where(counts, share, 0.0), (1 - smooth) * own
        mass += own
    if SOFT or SMOOTH:
        for chunk in range(CHUNKS):
            column = chunk * COLUMNS + tl.arange(0, COLUMNS)
            weights = _class_weights(weight, weight_stride, column, column < classes, top.dtype)
            spread = _spread(targets, target_stride, weights, in_rows, chunk, classes, smooth, SOFT, COLUMNS)
            mass += tl.sum(spread, 1)
    grad_at = row_offsets(row, height, width, grad_image, grad_height, grad_width)
    other_at = row_offsets(row, height, width, other_image, other_height, other_width)
    for chunk in range(CHUNKS):
        column = chunk * COLUMNS + tl.arange(0, COLUMNS)
        tile = load_tile(starts, in_rows, stride, chunk, classes, COLUMNS, 0.0)
        log_probs = tile - top[:, None] - log_total[:, None]
        weights = _class_weights(weight, weight_stride, column, column < classes, top.dtype)
        slope = tl.exp(log_probs) * mass[:, None]
        if SOFT or SMOOTH:
            slope -= _spread(targets, target_stride, weights, in_rows, chunk, classes, smooth, SOFT, COLUMNS)
        if not SOFT:
            slope -= tl.where(column[None, :] == label[:, None], own[:, None], 0.0)
        if grad is not None:
            store_chunk(grad + grad_at, slope * share[:, None], in_rows, grad_stride, chunk, classes)
        if target_grad is not None:
            slope = (smooth - 1) * weights[None, :] * log_probs * share[:, None]
            store_chunk(target_grad + other_at, slope, in_rows, other_stride, chunk, classes)


def _shared_arguments(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float, reduction: int
) -> tuple[Any, ...]:
    is_soft = target.is_floating_point()
    image, *place = strides(target)
    target_strides = (image, *place) if is_soft else (image, 0, *place[:2])
    return (
        *strides(logits),
        *target_strides,
        flat(weight)[1],
        ignored,
        smoothing,
        is_soft,
        smoothing > 0,
        reduction,
    )


def _allocate(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float, reduction: int
) -> list[Tensor]:
    loss = allocate_reduced(logits, reduction)
    return [loss, loss.new_empty(())]


def _forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float, reduction: int
) -> list[Tensor]:
    inputs = logits, target, weight, ignored, smoothing, reduction
    results, layout = _allocate(*inputs), layout_of(logits)
    args = *inputs[:3], *results, *layout.meeting(results[0]), *layout.sizes, *_shared_arguments(*inputs)
    launch(class_cross_entropy_forward, layout.grid, *args, **layout.options)
    return results


def _backward(
    grads: Gradients,
    upstream: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor: Tensor,
    ignored: float,
    smoothing: float,
    reduction: float,
) -> None:
    layout = layout_of(logits)
    shared = _shared_arguments(logits, target, weight, int(ignored), smoothing, int(reduction))
    written = *grads, *strides(grads[0]), *strides(grads[1])
    args = logits, target, weight, divisor, *flat(upstream), *written, *layout.sizes, *shared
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
