"""Fused losses for semi-supervised training. Importing this package loads torch and Triton only."""

from fastecb.kernels import functional
from fastecb.kernels.losses.consistency import consistency_loss
from fastecb.kernels.losses.cross_entropy import cross_entropy
from fastecb.kernels.losses.discrepancy import discrepancy
from fastecb.kernels.losses.entropy import entropy
from fastecb.kernels.losses.head import head_pseudo_label_loss
from fastecb.kernels.losses.pseudo_label import pseudo_label_loss
from fastecb.kernels.modules import (
    ConsistencyLoss,
    CrossEntropyLoss,
    DiscrepancyLoss,
    EntropyLoss,
    HeadPseudoLabelLoss,
    PseudoLabelLoss,
    RowWeightedCrossEntropyLoss,
)
from fastecb.kernels.reference import PseudoLabels

__all__ = [
    "ConsistencyLoss",
    "CrossEntropyLoss",
    "DiscrepancyLoss",
    "EntropyLoss",
    "HeadPseudoLabelLoss",
    "PseudoLabelLoss",
    "PseudoLabels",
    "RowWeightedCrossEntropyLoss",
    "consistency_loss",
    "cross_entropy",
    "discrepancy",
    "entropy",
    "functional",
    "head_pseudo_label_loss",
    "pseudo_label_loss",
]
