"""Nesterov SGD over flat buffers, in one launch that also refreshes the low-precision weights."""

import torch
import triton
import triton.language as tl

from fastecb.kernels.launch import launch, uses_kernels
from fastecb.kernels.network.gradients import ALIGNMENT, BLOCK, Gradients, gradient_arguments, load_block
from fastecb.kernels.network.learning_rates import LearningRates, learning_rate_at


@triton.jit
def _nesterov_step(
    weights: tl.tensor, grads: tl.tensor, blocks: tl.tensor, velocity: tl.tensor, copy: tl.tensor,
    base: tl.tensor, starts: tl.tensor, scales: tl.tensor, size: tl.tensor,
    MOMENTUM: tl.constexpr, DECAY: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:  # fmt: skip
    index, mask, grad = load_block(grads, blocks, size, weights.dtype.element_ty, BLOCK, ALIGNMENT)
    weight = tl.load(weights + index, mask)
    grad += weight * DECAY
    speed = tl.load(velocity + index, mask) * MOMENTUM + grad
    weight -= learning_rate_at(index, base, starts, scales, GROUPS) * (grad + speed * MOMENTUM)
    tl.store(velocity + index, speed, mask)
    tl.store(weights + index, weight, mask)
    if copy is not None:
        tl.store(copy + index, weight, mask)


def nesterov_step(
    weights: torch.Tensor,
    grads: Gradients,
    velocity: torch.Tensor,
    copy: torch.Tensor | None,
    rates: LearningRates,
    *,
    momentum: float,
    weight_decay: float,
) -> None:
    """Update `weights`, `velocity` and `copy` in place; `grads` is scratch afterwards."""
    if uses_kernels(weights):
        programs, *gradients = gradient_arguments(grads)
        launch(
            _nesterov_step, (programs,), weights, *gradients, velocity, copy,
            rates.base, rates.starts, rates.scales, len(weights),
            MOMENTUM=momentum, DECAY=weight_decay, GROUPS=len(rates.groups),
            BLOCK=BLOCK, ALIGNMENT=ALIGNMENT, num_warps=8,
        )  # fmt: skip
        return
    assert isinstance(grads, torch.Tensor)
    if weights.is_cpu:  # On a GPU, PyTorch's one pass takes a learning rate in float32 only.
        for span, scale in rates.spans():
            torch._fused_sgd_(
                [weights[span]], [grads[span]], [velocity[span]], weight_decay=weight_decay,
                momentum=momentum, lr=rates.base * scale, dampening=0, nesterov=True, maximize=False,
                is_first_step=False,
            )  # fmt: skip
    else:
        grads.add_(weights, alpha=weight_decay)
        torch.add(grads, velocity, alpha=momentum, out=velocity)
        grads.add_(velocity, alpha=momentum)
        weights.addcmul_(rates.scale_(grads), rates.base, value=-1)
    if copy is not None:
        copy.copy_(weights)
