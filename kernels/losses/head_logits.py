"""A tile of a cosine head's logits, in IEEE arithmetic, for both passes of the fused head."""

import triton
import triton.language as tl

from fastecb.kernels.losses.rows import block_of, load_tile, rows_of
from fastecb.kernels.reference import NORM_EPS

_NORM_EPS = tl.constexpr(NORM_EPS)
_WARPS = tl.constexpr(4)  # Triton's default, which the head keeps


@triton.jit
def floored(norm: tl.tensor) -> tl.tensor:
    eps = tl.full((), _NORM_EPS, norm.dtype)
    return tl.where(norm < eps, eps, norm)


@triton.jit
def _products_by_lanes(
    hidden: tl.tuple,
    weight: tl.tuple,
    block: tl.tensor,
    classes: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple:
    """For small tiles. A warp's lanes divide the width, where `tl.dot` has each thread walk all of it.

    The last axis is `STEP` features for each warp in turn, and each warp has classes of its own. Both
    operands span it, so they get one layout: no load waits behind a barrier or goes through shared memory.
    """
    rows: tl.constexpr = hidden[0].shape[0]
    per_warp: tl.constexpr = CLASSES // _WARPS
    place = tl.arange(0, _WARPS * STEP)[None, None, :]
    column = (
        tl.cast(block, tl.int64) * CLASSES + tl.arange(0, per_warp)[None, :, None] * _WARPS + place // STEP
    )
    starts, inside = hidden[0][:, None, None], hidden[1][:, None, None]
    products = tl.zeros((rows, per_warp, _WARPS * STEP), DTYPE)
    squares = tl.zeros((rows, 1, _WARPS * STEP), DTYPE)
    for step in tl.range((WIDTH + STEP - 1) // STEP, loop_unroll_factor=4):
        index = (step * STEP + place % STEP).to(tl.int64)
        features = tl.load(starts + index * hidden[2], inside & (index < WIDTH), 0.0).to(DTYPE)
        weights = weight[0] + (column * weight[1] + index * weight[2])
        products += features * tl.load(weights, (column < classes) & (index < WIDTH), 0.0).to(DTYPE)
        squares += features * features
    warp_squares = tl.sum(tl.reshape(squares, (rows, _WARPS, STEP)), 2)  # the same in every warp
    return tl.sum(tl.reshape(products, (rows, CLASSES, STEP)), 2), tl.max(warp_squares, 1)


@triton.jit
def cosine_logits(
    hidden: tl.tuple,
    weight: tl.tuple,
    block: tl.tensor,
    classes: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
    STEP: tl.constexpr,
    DOT: tl.constexpr,
) -> tuple:
    """Some rows' logits for one block of classes, -inf beyond the last class, and those rows' norms."""
    column, in_classes = block_of(block, classes, CLASSES)
    if DOT:
        products = tl.zeros((hidden[0].shape[0], CLASSES), scale.dtype)
        terms = tl.zeros((hidden[0].shape[0], STEP), scale.dtype)
        for step in range((WIDTH + STEP - 1) // STEP):
            features = load_tile(hidden, step, STEP, 0.0)
            weights = load_tile(rows_of(weight, column, in_classes, WIDTH), step, STEP, 0.0)
            products = tl.dot(features, tl.trans(weights), products, input_precision="ieee")
            terms += features * features
        squares = tl.sum(terms, 1)
    else:
        products, squares = _products_by_lanes(
            hidden, weight, block, classes, scale.dtype, WIDTH, CLASSES, STEP
        )
    norm = tl.sqrt(squares)
    return tl.where(in_classes[None, :], products * (scale / floored(norm))[:, None], -float("inf")), norm
