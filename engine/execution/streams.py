"""Work that runs beside the main CUDA stream. Inside a graph each stream becomes a parallel chain."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class Streams:
    """Until it is `enabled`, which needs a GPU, everything runs in order on the caller's stream."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = False
        self._in_use: dict[torch.cuda.Stream, list[torch.Tensor]] = {}
        if device.type == "cuda":
            # torch deals streams from a ring of 32, so only those taken together are sure to differ.
            self.capture, self._branch, *self._gradients = (torch.cuda.Stream(device) for _ in range(4))

    def side_by_side[First, Second](
        self, first: Callable[[], First], second: Callable[[], Second]
    ) -> tuple[First, Second]:
        if not self.enabled:
            return first(), second()
        main = torch.cuda.current_stream()
        self._branch.wait_stream(main)
        try:
            with torch.cuda.stream(self._branch):
                aside = first()
            return aside, second()
        finally:
            main.wait_stream(self._branch)

    def convolve(self, conv: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
        """`conv(x)`, whose weight gradient is only ready after `join_gradients`.

        Nothing in the backward chain waits for that gradient, and its arithmetic hides behind the
        chain's batch norms, which are bound by memory.
        """
        return _OverlappedConvolution.apply(x, conv.weight, conv, self)

    def start_weight_gradient(self, conv: nn.Conv2d, x: torch.Tensor, grad: torch.Tensor) -> None:
        # One for each chain: a gradient's memory is reused by the stream that made it, which waits
        # only for its own chain's update to have read it.
        chain = torch.cuda.current_stream()
        stream = self._gradients[chain == self._branch]
        stream.wait_stream(chain)
        # Or the allocator would reuse them while the other stream reads.
        self._in_use.setdefault(stream, []).extend((x, grad))
        with torch.cuda.stream(stream):
            result = _convolution_backward(conv, x, grad, (False, True, False))[1]
            conv.weight.grad = result if conv.weight.grad is None else conv.weight.grad + result

    def join_gradients(self) -> None:
        for stream in self._in_use:
            torch.cuda.current_stream().wait_stream(stream)
        self._in_use.clear()


def _convolution_backward(
    conv: nn.Conv2d, x: torch.Tensor, grad: torch.Tensor, wanted: tuple[bool, bool, bool]
) -> tuple[torch.Tensor, ...]:
    return torch.ops.aten.convolution_backward(
        grad,
        x,
        conv.weight,
        None,
        conv.stride,
        conv.padding,
        conv.dilation,
        False,
        (0, 0),
        conv.groups,
        wanted,
    )


class _OverlappedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, conv: nn.Conv2d, streams: Streams
    ) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.conv, ctx.streams = conv, streams
        return F.conv2d(x, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        x_grad = _convolution_backward(ctx.conv, x, grads[0], (True, False, False))[0]
        if ctx.needs_input_grad[1]:
            ctx.streams.start_weight_gradient(ctx.conv, x, grads[0])
        return x_grad, None, None, None
