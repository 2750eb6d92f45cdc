"""Cross-entropy and discrepancy fused with their cosine heads: one launch, and one per head in backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import next_power_of_2

from fastecb.kernels import cross_entropy, discrepancy
from fastecb.kernels.launch import launch, uses_kernels
from fastecb.kernels.losses.head_backward import launch_gradients
from fastecb.kernels.losses.last_program import counter_for, keep_counters
from fastecb.kernels.losses.rows import allocate_loss
from fastecb.kernels.network.head_rows import head_cross_entropy_forward, head_discrepancy_forward

# Each row's program reads the whole weight, so larger heads leave their product to the BLAS.
MOST_CLASSES = 1024
MOST_LOGITS = 2**18
_TILE_ELEMENTS = 4096
_GRADIENT_TILES = {
    torch.float32: {"ROWS": 16, "COLUMNS": 32, "STEP": 32},
    torch.float64: {"ROWS": 8, "COLUMNS": 128, "STEP": 8, "num_warps": 8},
}


def cosine_logits(hidden: Tensor, weight: Tensor, scale: float) -> Tensor:
    return F.linear(F.normalize(hidden), weight) * scale


def cosine_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, scale: float) -> Tensor:
    """`cross_entropy(cosine_logits(hidden, weight, scale), labels)`."""
    is_hard = (labels.dtype, labels.shape, labels.device) == (torch.int64, hidden.shape[:1], hidden.device)
    if not (is_hard and _is_fusable(hidden, weight)):
        return cross_entropy(cosine_logits(hidden, weight, scale), labels)
    return _fused(labels.contiguous(), scale, hidden, weight)


def cosine_discrepancy(
    a_hidden: Tensor, a_weight: Tensor, b_hidden: Tensor, b_weight: Tensor, scale: float
) -> Tensor:
    """`discrepancy` of two heads' `cosine_logits`."""
    a, b = (
        [(x.shape, x.dtype, x.device) for x in head] for head in ((a_hidden, a_weight), (b_hidden, b_weight))
    )
    if not (a == b and _is_fusable(a_hidden, a_weight)):
        return discrepancy(cosine_logits(a_hidden, a_weight, scale), cosine_logits(b_hidden, b_weight, scale))
    return _fused(None, scale, a_hidden, a_weight, b_hidden, b_weight)


def _is_fusable(hidden: Tensor, weight: Tensor) -> bool:
    """What is not, malformed or not, is the plain lines' to compute or to refuse."""
    return (
        uses_kernels(hidden)
        and hidden.dtype in _GRADIENT_TILES
        and hidden.ndim == 2
        and (weight.dtype, weight.device, weight.shape[1:]) == (hidden.dtype, hidden.device, hidden.shape[1:])
        and len(weight) <= MOST_CLASSES
        and 0 < len(hidden) * len(weight) <= MOST_LOGITS
    )


def _fused(labels: Tensor | None, scale: float, *heads: Tensor) -> Tensor:
    keep_counters(heads[0])
    # Views, since `torch.autograd.grad` will not say whether it wants a leaf.
    return _HeadLoss.apply(labels, float(scale), *(x.contiguous().view(x.shape) for x in heads))


class _HeadLoss(torch.autograd.Function):
    """`heads` is each head's hidden features and weight in turn. Without labels it is the discrepancy."""

    @staticmethod
    def forward(ctx: Any, labels: Tensor | None, scale: float, *heads: Tensor) -> Tensor:
        rows, (classes, width) = len(heads[0]), heads[1].shape
        tensors: list[Tensor] = []
        for hidden, weight in zip(heads[::2], heads[1::2], strict=True):
            loss, stats = allocate_loss(hidden)
            tensors += hidden, weight, hidden.new_empty(rows, classes), stats
        kept, columns = loss.new_empty(rows, dtype=torch.bool), max(next_power_of_2(classes), 32)
        results = kept, loss, counter_for(loss), rows, classes
        options = {"SCALE": scale, "WIDTH": width, "CLASSES": columns, "STEP": _TILE_ELEMENTS // columns}
        options |= {"num_warps": 8, "maxnreg": 128}  # left to itself, ptxas saves registers by spilling
        if labels is None:
            # A fused multiply-add would round one head and not the other, and equal heads would differ.
            launch(head_discrepancy_forward, (rows,), *tensors, *results, **options, enable_fp_fusion=False)
        else:
            launch(head_cross_entropy_forward, (rows,), *tensors, labels, *results, **options)
        ctx.save_for_backward(kept, *tensors)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        kept, *tensors = ctx.saved_tensors
        # `needs_input_grad` is settled in forward, before an update has said which modules it changes.
        wanted = [
            node is not None and torch._C._will_engine_execute_node(node)
            for node, _ in ctx.next_functions[-len(tensors) // 2 :]
        ]
        grads: list[Tensor | None] = [None, None]
        for head in range(len(tensors) // 4):
            hidden, weight, slopes, stats = tensors[4 * head :][:4]
            grads += [torch.empty_like(x) if wanted.pop(0) else None for x in (hidden, weight)]
            tile = _GRADIENT_TILES[hidden.dtype]
            launch_gradients(grads[-2:], upstream[0], tile, hidden, weight, stats, kept, slopes)
        return tuple(grads)
