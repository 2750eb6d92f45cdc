"""Views come with ImageNet's mean and standard deviation. An encoder that learnt with others converts them.

The conversion is part of the encoder, so it goes with the weights into checkpoints, models and exports.
"""

from collections.abc import Sequence

import torch
from torch import nn

from fastecb.data_pipeline.images.reading import MEAN, STD

# The buffer's rows are each channel's scale and shift.
CONVERSION = "input_conversion"


def renormalize(encoder: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise ValueError("mean and std take three numbers each, the latter above 0")
    if (tuple(mean), tuple(std)) == (MEAN, STD):
        return
    given_mean, given_std, own_mean, own_std = torch.tensor([MEAN, STD, mean, std], dtype=torch.float64)
    encoder.register_buffer(CONVERSION, torch.stack([given_std, given_mean - own_mean]) / own_std)
    encoder.register_forward_pre_hook(_before_forward)


def conversion_of(encoder: nn.Module) -> dict[str, torch.Tensor]:
    """The entry of its state dict, if it has one, that weights from elsewhere lack."""
    return {name: buffer for name, buffer in encoder.named_buffers(recurse=False) if name == CONVERSION}


def renormalized(encoder: nn.Module, views: torch.Tensor) -> torch.Tensor:
    """For a pass that does not call the encoder itself."""
    if (conversion := getattr(encoder, CONVERSION, None)) is None:
        return views
    scale, shift = conversion[..., None, None]
    return torch.addcmul(shift, views, scale).to(views.dtype)


def _before_forward(encoder: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return renormalized(encoder, inputs[0])
