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
    if (tuple(mean), tuple(std)) == (MEAN, STD):
        return
    own_mean, own_std = torch.tensor(mean), torch.tensor(std)
    conversion = torch.stack([torch.tensor(STD) / own_std, (torch.tensor(MEAN) - own_mean) / own_std])
    encoder.register_buffer(CONVERSION, conversion)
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
