"""Batch norm fused with the residual sum and the ReLU that follow it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

from fastecb.kernels.network.batch_statistics import (
    Normalising,
    Peers,
    finish_gradient_moments,
    finish_moments,
    load_statistics,
)
from fastecb.kernels.network.channel_tiling import new_gates, store_gates
from fastecb.kernels.network.tiling import tile_columns, tile_offsets


@triton.jit
def _record_statistics(
    x: tl.tensor,
    partials: tl.tensor, pivots: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, batches: tl.tensor, statistics: tl.tensor, count: tl.tensor, strips: tl.tensor,
    BLOCK_STRIPS: tl.constexpr, EPS: tl.constexpr, MOMENTUM: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    finish_moments(
        partials, pivots, weight, bias, running_mean, running_var, batches, statistics, count, strips,
        BLOCK_STRIPS, EPS, MOMENTUM, COLUMNS, BLOCK_COLUMNS, ACC,
    )  # fmt: skip


@triton.jit
def _normalise(
    x: tl.tensor, shortcut: tl.tensor, shortcut_statistics: tl.tensor, output: tl.tensor, gates: tl.tensor,
    rows: tl.tensor,
    partials: tl.tensor, pivots: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, batches: tl.tensor, statistics: tl.tensor, count: tl.tensor, strips: tl.tensor,
    BLOCK_STRIPS: tl.constexpr, EPS: tl.constexpr, MOMENTUM: tl.constexpr,
    RELU: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    column, _ = tile_columns(COLUMNS, BLOCK_COLUMNS)
    scale, shift = finish_moments(
        partials, pivots, weight, bias, running_mean, running_var, batches, statistics, count, strips,
        BLOCK_STRIPS, EPS, MOMENTUM, COLUMNS, BLOCK_COLUMNS, ACC,
    )  # fmt: skip
    if shortcut_statistics is not None:
        shortcut_scale, shortcut_shift, _ = load_statistics(shortcut_statistics, column, COLUMNS)
        shift += shortcut_shift
    tiles = tl.cdiv(rows, BLOCK_ROWS)
    for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=5):
        tile = tiles - 1 - turn  # last rows first: the statistics pass left them in the cache
        offsets, mask = tile_offsets(tile, rows, column, COLUMNS, BLOCK_ROWS)
        value = tl.load(x + offsets, mask).to(ACC) * scale + shift
        if shortcut_statistics is not None:
            value += tl.load(shortcut + offsets, mask).to(ACC) * shortcut_scale
        elif shortcut is not None:
            value += tl.load(shortcut + offsets, mask).to(ACC)
        if gates is not None:
            store_gates(gates, tile, value > 0, BLOCK_ROWS * BLOCK_COLUMNS // 8)
        if RELU:
            value = tl.where(value < 0, 0, value)
        tl.store(output + offsets, value, mask)


@triton.jit
def _input_gradient(
    x: tl.tensor, grad: tl.tensor, x_grad: tl.tensor, rows: tl.tensor,
    partials: tl.tensor, statistics: tl.tensor, affine_grads: tl.tensor, count: tl.tensor, strips: tl.tensor,
    BLOCK_STRIPS: tl.constexpr, RANKS: tl.constexpr, GATE: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    column, _ = tile_columns(COLUMNS, BLOCK_COLUMNS)
    scale, shift, _ = load_statistics(statistics, column, COLUMNS)
    gain, slope, constant = finish_gradient_moments(
        partials, statistics, affine_grads, count, strips, BLOCK_STRIPS, RANKS, COLUMNS, BLOCK_COLUMNS
    )
    tiles = tl.cdiv(rows, BLOCK_ROWS)
    for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=5):
        offsets, mask = tile_offsets(tiles - 1 - turn, rows, column, COLUMNS, BLOCK_ROWS)
        value = tl.load(x + offsets, mask).to(ACC)
        upstream = tl.load(grad + offsets, mask).to(ACC)
        if GATE:
            upstream = tl.where(value * scale + shift > 0, upstream, 0)
        tl.store(x_grad + offsets, gain * upstream + slope * value + constant, mask)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, shortcut: torch.Tensor | None,
        shortcut_statistics: torch.Tensor | None, norm: nn.BatchNorm2d, relu: bool, peers: Peers | None,
        grad_enabled: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        graph = grad_enabled and any(ctx.needs_input_grad)
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.normalising = Normalising(x, norm, peers, relu=relu, graph=graph)
        tiling, output, gates = ctx.normalising.tiling, torch.empty_like(x), None
        if shortcut is not None:
            shortcut = shortcut.contiguous(memory_format=torch.channels_last)
            gates = new_gates(x, tiling) if graph else None
        args = x, shortcut, shortcut_statistics, output, gates, tiling.rows
        ctx.normalising.forward(_normalise, tiling.strips, *args, RELU=relu)
        ctx.save_for_backward(x, gates)
        ctx.set_materialize_grads(False)
        return output, output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        (x, gates), normalising = ctx.saved_tensors, ctx.normalising
        rows, is_ungated = normalising.tiling.rows, normalising.relu and gates is None
        found = normalising.backward(_input_gradient, x, grads, rows, gates=gates, GATE=is_ungated)
        return *found, None, None, None, None, None


class _DeferredBatchNorm(torch.autograd.Function):
    """Gives `x` itself, and the statistics with which the one kernel that reads it must normalise it."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, norm: nn.BatchNorm2d,
        peers: Peers | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.normalising = Normalising(x, norm, peers, relu=False, graph=True)
        ctx.normalising.forward(_record_statistics, (1, ctx.normalising.tiling.strips[1]), x)
        statistics = ctx.normalising.statistics.detach()
        ctx.save_for_backward(x, None)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return x.detach(), statistics

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return _BatchNorm.backward(ctx, grads[0])[:5]


def batch_norm(
    x: torch.Tensor, norm: nn.BatchNorm2d, *, relu: bool, peers: Peers | None = None
) -> torch.Tensor:
    """`norm(x)`, or its ReLU."""
    graph = torch.is_grad_enabled()
    return _BatchNorm.apply(x, norm.weight, norm.bias, None, None, norm, relu, peers, graph)[0]


def batch_norm_add_relu(
    x: torch.Tensor,
    norm: nn.BatchNorm2d,
    shortcut: torch.Tensor,
    peers: Peers | None = None,
    shortcut_norm: nn.BatchNorm2d | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`relu(norm(x) + shortcut_norm(shortcut))`, twice over the same memory.

    The next block's two paths take one each, so their gradients arrive apart and are added inside
    our kernel rather than in a pass of autograd's own.
    """
    statistics, graph = None, torch.is_grad_enabled()
    if shortcut_norm is not None:
        shortcut, statistics = _DeferredBatchNorm.apply(
            shortcut, shortcut_norm.weight, shortcut_norm.bias, shortcut_norm, peers
        )
    return _BatchNorm.apply(x, norm.weight, norm.bias, shortcut, statistics, norm, True, peers, graph)
