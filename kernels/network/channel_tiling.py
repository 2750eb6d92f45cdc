"""How batch norm's kernels cut up a channels-last batch: a matrix with a row for each pixel.

Every program that uses a sum over the batch adds up its partial sums for itself, so no launch goes on
that and no program waits for another. It is cheap because the programs are few and large.
"""

import torch
import triton
import triton.language as tl

from fastecb.kernels.network.tiling import Tiling
from fastecb.kernels.network.variants import current_variant

TILE_BYTES_PER_WARP = 32 * 16  # one widest load for each thread
MOST_STRIPS = 256
MULTIPROCESSORS_OFF_GPU = 132


def channel_tiling(x: torch.Tensor) -> Tiling:
    variant, columns = current_variant(), x.shape[1]
    multiprocessors = MULTIPROCESSORS_OFF_GPU
    if x.is_cuda:
        multiprocessors = torch.cuda.get_device_properties(x.device).multi_processor_count
    programs, warps = multiprocessors * variant.norm_programs_per_multiprocessor, variant.norm_warps
    block_columns = min(triton.next_power_of_2(columns), variant.norm_columns)
    block_rows = warps * TILE_BYTES_PER_WARP // x.element_size() // block_columns
    strips = min(programs // triton.cdiv(columns, block_columns), MOST_STRIPS)
    return Tiling(x.numel() // columns, columns, block_rows, block_columns, x.dtype, warps, strips)


def new_gates(x: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    """Room for one bit for each element, tile after tile."""
    return x.new_empty((*tiling.tiles, tiling.block_rows * tiling.block_columns // 8), dtype=torch.uint8)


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
