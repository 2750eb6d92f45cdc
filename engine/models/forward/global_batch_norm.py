"""Batch norm over all ranks' rows for any network and device, in one collective each way."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fastecb.kernels.launch import accumulator
from fastecb.kernels.network.batch_statistics import Peers


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, peers: Peers) -> torch.Tensor:
        ctx.peers = peers
        share = x / peers.size
        peers.sum_(share)
        return share

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _MeanOverRanks.apply(grads[0], ctx.peers), None


class GlobalBatchNorm(TorchFunctionMode):
    """Inside this context every training-mode `F.batch_norm`, whichever layer calls it, is global."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self.peers = peers

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **kwargs)

    def _normalise(
        self, x: torch.Tensor, running_mean: torch.Tensor | None, running_var: torch.Tensor | None,
        weight: torch.Tensor | None, bias: torch.Tensor | None, training: bool, momentum: float, eps: float,
    ) -> torch.Tensor:  # fmt: skip
        # Moments about the running mean, which all ranks share, keep the variance clear of cancellation.
        centred = x.movedim(1, -1).to(accumulator(x.dtype)) - (0 if running_mean is None else running_mean)
        rows = centred.flatten(0, -2)
        drift, square = _MeanOverRanks.apply(torch.stack([rows.mean(0), rows.square().mean(0)]), self.peers)
        variance = (square - drift.square()).clamp_min(0)
        if running_mean is not None and running_var is not None:
            count = len(rows) * self.peers.size
            running_mean.add_(drift.detach(), alpha=momentum)
            running_var.lerp_(variance.detach() * count / (count - 1), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        return (
            torch.addcmul((0 if bias is None else bias) - drift * scale, centred, scale)
            .to(x.dtype)
            .movedim(-1, 1)
        )
