"""Batch norm's sums over the batch, kept apart from its normalising so that ranks can share them."""

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import nn

from fastecb.kernels.launch import launch
from fastecb.kernels.network.channel_tiling import ChannelTiling, load_gates
from fastecb.kernels.network.tiling import sum_partials, tile_columns, tile_offsets, total


class Peers(Protocol):
    """Ranks with equal shares of one batch."""

    @property
    def size(self) -> int: ...

    def sum_(self, tensor: torch.Tensor) -> None: ...


class Sums(NamedTuple):
    """A kernel's arguments for `finish_moments` or `finish_gradient_moments`."""

    arguments: tuple[torch.Tensor | int | None, ...]
    constants: dict[str, object]


@triton.jit
def _store_partials(
    partials: tl.tensor, first: tl.tensor, second: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    partials += tl.program_id(0) * 2 * COLUMNS + column
    tl.store(partials, tl.sum(first, 0), column < COLUMNS)
    tl.store(partials + COLUMNS, tl.sum(second, 0), column < COLUMNS)


@triton.jit
def _moments(
    x: tl.tensor, running_mean: tl.tensor, pivots: tl.tensor, partials: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    column, inside = tile_columns(COLUMNS, BLOCK_COLUMNS)
    # Moments about the running mean, which all ranks share, keep the variance clear of cancellation.
    pivot = tl.load(running_mean + column, inside)
    if tl.program_id(0) == 0:  # a copy, since one program of the next kernel moves the running mean
        tl.store(pivots + column, pivot, inside)
    first = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
    second = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0), num_stages=6):
        offsets, mask = tile_offsets(tile, rows, column, COLUMNS, BLOCK_ROWS)
        centred = tl.where(mask, tl.load(x + offsets, mask).to(ACC) - pivot[None, :], 0)
        first += centred
        second += centred * centred
    _store_partials(partials, first, second, column, COLUMNS)


