"""A ResNet stem's batch norm, ReLU and 3x3 max-pool of stride 2, with no full-size output in memory."""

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
)
from fastecb.kernels.network.tiling import tile_columns

# All that a thread of 16 warps can have. Left to itself, ptxas may spill to make room for a second program.
REGISTERS = 128


@triton.jit
def _positions(
    tile: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    pixel = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return pixel // (HEIGHT * WIDTH), pixel // WIDTH % HEIGHT, pixel % WIDTH


@triton.jit
def _pixels(
    image: tl.tensor, y: tl.tensor, x: tl.tensor, column: tl.tensor, images: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    inside = (image < images) & (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
    offsets = ((image * HEIGHT + y) * WIDTH + x).to(tl.int64)[:, None] * COLUMNS + column[None, :]
    return offsets, inside[:, None] & (column < COLUMNS)[None, :]


@triton.jit
def _pool(
    source: tl.tensor, output: tl.tensor, winners: tl.tensor, taps: tl.tensor, images: tl.tensor,
    partials: tl.tensor, pivots: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, batches: tl.tensor, statistics: tl.tensor, count: tl.tensor, strips: tl.tensor,
    BLOCK_STRIPS: tl.constexpr, EPS: tl.constexpr, MOMENTUM: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, OUT_HEIGHT: tl.constexpr, OUT_WIDTH: tl.constexpr,
    PADDING: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    column, _ = tile_columns(COLUMNS, BLOCK_COLUMNS)
    scale, shift = finish_moments(
        partials, pivots, weight, bias, running_mean, running_var, batches, statistics, count, strips,
        BLOCK_STRIPS, EPS, MOMENTUM, COLUMNS, BLOCK_COLUMNS, ACC,
    )  # fmt: skip
    # Normalising keeps a channel's order or reverses it, so only the winner needs normalising.
    sign = tl.where(scale < 0, -1, 1).to(ACC)
    tiles = tl.cdiv(images * OUT_HEIGHT * OUT_WIDTH, BLOCK_ROWS)
    for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        image, y, x = _positions(tiles - 1 - turn, OUT_HEIGHT, OUT_WIDTH, BLOCK_ROWS)
        top, left = 2 * y - PADDING, 2 * x - PADDING
        best = tl.full((BLOCK_ROWS, BLOCK_COLUMNS), float("-inf"), ACC)
        best_tap = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.int32)
        for tap in tl.static_range(9):
            offsets, mask = _pixels(
                image, top + tap // 3, left + tap % 3, column, images, HEIGHT, WIDTH, COLUMNS
            )
            value = tl.load(source + offsets, mask).to(ACC) * sign
            better = mask & (value > best)
            best = tl.where(better, value, best)
            best_tap = tl.where(better, tap, best_tap)
        best *= sign
        offsets, mask = _pixels(image, y, x, column, images, OUT_HEIGHT, OUT_WIDTH, COLUMNS)
        normalised = best * scale + shift
        tl.store(output + offsets, tl.where(normalised < 0, 0, normalised), mask)
        if winners is not None:
            tl.store(winners + offsets, best, mask)
            tl.store(taps + offsets, best_tap, mask)


@triton.jit
def _window(
    grad: tl.tensor, taps: tl.tensor, image: tl.tensor, y: tl.tensor, x: tl.tensor, column: tl.tensor,
    images: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    offsets, mask = _pixels(image, y, x, column, images, HEIGHT, WIDTH, COLUMNS)
    return tl.load(grad + offsets, mask, 0).to(ACC), tl.load(taps + offsets, mask, 0)


@triton.jit
def _unpool(
    source: tl.tensor, grad: tl.tensor, source_grad: tl.tensor, taps: tl.tensor, images: tl.tensor,
    partials: tl.tensor, statistics: tl.tensor, affine_grads: tl.tensor, count: tl.tensor, strips: tl.tensor,
    BLOCK_STRIPS: tl.constexpr, RANKS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, OUT_HEIGHT: tl.constexpr, OUT_WIDTH: tl.constexpr,
    PADDING: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ACC: tl.constexpr,
) -> None:  # fmt: skip
    """Each row is a 2x2 square of the padded input: the corner of one window, touched by three more."""
    column, _ = tile_columns(COLUMNS, BLOCK_COLUMNS)
    gain, slope, constant = finish_gradient_moments(
        partials, statistics, affine_grads, count, strips, BLOCK_STRIPS, RANKS, COLUMNS, BLOCK_COLUMNS
    )
    DOWN: tl.constexpr = (HEIGHT + PADDING + 1) // 2
    ACROSS: tl.constexpr = (WIDTH + PADDING + 1) // 2
    tiles = tl.cdiv(images * DOWN * ACROSS, BLOCK_ROWS)
    for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        image, y, x = _positions(tiles - 1 - turn, DOWN, ACROSS, BLOCK_ROWS)
        own, own_tap = _window(grad, taps, image, y, x, column, images, OUT_HEIGHT, OUT_WIDTH, COLUMNS, ACC)
        left, left_tap = _window(
            grad, taps, image, y, x - 1, column, images, OUT_HEIGHT, OUT_WIDTH, COLUMNS, ACC
        )
        up, up_tap = _window(grad, taps, image, y - 1, x, column, images, OUT_HEIGHT, OUT_WIDTH, COLUMNS, ACC)
        far, far_tap = _window(
            grad, taps, image, y - 1, x - 1, column, images, OUT_HEIGHT, OUT_WIDTH, COLUMNS, ACC
        )
        for dy in tl.static_range(2):
            for dx in tl.static_range(2):
                upstream = tl.where(own_tap == 3 * dy + dx, own, 0)
                if dx == 0:
                    upstream += tl.where(left_tap == 3 * dy + 2, left, 0)
                if dy == 0:
                    upstream += tl.where(up_tap == 6 + dx, up, 0)
                if dy + dx == 0:
                    upstream += tl.where(far_tap == 8, far, 0)
                offsets, mask = _pixels(
                    image, 2 * y + dy - PADDING, 2 * x + dx - PADDING, column, images, HEIGHT, WIDTH, COLUMNS
                )
                value = tl.load(source + offsets, mask).to(ACC)
                tl.store(source_grad + offsets, gain * upstream + slope * value + constant, mask)


class _StemPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor,
        norm: nn.BatchNorm2d, pool: nn.MaxPool2d, peers: Peers | None, grad_enabled: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        graph = grad_enabled and any(ctx.needs_input_grad)
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.padding, ctx.normalising = pool.padding, Normalising(x, norm, peers, relu=True, graph=graph)
        sides = [(side + 2 * ctx.padding - 3 + pool.ceil_mode) // 2 + 1 for side in x.shape[2:]]
        output = x.new_empty((len(x), *sides, x.shape[1])).permute(0, 3, 1, 2)
        winners = torch.empty_like(output) if graph else None
        taps = torch.empty_like(output, dtype=torch.int8) if graph else None
        names = ("HEIGHT", "WIDTH", "OUT_HEIGHT", "OUT_WIDTH", "PADDING")
        ctx.options = dict(zip(names, (*x.shape[2:], *sides, ctx.padding), strict=True), maxnreg=REGISTERS)
        grid = ctx.normalising.tiling.strips
        ctx.normalising.forward(_pool, grid, x, output, winners, taps, len(x), **ctx.options)
        ctx.save_for_backward(x, winners, taps)
        ctx.set_materialize_grads(False)
        return output, output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        x, winners, taps = ctx.saved_tensors
        # Only the windows' winners have an upstream gradient, so the sums need only them.
        found = ctx.normalising.backward(_unpool, x, grads, taps, len(x), winners=winners, **ctx.options)
        return *found, None, None, None


def is_stem_pool(pool: nn.Module) -> bool:
    """Whether `pool` is torchvision's or the ECB authors'."""
    return (
        type(pool) is nn.MaxPool2d
        and (pool.kernel_size, pool.stride, pool.dilation) == (3, 2, 1)
        and (pool.padding, pool.ceil_mode) in ((1, False), (0, True))
    )


def batch_norm_relu_pool(
    x: torch.Tensor, norm: nn.BatchNorm2d, pool: nn.MaxPool2d, peers: Peers | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`pool(relu(norm(x)))`, twice over the same memory, as `batch_norm_add_relu` gives its result."""
    return _StemPool.apply(x, norm.weight, norm.bias, norm, pool, peers, torch.is_grad_enabled())
