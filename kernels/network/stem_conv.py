"""A ResNet stem's 7x7 convolution of stride 2, rearranged for the tensor cores.

Three channels are too few for them. Folding each 2x2 square of pixels into 12 channels, padded to 16,
turns it into a 4x4 convolution of stride 1 with the same products.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

from fastecb.kernels.launch import launch

BLOCK_SQUARES = 128


@triton.jit
def _fold(
    images: tl.tensor, folded: tl.tensor, squares: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    OUT_HEIGHT: tl.constexpr, OUT_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    square = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, 16)[None, :]
    image = (square // (OUT_HEIGHT * OUT_WIDTH)).to(tl.int64)
    # Each half of the 16 channels is a run of six values from one row of the image, then two zeros.
    y = square // OUT_WIDTH % OUT_HEIGHT * 2 + channel // 8 - 4
    along = (square % OUT_WIDTH * 2 - 4) * 3 + channel % 8
    inside = (
        (square < squares) & (channel % 8 < 6) & (y >= 0) & (y < HEIGHT) & (along >= 0) & (along < WIDTH * 3)
    )
    value = tl.load(images + image * (HEIGHT * WIDTH * 3) + (y * (WIDTH * 3) + along), inside, 0)
    tl.store(folded + square.to(tl.int64) * 16 + channel, value, square < squares)


@triton.jit
def _fold_weight(weight: tl.tensor, taps: tl.tensor, BACK: tl.constexpr) -> None:
    """One filter, with a row and a column of zeros before it, folded as the images are."""
    tap = tl.arange(0, 256)
    y = tap // 64 * 2 + tap // 8 % 2 - 1
    along = (tap // 16 % 4 * 2 - 1) * 3 + tap % 8
    inside = (tap % 8 < 6) & (y >= 0) & (along >= 0)
    weight += tl.program_id(0) * 147 + y * 21 + along
    taps += tl.program_id(0) * 256 + tap
    if BACK:
        tl.store(weight, tl.load(taps), inside)
    else:
        tl.store(taps, tl.load(weight, inside, 0))


class _FoldWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor) -> torch.Tensor:
        weight = weight.contiguous(memory_format=torch.channels_last)
        taps = weight.new_empty((len(weight), 4, 4, 16)).permute(0, 3, 1, 2)
        launch(_fold_weight, (len(weight),), weight, taps, BACK=False)
        return taps

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> torch.Tensor:
        taps = grads[0].contiguous(memory_format=torch.channels_last)
        weight = taps.new_empty((len(taps), 7, 7, 3)).permute(0, 3, 1, 2)
        launch(_fold_weight, (len(taps),), weight, taps, BACK=True)
        return weight


class Folded(NamedTuple):
    squares: torch.Tensor


def is_stem_conv(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.weight.shape[1:] == (3, 7, 7)
        and (conv.stride, conv.padding, conv.dilation, conv.bias) == ((2, 2), (3, 3), (1, 1), None)
    )


def fold(views: Sequence[torch.Tensor]) -> Folded:
    """The views as one batch. No gradient reaches them."""
    if len({view.shape[1:] for view in views}) > 1 or views[0].shape[1] != 3:
        raise ValueError(f"the views must be RGB and of one size, not {[tuple(v.shape) for v in views]}")
    height, width = views[0].shape[2:]
    out_height, out_width = (height + 1) // 2 + 3, (width + 1) // 2 + 3
    counts = [len(view) for view in views]
    folded = views[0].new_empty((sum(counts), out_height, out_width, 16))
    for view, part in zip(views, folded.split(counts), strict=True):
        squares = len(view) * out_height * out_width
        launch(
            _fold, (triton.cdiv(squares, BLOCK_SQUARES),), view.contiguous(memory_format=torch.channels_last),
            part, squares,
            HEIGHT=height, WIDTH=width, OUT_HEIGHT=out_height, OUT_WIDTH=out_width, BLOCK=BLOCK_SQUARES,
        )  # fmt: skip
    return Folded(folded.permute(0, 3, 1, 2))


def stem_conv(images: Folded, weight: torch.Tensor) -> torch.Tensor:
    """`conv2d(images, weight, stride=2, padding=3)`."""
    return F.conv2d(images.squares, _FoldWeight.apply(weight))
