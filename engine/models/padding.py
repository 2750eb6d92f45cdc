"""Both heads read both encoders, so the narrower one's features get zeros after them.

Unlike a projection, that loses nothing and has nothing to learn, and the encoder keeps timm's type and names.
"""

import torch
import torch.nn.functional as F
from torch import nn


def pad_features_to(encoder: nn.Module, width: int) -> None:
    vars(encoder)["padded_width"] = width
    encoder.register_forward_hook(_after_forward)


def padded(encoder: nn.Module, features: torch.Tensor) -> torch.Tensor:
    """For a pass that does not call the encoder itself."""
    missing = getattr(encoder, "padded_width", 0) - features.shape[1]
    return F.pad(features, (0, missing)) if missing > 0 else features


def _after_forward(encoder: nn.Module, _: object, features: torch.Tensor) -> torch.Tensor:
    return padded(encoder, features)
