"""AdamW over flat buffers, in one launch that also counts itself and refreshes the low-precision weights."""

import math

import torch
import triton
import triton.language as tl

from fastecb.kernels.launch import launch, uses_kernels
from fastecb.kernels.network.gradients import (
    ALIGNMENT,
    BLOCK,
    MOST_SCATTERED,
    Gradients,
    gradient_arguments,
    load_block,
)
from fastecb.kernels.network.learning_rates import LearningRates, learning_rate_at

EPSILON = 1e-8


@triton.jit
def _adamw_step(
    weights: tl.tensor, grads: tl.tensor, blocks: tl.tensor, means: tl.tensor, squares: tl.tensor,
    counts: tl.tensor, copy: tl.tensor, base: tl.tensor, starts: tl.tensor, scales: tl.tensor,
    size: tl.tensor, ALIGNMENT: tl.constexpr,
    BETA1: tl.constexpr, BETA2: tl.constexpr, LOG_BETA1: tl.constexpr, LOG_BETA2: tl.constexpr,
    DECAY: tl.constexpr, EPSILON: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    index, mask, grad = load_block(grads, blocks, size, weights.dtype.element_ty, BLOCK, ALIGNMENT)
    count = tl.load(counts + program) + 1
    weight = tl.load(weights + index, mask)
    mean = tl.load(means + index, mask) * BETA1 + grad * (1 - BETA1)
    square = tl.load(squares + index, mask) * BETA2 + grad * grad * (1 - BETA2)
    # In float32, 1 - beta ** count would cancel to a few digits in the first updates.
    mean_bias = (1 - tl.exp(count.to(tl.float64) * LOG_BETA1)).to(weight.dtype)
    square_bias = (1 - tl.exp(count.to(tl.float64) * LOG_BETA2)).to(weight.dtype)
    direction = mean / (mean_bias * (tl.sqrt(square / square_bias) + EPSILON))
    weight -= learning_rate_at(index, base, starts, scales, GROUPS) * (direction + weight * DECAY)
    tl.store(means + index, mean, mask)
    tl.store(squares + index, square, mask)
    tl.store(weights + index, weight, mask)
    if copy is not None:
        tl.store(copy + index, weight, mask)
    tl.debug_barrier()  # every warp has read the count that one of them now writes
    tl.store(counts + program, count)


def new_counts(weights: torch.Tensor) -> torch.Tensor:
    """The number of updates so far, once for each program: one shared count would need a second launch."""
    # A scattered parameter may end in a short block of its own.
    return weights.new_zeros(triton.cdiv(len(weights), BLOCK) + MOST_SCATTERED, dtype=torch.int64)


def adamw_step(
    weights: torch.Tensor,
    grads: Gradients,
    means: torch.Tensor,
    squares: torch.Tensor,
    counts: torch.Tensor,
    copy: torch.Tensor | None,
    rates: LearningRates,
    *,
    betas: tuple[float, float],
    weight_decay: float,
) -> None:
    """Update `weights`, the moments, `counts` and `copy` in place; `grads` is scratch afterwards."""
    beta1, beta2 = betas
    if uses_kernels(weights):
        programs, *gradients = gradient_arguments(grads)
        launch(
            _adamw_step, (programs,), weights, *gradients, means, squares, counts, copy,
            rates.base, rates.starts, rates.scales, len(weights),
            BETA1=beta1, BETA2=beta2, LOG_BETA1=math.log(beta1), LOG_BETA2=math.log(beta2),
            DECAY=weight_decay, EPSILON=EPSILON, GROUPS=len(rates.groups),
            BLOCK=BLOCK, ALIGNMENT=ALIGNMENT, num_warps=8,
        )  # fmt: skip
        return
    assert isinstance(grads, torch.Tensor)
    count = counts.add_(1)[0].double()
    means.lerp_(grads, 1 - beta1)
    squares.mul_(beta2).addcmul_(grads, grads, value=1 - beta2)
    torch.div(squares, 1 - beta2**count, out=grads).sqrt_().add_(EPSILON).mul_(1 - beta1**count)
    torch.div(means, grads, out=grads).add_(weights, alpha=weight_decay)
    weights.addcmul_(rates.scale_(grads), rates.base, value=-1)
    if copy is not None:
        copy.copy_(weights)
