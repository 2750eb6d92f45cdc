"""The open-set score, `none_of_these`: how far an image lies from images of the known classes."""

import torch
import torch.nn.functional as F

NEIGHBOURS = 3


def as_references(features: torch.Tensor) -> torch.Tensor:
    """As a model file stores them. Half precision moves a cosine by less than 0.001."""
    return F.normalize(features.detach().float()).to("cpu", torch.float16).contiguous()


def distance_to_nearest(features: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
    """For each row, one minus its mean cosine to the nearest references."""
    cosines = F.normalize(features.float()) @ F.normalize(references.float()).T
    return (1 - cosines.topk(min(NEIGHBOURS, len(references))).values.mean(1)).clamp_min(0)
