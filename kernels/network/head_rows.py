"""Cosine heads' forward kernels, from hidden features to a loss. A program holds one row's logits.

They also leave each head's `slopes` and `stats` as `head_gradients` reads them, so it is all of backward.
"""

import triton
import triton.language as tl

from fastecb.kernels.losses.head_logits import floored
from fastecb.kernels.losses.rows import STATS, block_of, row_kernel, store_mean


@triton.jit
def _logits(
    hidden: tl.tensor, weight: tl.tensor, classes: tl.tensor,
    SCALE: tl.constexpr, WIDTH: tl.constexpr, CLASSES: tl.constexpr, STEP: tl.constexpr,
) -> tuple:  # fmt: skip
    """This program's logits, 0 beyond the last class, and the norm of its row."""
    dtype: tl.constexpr = hidden.dtype.element_ty
    column = tl.arange(0, CLASSES)[:, None]
    hidden += tl.program_id(0).to(tl.int64) * WIDTH
    products, squares = tl.zeros((CLASSES, STEP), dtype), tl.zeros((1, STEP), dtype)
    for step in tl.range((WIDTH + STEP - 1) // STEP, loop_unroll_factor=2):
        index = step * STEP + tl.arange(0, STEP)[None, :]
        features = tl.load(hidden + index, index < WIDTH, 0.0)
        products += features * tl.load(
            weight + column * WIDTH + index, (column < classes) & (index < WIDTH), 0.0
        )
        squares += features * features
    norm = tl.sqrt(tl.sum(squares))
    return tl.sum(products, 1) * (SCALE / floored(norm)), norm


@triton.jit
def _softmax(logits: tl.tensor, classes: tl.tensor) -> tuple:
    """The probabilities and their logarithms."""
    shifted = tl.where(tl.arange(0, logits.shape[0]) < classes, logits, -float("inf"))
    shifted -= tl.max(shifted, 0)
    terms = tl.exp(shifted)
    total = tl.sum(terms, 0)
    return terms / total, shifted - tl.log(total)


@triton.jit
def _store_slopes(
    slopes: tl.tensor, stats: tl.tensor, slope: tl.tensor, logits: tl.tensor, norm: tl.tensor,
    classes: tl.tensor, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """From the row's derivative by its logits: that by its products, and that through its norm."""
    row, column, divisor = tl.program_id(0).to(tl.int64), tl.arange(0, slope.shape[0]), floored(norm)
    tl.store(slopes + row * classes + column, slope * (SCALE / divisor), column < classes)
    radial = tl.sum(slope * logits, 0) / (divisor * divisor)
    tl.store(stats + row * STATS + 2, tl.where(norm < divisor, 0.0, radial))


@triton.jit
def _store_loss(
    loss: tl.tensor, stats: tl.tensor, kept: tl.tensor, counter: tl.tensor, value: tl.tensor, rows: tl.tensor
) -> None:
    row, in_rows = block_of(tl.program_id(0), rows, 1)
    tl.store(kept + row, in_rows)
    store_mean(loss, stats, counter, tl.zeros((1,), value.dtype) + value, in_rows, rows, 256)


@row_kernel
def head_cross_entropy_forward(
    hidden: tl.tensor, weight: tl.tensor, slopes: tl.tensor, stats: tl.tensor, labels: tl.tensor,
    kept: tl.tensor, loss: tl.tensor, counter: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    SCALE: tl.constexpr, WIDTH: tl.constexpr, CLASSES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    label = tl.load(labels + tl.program_id(0)).to(tl.int64)
    logits, norm = _logits(hidden, weight, classes, SCALE, WIDTH, CLASSES, STEP)
    probs, log_probs = _softmax(logits, classes)
    is_label = tl.arange(0, CLASSES) == label
    fault = tl.where((label >= 0) & (label < classes), 0.0, float("nan"))
    _store_slopes(slopes, stats, tl.where(is_label, probs - 1, probs) + fault, logits, norm, classes, SCALE)
    _store_loss(loss, stats, kept, counter, fault - tl.sum(tl.where(is_label, log_probs, 0.0), 0), rows)


@row_kernel
def head_discrepancy_forward(
    a_hidden: tl.tensor, a_weight: tl.tensor, a_slopes: tl.tensor, a_stats: tl.tensor,
    b_hidden: tl.tensor, b_weight: tl.tensor, b_slopes: tl.tensor, b_stats: tl.tensor,
    kept: tl.tensor, loss: tl.tensor, counter: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    SCALE: tl.constexpr, WIDTH: tl.constexpr, CLASSES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    a_logits, a_norm = _logits(a_hidden, a_weight, classes, SCALE, WIDTH, CLASSES, STEP)
    b_logits, b_norm = _logits(b_hidden, b_weight, classes, SCALE, WIDTH, CLASSES, STEP)
    a_probs, _ = _softmax(a_logits, classes)
    b_probs, _ = _softmax(b_logits, classes)
    gap = a_probs - b_probs
    sign = tl.where(gap > 0, 1.0, tl.where(gap < 0, -1.0, gap)) / classes
    a_slope = a_probs * (sign - tl.sum(a_probs * sign, 0))
    b_slope = b_probs * (tl.sum(b_probs * sign, 0) - sign)
    _store_slopes(a_slopes, a_stats, a_slope, a_logits, a_norm, classes, SCALE)
    _store_slopes(b_slopes, b_stats, b_slope, b_logits, b_norm, classes, SCALE)
    _store_loss(loss, a_stats, kept, counter, tl.sum(tl.abs(gap), 0) / classes, rows)
