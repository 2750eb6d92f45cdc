"""Projection to every token's keys and values, but only the first token's query."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class _Project(torch.autograd.Function):
    """Autograd would pad each part's gradients with zeros to the size of the whole, and add them."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, cast_bias: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.save_for_backward(x, weight, bias)
        width = len(weight) // 3
        query = F.linear(x[:, 0], weight[:width], cast_bias[:width])
        return query, F.linear(x, weight[width:], cast_bias[width:])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        query_grad, pair_grad, width = grads[0], grads[1].flatten(0, 1), len(weight) // 3
        weight_grad, bias_grad = weight.new_empty(weight.shape), torch.empty_like(bias)
        parts = (query_grad, x[:, 0], slice(width)), (pair_grad, x.flatten(0, 1), slice(width, None))
        for grad, rows, part in parts:
            torch.mm(grad.T, rows, out=weight_grad[part])
            torch.sum(grad, 0, dtype=bias.dtype, out=bias_grad[part])
        x_grad = (pair_grad @ weight[width:]).view(x.shape)
        x_grad[:, 0].addmm_(query_grad, weight[:width])
        return x_grad, weight_grad, bias_grad, None


def class_query_key_value(
    x: torch.Tensor, projection: nn.Linear, heads: int, cast_bias: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """As `query_key_value`, with one query per image. `x` and `cast_bias` are in the product's dtype."""
    query, pair = _Project.apply(x, projection.weight.to(x.dtype), projection.bias, cast_bias)
    return tuple(
        part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (query[:, None], *pair.chunk(2, -1))
    )
