"""Joint adaptation networks (Long et al., ICML 2017): `CE(L, y) + weight JMMD(source, unlabelled)`.

JMMD is the unbiased squared maximum mean discrepancy under the product of two kernels: a sum of five
Gaussians on the embeddings, with widths set by the batch's mean squared distance, and one on the predictions.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastecb.engine.methods.base import Batch, Method, Step, setting
from fastecb.engine.methods.parts.passes import hidden_of
from fastecb.kernels import cross_entropy

WIDTHS, PREDICTION_SIGMA = (0.25, 0.5, 1, 2, 4), 0.92


def squared_distances(rows: Tensor) -> Tensor:
    return (rows[:, None] - rows).square().sum(2)


def joint_mmd(features: Tensor, probabilities: Tensor) -> Tensor:
    """The source's rows are the first half."""
    distances, n = squared_distances(features), len(features) // 2
    scaled = distances / distances.detach().mean().clamp_min(1e-30)
    kernel = torch.stack([torch.exp(-scaled / width) for width in WIDTHS]).sum(0)
    kernel = kernel * torch.exp(-squared_distances(probabilities) / (2 * PREDICTION_SIGMA**2))
    within = kernel[:n, :n].sum() + kernel[n:, n:].sum() - kernel.diagonal().sum()
    return within / (n * (n - 1)) - 2 * kernel[:n, n:].mean() + 2 / (n - 1)


class JAN(Method):
    @dataclass(frozen=True)
    class Settings:
        transfer_weight: float = setting(1.0, "Weight of the loss on the target", 0)

    uses_vit = False

    def adapt(self, step: Step, batch: Batch) -> None:
        cnn, head = step.branches["cnn"]
        labeled, target = hidden_of(step, *batch.views("labeled", "weak"))
        both = labeled[batch.source_rows], target
        transfer = joint_mmd(
            torch.cat([step.gather(head.embed(hidden)) for hidden in both]),
            torch.cat([step.gather(head.classify(hidden).softmax(1)) for hidden in both]),
        )
        step.record("loss/transfer", transfer)
        loss = cross_entropy(head.classify(labeled), batch.labels) + self.config.transfer_weight * transfer
        step.update("total", loss, cnn, head)
