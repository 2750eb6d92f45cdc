"""Batch norm's sums over the batch, kept apart from its normalising so that ranks can share them."""

from typing import Any, Protocol

import torch
import triton
import triton.language as tl
from torch import nn

from fastecb.kernels.launch import launch
from fastecb.kernels.network.channel_tiling import channel_tiling, load_gates
from fastecb.kernels.network.tiling import sum_partials, tile_columns, tile_offsets, total


class Peers(Protocol):
    """Ranks with equal shares of one batch."""

    @property
    def size(self) -> int: ...

    def sum_(self, tensor: torch.Tensor) -> None: ...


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
    if statistics is not None:  # noqa: SIM102 (the first is settled as it compiles)
        if tl.program_id(0) == 0:
            tl.store(statistics + column, scale, inside)
            tl.store(statistics + COLUMNS + column, shift, inside)
            tl.store(statistics + 2 * COLUMNS + column, mean, inside)
            tl.store(statistics + 3 * COLUMNS + column, inverse_std, inside)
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
    if tl.program_id(0) == 0:
        tl.store(affine_grads + column, weight_grad / RANKS, inside)
        tl.store(affine_grads + COLUMNS + column, bias_grad / RANKS, inside)
    if count is None:  # running statistics do not depend on x
        slope = tl.zeros_like(scale)
        constant = tl.zeros_like(scale)
    else:
        slope = -scale * inverse_std * weight_grad / count
        constant = -scale * bias_grad / count - slope * mean
    return scale[None, :], slope[None, :], constant[None, :]


class Normalising:
    """One pass of `norm` over `x`, by the batch's statistics or, in eval mode, by its running ones.

    Each way is two launches: one sums over the batch, and the caller's `kernel` finishes the sums.
    """

    def __init__(
        self, x: torch.Tensor, norm: nn.BatchNorm2d, peers: Peers | None, *, relu: bool, graph: bool
    ) -> None:
        self.tiling, self.relu = channel_tiling(x), relu
        # Rows of scale, shift, mean and inverse deviation.
        self.statistics = self.tiling.per_column(x, 4) if graph else None
        self._norm, self._peers = norm, peers if norm.training else None
        self._ranks = self._peers.size if self._peers else 1
        self._count = self.tiling.rows * self._ranks if norm.training else None
        if self._count is not None and self._count < 2:
            raise ValueError("batch norm needs more than one value a channel")

    def forward(
        self, kernel: Any, grid: tuple[int, int], x: torch.Tensor, *args: Any, **constants: Any
    ) -> None:
        """Launch `kernel` on `x`, `args` and the arguments of `finish_moments`."""
        tiling, norm, partials, pivots, strips = self.tiling, self._norm, None, None, 1
        if self._count is not None:
            partials, pivots = tiling.per_column(x, tiling.strips[0], 2), tiling.per_column(x)
            summing = x, norm.running_mean, pivots, partials, tiling.rows
            launch(_moments, tiling.strips, *summing, **tiling.constants)
            partials = self._shared(partials)
            strips = len(partials)
        own = (norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked)
        sums = partials, pivots, *own, self.statistics, self._count, strips
        constants.update(BLOCK_STRIPS=triton.next_power_of_2(strips), EPS=norm.eps, MOMENTUM=norm.momentum)
        launch(kernel, grid, x, *args, *sums, **constants, **tiling.constants)

    def backward(
        self,
        kernel: Any,
        x: torch.Tensor,
        grads: tuple[torch.Tensor | None, ...],
        *args: Any,
        gates: torch.Tensor | None = None,
        winners: torch.Tensor | None = None,
        **constants: Any,
    ) -> tuple[torch.Tensor | None, ...]:
        """Launch `kernel` on `x`, its two gradients, `args` and the arguments of `finish_gradient_moments`.

        Returns the gradients of `x`, the weight, the bias and a shortcut. `winners` are those values of `x`
        that a pool kept. With them or with `gates`, `kernel` gets the sum of `grads` with the ReLU's gate
        applied, and otherwise the one gradient as it came. Without `gates`, the gate is computed again.
        """
        grad, *twin = (g.contiguous(memory_format=torch.channels_last) for g in grads if g is not None)
        summed = x if winners is None else winners
        gated = None if gates is None and winners is None else torch.empty_like(summed)
        tiling = self.tiling._replace(rows=summed.numel() // x.shape[1])
        partials, affine_grads = tiling.per_column(x, tiling.strips[0], 2), tiling.per_column(x, 2)
        launch(
            _gradient_moments, tiling.strips, summed, grad, twin[0] if twin else None, gates, gated,
            self.statistics, partials, tiling.rows, RELU=self.relu, **tiling.constants,
        )  # fmt: skip
        partials = self._shared(partials)
        upstream, x_grad = grad if gated is None else gated, torch.empty_like(x)
        sums = partials, self.statistics, affine_grads, self._count, len(partials)
        constants.update(BLOCK_STRIPS=triton.next_power_of_2(len(partials)), RANKS=self._ranks)
        launch(kernel, self.tiling.strips, x, upstream, x_grad, *args, *sums, **constants, **tiling.constants)
        return x_grad, *affine_grads, None if gates is None else gated

    def _shared(self, partials: torch.Tensor) -> torch.Tensor:
        if self._peers is None:
            return partials
        totals = total(partials)
        self._peers.sum_(totals)
        return totals[None]
