"""What the losses over `(N, C, ...)` logits share. A row is one image, or one pixel of one.

Backward works each row's softmax out again, so forward keeps nothing that grows with the logits.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels.launch import accumulator
from fastecb.kernels.losses.last_program import counter_for, is_last_program
from fastecb.kernels.losses.rows import block_of, strided, tiling_for

REDUCTIONS = ("none", "sum", "mean")
NONE, MEAN = (tl.constexpr(REDUCTIONS.index(name)) for name in ("none", "mean"))
_PIXELS_AT_ONCE = 512


class Layout(NamedTuple):
    grid: tuple[int]
    rows: int
    sizes: tuple[int, int, int]  # Classes, height and width.
    options: dict[str, int]

    def meeting(self, loss: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Where several programs leave their sums, and the counter that tells the last of them."""
        if self.grid[0] == 1 or loss.ndim:
            return None, None
        return loss.new_empty(self.grid[0], 2), counter_for(loss)


def layout_of(logits: Tensor) -> Layout:
    return _layout(logits.shape, logits.ndim > 2 and logits.stride()[-1] < logits.stride()[1])


@lru_cache(maxsize=1024)
def _layout(shape: torch.Size, is_planar: bool) -> Layout:
    classes, height, width = (*shape[1:], 1, 1)[:3]
    rows = shape[0] * height * width
    if is_planar:  # Neighbouring threads take neighbouring pixels, and each walks the classes.
        options = {"ROWS": _PIXELS_AT_ONCE, "COLUMNS": 1, "CHUNKS": classes, "num_warps": 4}
    else:
        options = tiling_for(rows, classes)[1]
    sizes = classes, max(height, 1), max(width, 1)
    return Layout((max(triton.cdiv(rows, options["ROWS"]), 1),), rows, sizes, options)


def as_map(logits: Tensor) -> Tensor:
    """In at most four dimensions. Only a volume that was cropped along its middle ones is copied."""
    return logits.flatten(2, -2) if logits.ndim > 4 else logits


def row_shape(logits: Tensor) -> tuple[int, ...]:
    return logits.shape[0], *logits.shape[2:]


def strided_map(logits: Tensor | None) -> tuple[Any, ...] | None:
    """With the strides of its images, classes, lines and pixels."""
    return None if logits is None else (logits, *logits.stride(), 0, 0)[:5]


def flat(per_row: Tensor | None) -> tuple[Any, ...] | None:
    """A value for each row, or one for all, as a `strided` vector."""
    if per_row is not None and not per_row.ndim:
        return per_row, 0
    return strided(per_row if per_row is None or per_row.ndim == 1 else per_row.reshape(-1))


def allocate_reduced(logits: Tensor, reduction: int) -> Tensor:
    shape = () if REDUCTIONS[reduction] != "none" else row_shape(logits)
    return logits.new_empty(shape, dtype=accumulator(logits.dtype))


@triton.jit
def map_rows(logits: tl.tuple, row: tl.tensor, in_rows: tl.tensor, sizes: tl.tuple) -> tuple:
    """As `rows_of`, for a `strided_map`."""
    pointer, image_stride, stride, height_stride, width_stride = logits
    classes, height, width = sizes
    line = row // width
    offsets = line // height * image_stride + line % height * height_stride + row % width * width_stride
    return pointer + offsets, in_rows, stride, classes


@triton.jit
def store_chunk(rows: tl.tuple, tile: tl.tensor, chunk: tl.tensor) -> None:
    starts, in_rows, stride, classes = rows
    column = chunk * tile.shape[1] + tl.arange(0, tile.shape[1])
    inside = in_rows[:, None] & (column < classes)[None, :]
    tl.store(starts[:, None] + column.to(tl.int64)[None, :] * stride, tile, inside)


@triton.jit
def _store_quotient(
    loss: tl.tensor, divisor: tl.tensor, total: tl.tensor, count: tl.tensor, REDUCTION: tl.constexpr
) -> None:
    if divisor is None:
        count = tl.maximum(count, 1.0)
    else:
        tl.store(divisor, count)
    tl.store(loss, total / count if REDUCTION == MEAN else total)


@triton.jit
def store_reduced(
    loss: tl.tensor,
    divisor: tl.tensor,
    sums: tl.tensor,
    counter: tl.tensor,
    losses: tl.tensor,
    counts: tl.tensor,
    row: tl.tensor,
    in_rows: tl.tensor,
    REDUCTION: tl.constexpr,
) -> None:
    """A mean is over the sum of `counts`, which goes to `divisor`. With none, the mean of nothing is 0."""
    if REDUCTION == NONE:
        tl.store(loss + row, losses, in_rows)
    else:
        total, count = tl.sum(tl.where(in_rows, losses, 0.0), 0), tl.sum(tl.where(in_rows, counts, 0.0), 0)
        if counter is None:
            _store_quotient(loss, divisor, total, count, REDUCTION)
        else:
            own = sums + 2 * tl.program_id(0).to(tl.int64)
            tl.store(own, total)
            tl.store(own + 1, count)
            if is_last_program(counter):
                totals, all_counts = tl.zeros((128,), total.dtype), tl.zeros((128,), total.dtype)
                for block in range(tl.cdiv(tl.num_programs(0), 128)):
                    program, exists = block_of(block, tl.num_programs(0), 128)
                    totals += tl.load(sums + 2 * program, exists, 0.0, volatile=True)
                    all_counts += tl.load(sums + 2 * program + 1, exists, 0.0, volatile=True)
                _store_quotient(loss, divisor, tl.sum(totals, 0), tl.sum(all_counts, 0), REDUCTION)