@triton.jit
def finish_moments(
    partials: tl.tensor, pivots: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, batches: tl.tensor, statistics: tl.tensor, count: tl.tensor, strips: tl.tensor,
    BLOCK_STRIPS: tl.constexpr, EPS: tl.constexpr, MOMENTUM: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The scale and shift, shaped to broadcast. The first strip's program records what lasts."""
    column, inside = tile_columns(COLUMNS, BLOCK_COLUMNS)
    gain = tl.load(weight + column, inside).to(ACC)
    offset = tl.load(bias + column, inside).to(ACC)
    if partials is None:
        mean = tl.load(running_mean + column, inside).to(ACC)
        variance = tl.load(running_var + column, inside).to(ACC)
    else:
        pivot = tl.load(pivots + column, inside)
        drift = sum_partials(partials, strips, column, inside, 2 * COLUMNS, BLOCK_STRIPS) / count
        square = sum_partials(partials + COLUMNS, strips, column, inside, 2 * COLUMNS, BLOCK_STRIPS) / count
        variance = tl.maximum(square - drift * drift, 0, propagate_nan=tl.PropagateNan.ALL)
        mean = pivot + drift
        if tl.program_id(0) == 0:
            old_variance, old_batches = tl.load(running_var + column, inside), tl.load(batches)
            # Several threads hold each column: all must have read the running values before one writes.
            tl.debug_barrier()
            tl.store(running_mean + column, pivot + drift * MOMENTUM, inside)
            unbiased = variance * count / (count - 1)
            tl.store(running_var + column, old_variance + (unbiased - old_variance) * MOMENTUM, inside)
            tl.store(batches, old_batches + 1, tl.program_id(1) == 0)
    inverse_std = 1 / tl.sqrt(variance + EPS)
    scale = gain * inverse_std
    shift = offset - mean * scale
    if statistics is not None:
        records = inside & (tl.program_id(0) == 0)
        tl.store(statistics + column, scale, records)
        tl.store(statistics + COLUMNS + column, shift, records)
        tl.store(statistics + 2 * COLUMNS + column, mean, records)
        tl.store(statistics + 3 * COLUMNS + column, inverse_std, records)
    return scale[None, :], shift[None, :]


@triton.jit
def load_statistics(
    statistics: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scale, shift and mean that `finish_moments` recorded, shaped to broadcast."""
    inside = column < COLUMNS
    return (
        tl.load(statistics + column, inside)[None, :],
        tl.load(statistics + COLUMNS + column, inside)[None, :],
        tl.load(statistics + 2 * COLUMNS + column, inside)[None, :],
    )


@triton.jit
def _gradient_moments(
    x: tl.tensor, grad: tl.tensor, twin_grad: tl.tensor, gates: tl.tensor, gated: tl.tensor,
    statistics: tl.tensor, partials: tl.tensor, rows: tl.tensor, RELU: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    column, _ = tile_columns(COLUMNS, BLOCK_COLUMNS)
    scale, shift, mean = load_statistics(statistics, column, COLUMNS)
    first = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
    second = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), ACC)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0), num_stages=4):
        offsets, mask = tile_offsets(tile, rows, column, COLUMNS, BLOCK_ROWS)
        value = tl.load(x + offsets, mask, 0).to(ACC)
        upstream = tl.load(grad + offsets, mask, 0).to(ACC)
        if twin_grad is not None:
            upstream += tl.load(twin_grad + offsets, mask, 0).to(ACC)
        if gates is not None:
            upstream = tl.where(load_gates(gates, tile, BLOCK_ROWS, BLOCK_COLUMNS), upstream, 0)
        elif RELU:
            upstream = tl.where(value * scale + shift > 0, upstream, 0)
        if gated is not None:
            tl.store(gated + offsets, upstream, mask)
        first += upstream
        second += upstream * (value - mean)
    _store_partials(partials, first, second, column, COLUMNS)


@triton.jit
def finish_gradient_moments(
    partials: tl.tensor, statistics: tl.tensor, affine_grads: tl.tensor, count: tl.tensor, strips: tl.tensor,
    BLOCK_STRIPS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`a, b, c`, shaped to broadcast, where `x.grad = a g + b x + c` for the upstream gradient `g`."""
    column, inside = tile_columns(COLUMNS, BLOCK_COLUMNS)
    scale = tl.load(statistics + column, inside)
    mean = tl.load(statistics + 2 * COLUMNS + column, inside)
    inverse_std = tl.load(statistics + 3 * COLUMNS + column, inside)
    bias_grad = sum_partials(partials, strips, column, inside, 2 * COLUMNS, BLOCK_STRIPS)
    weight_grad = inverse_std * sum_partials(
        partials + COLUMNS, strips, column, inside, 2 * COLUMNS, BLOCK_STRIPS
    )
    # These are sums over all ranks, whose gradients are then averaged as if each were one rank's.
    records = inside & (tl.program_id(0) == 0)
    tl.store(affine_grads + column, weight_grad / RANKS, records)
    tl.store(affine_grads + COLUMNS + column, bias_grad / RANKS, records)
    if count is None:  # running statistics do not depend on x
        slope = tl.zeros_like(scale)
        constant = tl.zeros_like(scale)
    else:
        slope = -scale * inverse_std * weight_grad / count
        constant = -scale * bias_grad / count - slope * mean
    return scale[None, :], slope[None, :], constant[None, :]


def _share(partials: torch.Tensor, peers: Peers | None) -> tuple[torch.Tensor, int]:
    if peers is None:
        return partials, 1
    totals = total(partials)
    peers.sum_(totals)
    return totals[None], peers.size


class Normalising:
    """One pass of `norm` over `x`, by the batch's statistics or, in eval mode, by its running ones."""

    def __init__(self, x: torch.Tensor, norm: nn.BatchNorm2d, peers: Peers | None, *, graph: bool) -> None:
        self.tiling = ChannelTiling.of(x)
        # Rows of scale, shift, mean and inverse deviation.
        self.statistics = self.tiling.per_channel(x, 4) if graph else None
        self._norm, self._peers = norm, peers if norm.training else None
        self._count = self.tiling.rows * (peers.size if peers else 1) if norm.training else None
        if self._count is not None and self._count < 2:
            raise ValueError("batch norm needs more than one value a channel")

    def moments(self, x: torch.Tensor) -> Sums:
        """The kernel that finishes them fills `statistics`, and updates the running statistics."""
        tiling, norm, partials, pivots, strips = self.tiling, self._norm, None, None, 1
        if self._count is not None:
            partials, pivots = tiling.per_channel(x, tiling.grid[0], 2), tiling.per_channel(x)
            launch(
                _moments, tiling.grid, x, norm.running_mean, pivots, partials, tiling.rows, **tiling.constants
            )
            partials, _ = _share(partials, self._peers)
            strips = len(partials)
        own = (norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked)
        return Sums(
            (partials, pivots, *own, self.statistics, self._count, strips),
            {"BLOCK_STRIPS": triton.next_power_of_2(strips), "EPS": norm.eps, "MOMENTUM": norm.momentum},
        )

    def gradient_moments(
        self,
        x: torch.Tensor,
        grads: tuple[torch.Tensor | None, ...],
        *,
        relu: bool,
        gates: torch.Tensor | None = None,
        joins: bool,
    ) -> tuple[torch.Tensor, Sums, torch.Tensor]:
        """The upstream gradient, its sums, and where their finishing puts the weight's and bias's gradients.

        If it `joins`, that is the sum of `grads` with the ReLU's gate applied. Otherwise it is the one
        gradient as it came. Without `gates`, the gate is computed again from `x`.
        """
        grad, *twin = (g.contiguous(memory_format=torch.channels_last) for g in grads if g is not None)
        gated = torch.empty_like(x) if joins else None
        tiling = self.tiling._replace(rows=x.numel() // x.shape[1])
        partials, affine_grads = tiling.per_channel(x, tiling.grid[0], 2), tiling.per_channel(x, 2)
        launch(
            _gradient_moments, tiling.grid, x, grad, twin[0] if twin else None, gates, gated,
            self.statistics, partials, tiling.rows, RELU=relu, **tiling.constants,
        )  # fmt: skip
        partials, ranks = _share(partials, self._peers)
        sums = Sums(
            (partials, self.statistics, affine_grads, self._count, len(partials)),
            {"BLOCK_STRIPS": triton.next_power_of_2(len(partials)), "RANKS": ranks},
        )
        return grad if gated is None else gated, sums, affine_grads
