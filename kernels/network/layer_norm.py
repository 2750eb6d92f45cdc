"""A transformer's residual sum fused with the bias and LayerScale before it and the layer norm after it."""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import nn

from fastecb.kernels.launch import launch
from fastecb.kernels.network.tiling import Tiling, tile_columns, tile_offsets, total

WIDEST = 4096


class Branch(NamedTuple):
    """What a block adds to the stream: `(product + bias) * scale`."""

    product: torch.Tensor
    bias: torch.Tensor | None
    scale: torch.Tensor | None


@triton.jit
def _standardise(
    value: tl.tensor, mask: tl.tensor, COLUMNS: tl.constexpr, EPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    centred = tl.where(mask, value - tl.sum(value, 1)[:, None] / COLUMNS, 0)
    inverse_std = 1 / tl.sqrt(tl.sum(centred * centred, 1)[:, None] / COLUMNS + EPS)
    return centred * inverse_std, inverse_std


@triton.jit
def _row_of(
    vector: tl.tensor | None, column: tl.tensor, inside: tl.tensor, ABSENT: tl.constexpr
) -> tl.tensor:
    return (
        tl.full((1, 1), ABSENT, tl.float32)
        if vector is None
        else tl.load(vector + column, inside, 0)[None, :]
    )


@triton.jit
def _every(
    tile: tl.tensor, offsets: tl.tensor, mask: tl.tensor, column: tl.tensor,
    EVERY: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's offsets and mask in a matrix that holds only one row in `EVERY`."""
    if EVERY > 1:
        row = (tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
        offsets, mask = (row // EVERY).to(tl.int64) * COLUMNS + column[None, :], mask & (row % EVERY == 0)
    return offsets, mask


@triton.jit
def layer_norm_forward(
    stream: tl.tensor, earlier: tl.tensor | None, earlier_bias: tl.tensor | None,
    earlier_scale: tl.tensor | None, branch: tl.tensor, branch_bias: tl.tensor | None,
    scale: tl.tensor | None, weight: tl.tensor, bias: tl.tensor, summed: tl.tensor | None, normed: tl.tensor,
    rows: tl.tensor, PERIOD: tl.constexpr, EVERY: tl.constexpr, EPS: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    """Programs walk many tiles, or the parameters would be a third of all that they move."""
    column, inside = tile_columns(COLUMNS, BLOCK_COLUMNS)
    earlier_offset, offset = _row_of(earlier_bias, column, inside, 0), _row_of(branch_bias, column, inside, 0)
    earlier_factor, factor = _row_of(earlier_scale, column, inside, 1), _row_of(scale, column, inside, 1)
    gain, shift = _row_of(weight, column, inside, 1), _row_of(bias, column, inside, 0)
    stages: tl.constexpr = 3 if BLOCK_COLUMNS <= 1024 else 1  # wider rows would fill the shared memory
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0), num_stages=stages):
        offsets, mask = tile_offsets(tile, rows, column, COLUMNS, BLOCK_ROWS)
        if PERIOD is None:
            value = tl.load(stream + offsets, mask, 0).to(ACC)
        else:
            row = (tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)) % PERIOD
            value = tl.load(stream + row[:, None] * COLUMNS + column[None, :], mask, 0).to(ACC)
        if earlier is not None:
            value += (tl.load(earlier + offsets, mask, 0).to(ACC) + earlier_offset) * earlier_factor
        value += (tl.load(branch + offsets, mask, 0).to(ACC) + offset) * factor
        if summed is not None:
            places, wanted = _every(tile, offsets, mask, column, EVERY, COLUMNS, BLOCK_ROWS)
            tl.store(summed + places, value, wanted)
        standard, _ = _standardise(value, mask, COLUMNS, EPS)
        tl.store(normed + offsets, standard * gain + shift, mask)


@triton.jit
def layer_norm_backward(
    summed: tl.tensor, weight: tl.tensor, summed_grad: tl.tensor, normed_grad: tl.tensor,
    branch: tl.tensor | None, branch_bias: tl.tensor | None, scale: tl.tensor | None,
    stream_grad: tl.tensor, branch_grad: tl.tensor, partials: tl.tensor, rows: tl.tensor, EPS: tl.constexpr,
    EVERY: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:  # fmt: skip
    column, inside = tile_columns(COLUMNS, BLOCK_COLUMNS)
    gain = tl.load(weight + column, inside, 0)[None, :]
    branch_bias_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
    weight_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
    bias_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
    if scale is not None:
        factor = tl.load(scale + column, inside, 0)
        scale_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
    for tile in range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0)):
        offsets, mask = tile_offsets(tile, rows, column, COLUMNS, BLOCK_ROWS)
        value = tl.load(summed + offsets, mask, 0).to(ACC)
        upstream = tl.load(normed_grad + offsets, mask, 0).to(ACC)
        places, wanted = _every(tile, offsets, mask, column, EVERY, COLUMNS, BLOCK_ROWS)
        grad = tl.load(summed_grad + places, wanted, 0).to(ACC)
        if scale is not None:
            unscaled = tl.load(branch + offsets, mask, 0).to(ACC)
        standard, inverse_std = _standardise(value, mask, COLUMNS, EPS)
        weight_grad += upstream * standard
        bias_grad += upstream
        upstream *= gain
        common = tl.sum(upstream, 1)[:, None] + standard * tl.sum(upstream * standard, 1)[:, None]
        grad += (upstream - common / COLUMNS) * inverse_std
        branch_bias_grad += grad
        tl.store(stream_grad + offsets, grad, mask)
        if scale is not None:
            scale_grad += grad * unscaled
            grad *= factor[None, :]
        tl.store(branch_grad + offsets, grad, mask)
    partials += tl.program_id(0) * (3 if scale is None else 4) * COLUMNS + column
    column_grad = tl.sum(branch_bias_grad, 0)
    if scale is not None:
        through_bias = column_grad * tl.load(branch_bias + column, inside, 0)
        tl.store(partials + 3 * COLUMNS, tl.sum(scale_grad, 0) + through_bias, inside)
        column_grad *= factor
    tl.store(partials, column_grad, inside)
    tl.store(partials + COLUMNS, tl.sum(weight_grad, 0), inside)
    tl.store(partials + 2 * COLUMNS, tl.sum(bias_grad, 0), inside)


def _whole_rows(x: torch.Tensor, dtype: torch.dtype) -> tuple[Tiling, tuple[int, int]]:
    """With half the usual strips: each has eight warps, and whole rows of parameters and sums to move."""
    tiling = Tiling.of(x.shape, dtype, WIDEST, warps=8)
    return tiling, (triton.cdiv(tiling.strips[0], 2), 1)


def _forward(
    stream: torch.Tensor, branches: list[Branch], norm: nn.LayerNorm, sums: Literal["all", "first", "none"]
) -> tuple[Any, torch.Tensor]:
    *earlier, last = (part._replace(product=part.product.contiguous()) for part in branches)
    stream, normed = stream.contiguous(), torch.empty_like(last.product)
    shape, every = (normed[:, :1].shape, normed.shape[1]) if sums == "first" else (normed.shape, 1)
    summed = None if sums == "none" else stream.new_empty(shape)
    tiling, grid = _whole_rows(normed, stream.dtype)
    launch(
        layer_norm_forward, grid, stream, *(earlier[0] if earlier else [None] * 3), *last, norm.weight,
        norm.bias, summed, normed, tiling.rows, EVERY=every, EPS=norm.eps, **tiling.constants,
        PERIOD=None if stream.shape == normed.shape else stream.shape[-2],
    )  # fmt: skip
    return summed, normed


class _AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: torch.Tensor, branch: torch.Tensor, branch_bias: torch.Tensor | None,
        weight: torch.Tensor, bias: torch.Tensor, scale: torch.Tensor | None, norm: nn.LayerNorm,
        first_only: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        branch = branch.contiguous()
        summed, normed = _forward(stream, [Branch(branch, branch_bias, scale)], norm, "all")
        # Only the scale's gradient needs the branch, so without one it is neither kept nor read again.
        ctx.save_for_backward(
            summed, weight, *([None] * 3 if scale is None else [branch, branch_bias, scale])
        )
        ctx.eps = norm.eps
        return summed[:, :1].clone() if first_only else summed, normed

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        summed, weight, branch, branch_bias, scale = ctx.saved_tensors
        summed_grad, normed_grad = (grad.contiguous() for grad in grads)
        stream_grad, branch_grad = torch.empty_like(summed), torch.empty_like(normed_grad)
        tiling, grid = _whole_rows(summed, summed.dtype)
        partials = tiling.per_column(summed, grid[0], 3 if scale is None else 4)
        launch(
            layer_norm_backward, grid, summed, weight, summed_grad, normed_grad, branch, branch_bias,
            scale, stream_grad, branch_grad, partials, tiling.rows, EPS=ctx.eps,
            EVERY=summed.numel() // summed_grad.numel(), **tiling.constants,
        )  # fmt: skip
        sums = total(partials)
        branch_bias_grad = sums[0] if ctx.needs_input_grad[2] else None
        scale_grad = None if scale is None else sums[3]
        return stream_grad, branch_grad, branch_bias_grad, sums[1], sums[2], scale_grad, None, None


def add_layer_norm(
    stream: torch.Tensor,
    branch: torch.Tensor,
    branch_bias: torch.Tensor | None,
    norm: nn.LayerNorm,
    scale: torch.Tensor | None = None,
    *,
    first_only: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`stream + (branch + branch_bias) * scale` in the stream's dtype, and its `norm` in the branch's.

    A stream of one image serves every image of the branch. A scale needs a bias. With `first_only` the sum
    is that of each image's first token, so no gradient is padded with zeros for the others.
    """
    return _AddLayerNorm.apply(stream, branch, branch_bias, norm.weight, norm.bias, scale, norm, first_only)


def peek_layer_norm(stream: torch.Tensor, branch: Branch, norm: nn.LayerNorm) -> torch.Tensor:
    """With no graph: `add_layer_norm`'s norm alone. The sum is left to `add_two_layer_norm`."""
    return _forward(stream, [branch], norm, "none")[1]


def add_two_layer_norm(
    stream: torch.Tensor, first: Branch, second: Branch, norm: nn.LayerNorm, *, first_only: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """With no graph: `add_layer_norm` of two branches in turn."""
    return _forward(stream, [first, second], norm, "first" if first_only else "all")
