"""How a (rows, columns) matrix is cut up by kernels that stream it and sum its columns."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastecb.kernels.launch import accumulator, launch, triton_accumulator

# About four programs for each multiprocessor of a large GPU: enough loads in flight to fill the bus.
PROGRAMS = 512
TILE_ELEMENTS = 2048


class Tiling(NamedTuple):
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    dtype: torch.dtype
    warps: int
    most_strips: int

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: torch.dtype, widest: int, warps: int = 4) -> "Tiling":
        """The last dimension is the columns."""
        rows, columns = math.prod(shape[:-1]), shape[-1]
        block_columns = min(triton.next_power_of_2(columns), widest)
        block_rows, strips = TILE_ELEMENTS // block_columns, PROGRAMS // triton.cdiv(columns, block_columns)
        return cls(rows, columns, max(1, block_rows), block_columns, dtype, warps, strips)

    @property
    def tiles(self) -> tuple[int, int]:
        """The grid with one program a tile."""
        return triton.cdiv(self.rows, self.block_rows), triton.cdiv(self.columns, self.block_columns)

    @property
    def strips(self) -> tuple[int, int]:
        """The grid whose programs each walk down many tiles and leave one row of partial sums."""
        down, across = self.tiles
        tiles_each = triton.cdiv(down, max(1, self.most_strips))
        return triton.cdiv(down, tiles_each), across

    @property
    def constants(self) -> dict[str, object]:
        return {
            "COLUMNS": self.columns,
            "BLOCK_ROWS": self.block_rows,
            "BLOCK_COLUMNS": self.block_columns,
            "ACC": triton_accumulator(self.dtype),
            "num_warps": self.warps,
        }

    def per_column(self, like: torch.Tensor, *leading: int) -> torch.Tensor:
        return like.new_empty((*leading, self.columns), dtype=accumulator(self.dtype))


@triton.jit
def tile_columns(COLUMNS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return column, column < COLUMNS


@triton.jit
def tile_offsets(
    tile: tl.tensor, rows: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    offsets = row.to(tl.int64)[:, None] * COLUMNS + column[None, :]
    return offsets, (row < rows)[:, None] & (column < COLUMNS)[None, :]


@triton.jit
def sum_partials(
    partials: tl.tensor, strips: tl.tensor, column: tl.tensor, inside: tl.tensor,
    STRIDE: tl.constexpr, BLOCK_STRIPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    strip = tl.arange(0, BLOCK_STRIPS)[:, None]
    return tl.sum(
        tl.load(partials + strip * STRIDE + column[None, :], (strip < strips) & inside[None, :], 0), 0
    )


@triton.jit
def _total(
    partials: tl.tensor, totals: tl.tensor, strips: tl.tensor,
    COLUMNS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_STRIPS: tl.constexpr,
) -> None:  # fmt: skip
    column, inside = tile_columns(COLUMNS, BLOCK_COLUMNS)
    tl.store(totals + column, sum_partials(partials, strips, column, inside, COLUMNS, BLOCK_STRIPS), inside)


def total(partials: torch.Tensor) -> torch.Tensor:
    """`partials.sum(0)`, in one load for each program."""
    totals = partials.new_empty(partials.shape[1:])
    columns, block_strips = totals.numel(), triton.next_power_of_2(len(partials))
    block_columns = min(triton.next_power_of_2(columns), max(8, TILE_ELEMENTS // block_strips))
    launch(
        _total, (1, triton.cdiv(columns, block_columns)), partials, totals, len(partials),
        COLUMNS=columns, BLOCK_COLUMNS=block_columns, BLOCK_STRIPS=block_strips, num_warps=8,
    )  # fmt: skip
    return totals
