"""GELU, to the precision of its dtype, fused with the bias before it."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastecb.kernels.launch import launch
from fastecb.kernels.network.tiling import Tiling, tile_columns, tile_offsets, total

_TILE_COLUMNS = 256


@triton.jit
def _tail(a: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """The chance that a standard normal exceeds `a >= 0`, as precisely as the `STORED` dtype can show.

    The polynomials are minimax fits of its base-2 logarithm up to 6, and go on falling beyond. That for
    bf16 is within 0.05% of it. That for float32 is within 3e-8, also when multiplied by `a`.
    """
    if STORED.is_fp64():
        tail = 0.5 - 0.5 * tl.erf(a * 0.7071067811865476)
    elif STORED.is_bf16():
        log = (4.59379782e-3 - 2.09455301e-4 * a) * a - 4.35741178e-2
        tail = tl.exp2(((log * a - 0.470895943) * a - 1.14633459) * a - 1)
    else:
        log = ((2.67303812e-5 - 1.71405876e-6 * a) * a - 1.30234393e-4) * a - 2.60699856e-4
        log = (log * a + 7.20803504e-3) * a - 5.25825935e-2
        tail = tl.exp2(((log * a - 0.459184923) * a - 1.15110721) * a - 1)
    return tail


@triton.jit
def gelu_forward(
    x: tl.tensor, bias: tl.tensor, output: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    column, inside = tile_columns(COLUMNS, BLOCK_COLUMNS)
    offsets, mask = tile_offsets(tl.program_id(0), rows, column, COLUMNS, BLOCK_ROWS)
    value = tl.load(x + offsets, mask).to(ACC) + tl.load(bias + column, inside)[None, :]
    size = tl.abs(value)
    tl.store(output + offsets, tl.maximum(value, 0) - size * _tail(size, output.dtype.element_ty), mask)


@triton.jit
def gelu_backward(
    x: tl.tensor, bias: tl.tensor, grad: tl.tensor, x_grad: tl.tensor, partials: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    column, inside = tile_columns(COLUMNS, BLOCK_COLUMNS)
    offset = tl.load(bias + column, inside, 0)[None, :]
    bias_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0), num_stages=3):
        offsets, mask = tile_offsets(tile, rows, column, COLUMNS, BLOCK_ROWS)
        value = tl.load(x + offsets, mask, 0).to(ACC) + offset
        size = tl.abs(value)
        density = tl.exp2(-0.7213475204444817 * value * value - 1.3257480647361592)  # the normal's, in base 2
        slope = _tail(size, x.dtype.element_ty) - size * density
        result = tl.load(grad + offsets, mask, 0).to(ACC) * tl.where(value > 0, 1 - slope, slope)
        bias_grad += result
        tl.store(x_grad + offsets, result, mask)
    tl.store(partials + tl.program_id(0) * COLUMNS + column, tl.sum(bias_grad, 0), inside)


class _BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        output = torch.empty_like(x)
        tiling = Tiling.of(x.shape, x.dtype, _TILE_COLUMNS, warps=8)
        if x.dtype != torch.float64:  # more rows then share a bias, but `erf` has no registers to spare
            tiling = tiling._replace(block_rows=8 * tiling.block_rows)
        launch(gelu_forward, tiling.tiles, x, bias, output, tiling.rows, **tiling.constants)
        ctx.save_for_backward(x, bias)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, bias = ctx.saved_tensors
        grad, x_grad = grads[0].contiguous(), torch.empty_like(x)
        tiling = Tiling.of(x.shape, x.dtype, _TILE_COLUMNS)
        partials = tiling.per_column(x, tiling.strips[0])
        launch(gelu_backward, tiling.strips, x, bias, grad, x_grad, partials, tiling.rows, **tiling.constants)
        return x_grad, total(partials).view(-1)  # Autograd would copy a tensor that a recorded launch holds.


def bias_gelu(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """`gelu(x + bias)`."""
    return _BiasGelu.apply(x, bias)
