"""What the row-wise losses share: their tiling, softmax statistics and the mean over rows.

A program takes `ROWS` rows and walks them in `CHUNKS` chunks of `COLUMNS` classes. Forward leaves a few
statistics of each row in a `(rows, STATS)` tensor, which makes backward one elementwise pass.

A kernel gets each input `strided`, and takes its program's part with `rows_of`.
"""

from functools import lru_cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastecb.kernels.launch import accumulator, launch
from fastecb.kernels.losses.fuse import Gradients
from fastecb.kernels.losses.last_program import counter_for, is_last_program

_STATS = 8
STATS = tl.constexpr(_STATS)
_PARTIAL_SUM = tl.constexpr(_STATS - 1)  # row i of this column holds program i's share of the loss

_LARGEST_TILE = 4096
_CHUNK = tl.constexpr(_LARGEST_TILE)  # the columns of a row that takes several chunks
_LONE_TILE = 2048  # up to here one program is quicker than several that must meet
_ENOUGH_PROGRAMS = 512

# A short last batch would otherwise compile everything again.
row_kernel = triton.jit(do_not_specialize=["rows"])


@lru_cache(maxsize=1024)
def tiling_for(rows: int, classes: int) -> tuple[int, dict[str, int]]:
    """How many programs cover the rows, and the options of their launch."""
    columns = min(max(triton.next_power_of_2(classes), 32), _LARGEST_TILE)
    all_rows = max(triton.next_power_of_2(rows), 32)
    if all_rows * columns <= _LONE_TILE:
        block = all_rows
    else:
        block = min(max(all_rows // _ENOUGH_PROGRAMS, 128 // columns, 1), _LARGEST_TILE // columns)
    programs, chunks = max(triton.cdiv(rows, block), 1), triton.cdiv(classes, columns)
    warps = min(max(block * columns // 256, 1), 8)
    return programs, {"ROWS": block, "COLUMNS": columns, "CHUNKS": chunks, "num_warps": warps}


def allocate_loss(logits: Tensor, *_: Any) -> list[Tensor]:
    """The loss and the row statistics."""
    loss = logits.new_empty((), dtype=accumulator(logits.dtype))
    return [loss, loss.new_empty(logits.shape[0], _STATS)]


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor and its strides, as one argument of a kernel."""
    return None if tensor is None else (tensor, *tensor.stride())


def launch_forward(kernel: Any, logits: Tensor, *others: Tensor | None, **constants: Any) -> list[Tensor]:
    results, (programs, options) = allocate_loss(logits), tiling_for(*logits.shape)
    counter, inputs = counter_for(logits) if programs > 1 else None, map(strided, (logits, *others))
    launch(kernel, (programs,), *results, counter, *logits.shape, *inputs, **options, **constants)
    return results


def launch_backward(kernel: Any, grads: Gradients, upstream: Tensor, *saved: Any, **constants: Any) -> None:
    """`saved` is forward's inputs, then its statistics."""
    *inputs, stats = saved
    programs, options = tiling_for(*inputs[0].shape)
    args = upstream, stats, *grads, *inputs[0].shape, *map(strided, inputs)
    launch(kernel, (programs, options["CHUNKS"]), *args, **options, **constants)


@triton.jit
def block_of(index: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tuple:
    """The 64-bit indices of block number `index`, and which of them are below `count`."""
    indices = tl.cast(index, tl.int64) * SIZE + tl.arange(0, SIZE)
    return indices, indices < count


@triton.jit
def rows_of(matrix: tl.tuple, row: tl.tensor, in_rows: tl.tensor, columns: tl.tensor) -> tuple:
    """Some rows of a `strided` matrix: where they start, which exist, their stride and their length."""
    return matrix[0] + row * matrix[1], in_rows, matrix[2], columns


@triton.jit
def load_each(vector: tl.tuple, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Elements of a `strided` vector, and 0 for those not `inside`."""
    return tl.load(vector[0] + index * vector[1], inside, 0)


@triton.jit
def load_at(rows: tl.tuple, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """One element of each row."""
    return tl.load(rows[0] + column * rows[2], inside, 0.0)


@triton.jit
def load_tile(rows: tl.tuple, chunk: tl.tensor, COLUMNS: tl.constexpr, PADDING: tl.constexpr) -> tl.tensor:
    """One chunk of the rows, widened to at least float32."""
    starts, in_rows, stride, columns = rows
    column = chunk * COLUMNS + tl.arange(0, COLUMNS)
    inside = in_rows[:, None] & (column < columns)[None, :]
    tile = tl.load(starts[:, None] + column.to(tl.int64)[None, :] * stride, inside, PADDING)
    if tile.dtype != tl.float64:
        tile = tile.to(tl.float32)
    if COLUMNS == _CHUNK:
        tile += 0.0  # Triton crashes on a loop that reduces a bare load (its pull request 11682).
    return tile


@triton.jit
def store_tile(
    matrix: tl.tensor, tile: tl.tensor, row: tl.tensor, in_rows: tl.tensor, columns: tl.tensor
) -> None:
    """Write chunk `program_id(1)` of some rows of a contiguous matrix."""
    column = tl.program_id(1) * tile.shape[1] + tl.arange(0, tile.shape[1])
    inside = in_rows[:, None] & (column < columns)[None, :]
    tl.store(matrix + row[:, None] * columns + column[None, :], tile, inside)


@triton.jit
def load_stat(stats: tl.tensor, row: tl.tensor, in_rows: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """One statistic of each row, as a column."""
    return tl.load(stats + row * STATS + INDEX, in_rows, 0.0)[:, None]


@triton.jit
def store_stats(stats: tl.tensor, row: tl.tensor, in_rows: tl.tensor, values: tl.tuple) -> None:
    for index in tl.static_range(len(values)):
        tl.store(stats + row * STATS + index, values[index], in_rows)


@triton.jit
def extend_softmax(top: tl.tensor, total: tl.tensor, tile: tl.tensor, sharpness: tl.tensor) -> tuple:
    """Take `tile` into each row's running maximum and sum of `exp(sharpness * (x - maximum))`.

    Also returns the factor that rescaled the old sum, and the terms that were added.
    """
    new_top = tl.maximum(top, tl.max(tile, 1))
    shift = tl.where(new_top == -float("inf"), 0.0, new_top)  # every class so far may be banned
    rescale = tl.exp((top - shift) * sharpness)
    terms = tl.exp((tile - shift[:, None]) * sharpness)
    return new_top, total * rescale + tl.sum(terms, 1), rescale, terms


@triton.jit
def first_index(tile: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Where each row first holds its `value`."""
    index = tl.arange(0, tile.shape[1])[None, :]
    return tl.min(tl.where(tile == value[:, None], index, tile.shape[1]), 1)


@triton.jit
def softmax_stats(rows: tl.tuple, sharpness: tl.tensor, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr) -> tuple:
    """Each row's maximum, its sum of `exp(sharpness * (x - maximum))` and its argmax.

    The first two stay apart: added into a log-sum-exp, logits of 1e4 would leave three digits.
    """
    dtype: tl.constexpr = tl.float64 if rows[0].dtype.element_ty == tl.float64 else tl.float32
    top = tl.full(rows[0].shape, -float("inf"), dtype)
    total = tl.zeros(top.shape, dtype)
    label = tl.zeros(top.shape, tl.int32)
    for chunk in range(CHUNKS):
        tile = load_tile(rows, chunk, COLUMNS, -float("inf"))
        new_top, total, _rescale, _terms = extend_softmax(top, total, tile, sharpness)
        label = tl.where(new_top > top, chunk * COLUMNS + first_index(tile, new_top), label)
        top = new_top
    return top, total, label


@triton.jit
def per_row(value: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`value / rows`, where the mean of no rows is 0."""
    return value / tl.maximum(rows, 1).to(value.dtype)


@triton.jit
def store_mean(
    loss: tl.tensor,
    stats: tl.tensor,
    counter: tl.tensor,
    losses: tl.tensor,
    in_rows: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Store the mean of every program's `losses`. A lone program needs no `counter`."""
    share = tl.sum(tl.where(in_rows, losses, 0.0), 0)
    if counter is None:
        tl.store(loss, per_row(share, rows))
    else:
        tl.store(stats + tl.program_id(0).to(tl.int64) * STATS + _PARTIAL_SUM, share)
        if is_last_program(counter):
            tile: tl.constexpr = losses.shape[0] * COLUMNS
            at_once: tl.constexpr = tile if tile < 1024 else 1024  # Triton 3.4's `min` gives no constant
            sums = tl.zeros((at_once,), share.dtype)
            for block in range(tl.cdiv(tl.num_programs(0), at_once)):
                program, exists = block_of(block, tl.num_programs(0), at_once)
                sums += tl.load(stats + program * STATS + _PARTIAL_SUM, exists, 0.0, volatile=True)
            tl.store(loss, per_row(tl.sum(sums, 0), rows))
