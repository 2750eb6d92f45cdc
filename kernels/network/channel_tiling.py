"""How batch norm's kernels cut up a channels-last batch: a matrix with a row for each pixel.

Every program that uses a sum over the batch adds up its partial sums for itself, so no launch goes on
that and no program waits for another. It is cheap because the programs are few and large.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastecb.kernels.launch import accumulator, triton_accumulator
from fastecb.kernels.network.variants import current_variant

TILE_BYTES_PER_WARP = 32 * 16  # one widest load for each thread
MOST_STRIPS = 256
MULTIPROCESSORS_OFF_GPU = 132


class ChannelTiling(NamedTuple):
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    programs: int
    warps: int
    dtype: torch.dtype

    @classmethod
    def of(cls, x: torch.Tensor) -> "ChannelTiling":
        variant, columns = current_variant(), x.shape[1]
        multiprocessors = MULTIPROCESSORS_OFF_GPU
        if x.is_cuda:
            multiprocessors = torch.cuda.get_device_properties(x.device).multi_processor_count
        block_columns = min(triton.next_power_of_2(columns), variant.norm_columns)
        elements = variant.norm_warps * TILE_BYTES_PER_WARP // x.element_size()
        return cls(
            x.numel() // columns, columns, elements // block_columns, block_columns,
            multiprocessors * variant.norm_programs_per_multiprocessor, variant.norm_warps, x.dtype,
        )  # fmt: skip

    @property
    def tiles(self) -> tuple[int, int]:
        return triton.cdiv(self.rows, self.block_rows), triton.cdiv(self.columns, self.block_columns)

    @property
    def grid(self) -> tuple[int, int]:
        """Each program walks a strip: evenly spaced tiles down its columns."""
        down, across = self.tiles
        tiles_each = triton.cdiv(down, min(max(1, self.programs // across), MOST_STRIPS))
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

    def per_channel(self, like: torch.Tensor, *leading: int) -> torch.Tensor:
        return like.new_empty((*leading, self.columns), dtype=accumulator(self.dtype))

    def gates(self, like: torch.Tensor) -> torch.Tensor:
        """Room for one bit for each element, tile after tile."""
        return like.new_empty((*self.tiles, self.block_rows * self.block_columns // 8), dtype=torch.uint8)


@triton.jit
def _gate_bytes(gates: tl.tensor, tile: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    return gates + (tile * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * BYTES + tl.arange(0, BYTES)


@triton.jit
def store_gates(gates: tl.tensor, tile: tl.tensor, is_open: tl.tensor, BYTES: tl.constexpr) -> None:
    bits = tl.reshape(is_open.to(tl.int32), (BYTES, 8)) << tl.arange(0, 8)[None, :]
    tl.store(_gate_bytes(gates, tile, BYTES), tl.sum(bits, 1).to(tl.uint8))


@triton.jit
def load_gates(
    gates: tl.tensor, tile: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    packed = tl.load(_gate_bytes(gates, tile, BLOCK_ROWS * BLOCK_COLUMNS // 8)).to(tl.int32)
    return tl.reshape(packed[:, None] & (1 << tl.arange(0, 8))[None, :], (BLOCK_ROWS, BLOCK_COLUMNS)) != 0
