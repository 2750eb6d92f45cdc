"""Mean entropy, for entropy minimisation and MME: a prediction's cross-entropy against itself."""

from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.losses import unguarded
from fastecb.kernels.losses.checks import check_matrix
from fastecb.kernels.losses.cross_entropy import fused


def entropy(logits: Tensor) -> Tensor:
    """The mean over rows of `-sum(p * log(p))`, where `p = softmax(logits)`.

    Args:
        logits: `(N, C)`.

    Example:
        >>> entropy(torch.zeros(4, 2))
        tensor(0.6931)
    """
    check_matrix("logits", logits)
    if unguarded.serves(logits) and (loss := unguarded.entropy(logits)) is not None:
        return loss
    return fused(logits, None, None)[0] if uses_kernels(logits) else reference.entropy(logits)
