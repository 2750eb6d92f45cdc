"""Projection to queries, keys and values, whose backward joins their gradients in one pass."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

from fastecb.kernels.launch import launch
from fastecb.kernels.network.tiling import Tiling, tile_columns, tile_offsets, total


@triton.jit
def _join(
    query: tl.tensor, key: tl.tensor, value: tl.tensor,
    joined: tl.tensor, partials: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    column, inside = tile_columns(COLUMNS, BLOCK_COLUMNS)
    for part in tl.static_range(3):
        source = query if part == 0 else (key if part == 1 else value)
        bias_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
        for tile in tl.range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0), num_stages=4):
            offsets, mask = tile_offsets(tile, rows, column, COLUMNS, BLOCK_ROWS)
            grad = tl.load(source + offsets, mask, 0)
            offsets, _ = tile_offsets(tile, rows, column, 3 * COLUMNS, BLOCK_ROWS)
            tl.store(joined + part * COLUMNS + offsets, grad, mask)
            bias_grad += grad.to(ACC)
        tl.store(partials + (tl.program_id(0) * 3 + part) * COLUMNS + column, tl.sum(bias_grad, 0), inside)


class _SplitHeads(torch.autograd.Function):
    """`projected` already includes `bias`, which is passed only to receive its gradient."""

    @staticmethod
    def forward(
        ctx: Any, projected: torch.Tensor, bias: torch.Tensor, heads: int
    ) -> tuple[torch.Tensor, ...]:
        return projected.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        # Attention's fused kernels already lay their gradients out token by token, so nothing is copied.
        query, key, value = (grad.transpose(1, 2).contiguous() for grad in grads)
        images, tokens, heads, head_width = query.shape
        joined = query.new_empty((images, tokens, 3 * heads * head_width))
        tiling = Tiling.of((images, tokens, heads * head_width), query.dtype, 256)
        partials = tiling.per_column(query, tiling.strips[0], 3)
        launch(_join, tiling.strips, query, key, value, joined, partials, tiling.rows, **tiling.constants)
        return joined, total(partials).flatten(), None


def query_key_value(
    x: torch.Tensor, projection: nn.Linear, heads: int, cast_bias: torch.Tensor | None = None
) -> tuple[torch.Tensor, ...]:
    """`projection(x)` as three tensors of (images, heads, tokens, head width).

    `cast_bias` is the projection's bias in the product's dtype, from a caller that casts many at once.
    """
    bias = (projection.bias if cast_bias is None else cast_bias).detach()
    return _SplitHeads.apply(F.linear(x, projection.weight, bias), projection.bias, heads)
