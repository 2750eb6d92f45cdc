"""Quicker forms of a linear layer and of attention on a CPU, for whichever encoder calls them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

Forward = Callable[[torch.Tensor], torch.Tensor]

# Below this many weights, a call's overhead outweighs its arithmetic.
LEAST_WEIGHTS = 2**14
# Beyond this many, attention's scores take too much memory to keep for backward.
MOST_TOKENS = 600


class _Linear(torch.autograd.Function):
    """torch gives float32 products to MKL, which on AMD's processors has half of oneDNN's speed."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad, rows = grads[0].reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        # In bf16 torch calls oneDNN itself, and spares the copy of a transposed operand.
        product = _Linear.apply if x.dtype == torch.float32 else F.linear
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            product(grad, weight.T, None).view(x.shape) if wants_x else None,
            product(grad.T, rows.T, None) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
        )


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    is_dense = weight.dim() == 2 and weight.is_contiguous() and (bias is None or bias.is_contiguous())
    is_large = weight.numel() >= LEAST_WEIGHTS and input.dim() > 1 and input.numel() > 0
    if not (is_dense and is_large) or weight.dtype == torch.float64:
        return F.linear(input, weight, bias)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    return _Linear.apply(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _attention(*parts: torch.Tensor, **options: Any) -> torch.Tensor:
    """In bf16, as plain products: torch's CPU kernel takes twice as long, and with its backward thrice."""
    has_options = len(parts) != 3 or any(
        value is not None and (name not in ("dropout_p", "is_causal") or value)
        for name, value in options.items()
    )
    if has_options or any(part.dtype != torch.bfloat16 or part.shape[-2] > MOST_TOKENS for part in parts):
        return F.scaled_dot_product_attention(*parts, **options)  # type: ignore[arg-type]
    query, key, value = (part.contiguous() for part in parts)
    # Softmax is blind to what all keys share, and smaller scores lose less to rounding.
    key = key - key.detach().mean(-2, keepdim=True)
    return ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1) @ value


_QUICKER: dict[object, Callable[..., Any]] = {F.linear: _linear, F.scaled_dot_product_attention: _attention}


class _CpuProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _QUICKER.get(func, func)(*args, **kwargs or {})


def with_cpu_products(forward: Forward, encoder: nn.Module) -> Forward:
    """`forward` itself unless the encoder is on a CPU and has large linear layers beside its classifier."""
    weights = [part.weight for part in encoder.modules() if isinstance(part, nn.Linear)]
    large = sum(weight.is_cpu and weight.numel() >= LEAST_WEIGHTS for weight in weights)
    if large < 2 or not torch.backends.mkldnn.is_available():
        return forward

    def quicker(images: torch.Tensor) -> torch.Tensor:
        with _CpuProducts():
            return forward(images)

    return quicker
