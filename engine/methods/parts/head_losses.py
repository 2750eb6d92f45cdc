"""Losses that take features and the heads that read them, so that each is fused with its heads."""

import torch

from fastecb.engine.models.heads import LOGIT_SCALE, Head
from fastecb.kernels import cross_entropy, discrepancy
from fastecb.kernels.network.head_losses import cosine_cross_entropy, cosine_discrepancy


def _is_plain(head: Head) -> bool:
    """The fused losses never call the head, so they would skip its hooks, or another class's `forward`."""
    return type(head) is Head and not (head._forward_hooks or head._forward_pre_hooks)


def head_cross_entropy(head: Head, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """`cross_entropy(head(features), labels)`."""
    if not _is_plain(head):
        return cross_entropy(head(features), labels)
    return cosine_cross_entropy(head.fc1(features), head.fc2.weight, labels, LOGIT_SCALE)


def head_discrepancy(first: Head, second: Head, features: torch.Tensor) -> torch.Tensor:
    """`discrepancy(first(features), second(features))`."""
    if not (_is_plain(first) and _is_plain(second)):
        return discrepancy(first(features), second(features))
    return cosine_discrepancy(
        first.fc1(features), first.fc2.weight, second.fc1(features), second.fc2.weight, LOGIT_SCALE
    )
