"""Minimum class confusion (Jin et al., ECCV 2020): `CE(L, y) + weight (1 - mean_k R_kk / sum_l R_kl)`.

`R = sum_i w_i p_i p_i^T` over the unlabelled images' tempered predictions, where `w` is `1 + exp(-H(p))`.
"""

from dataclasses import dataclass

from fastecb.engine.methods.base import Batch, Method, Step, setting
from fastecb.engine.methods.parts.passes import logits_of
from fastecb.kernels import cross_entropy

EPSILON = 1e-5


class MCC(Method):
    @dataclass(frozen=True)
    class Settings:
        transfer_weight: float = setting(1.0, "Weight of the loss on the target", 0)
        temperature: float = setting(2.5, "Divides the target's logits", 0.01)

    uses_vit = False

    def adapt(self, step: Step, batch: Batch) -> None:
        labeled, target = logits_of(step, *batch.views("labeled", "weak"))
        p = (step.gather(target) / self.config.temperature).softmax(1)
        weights = 1 + (p * (p + EPSILON).log()).sum(1, keepdim=True).detach().exp()
        confusion = (weights * p).T @ p
        transfer = 1 - (confusion.diagonal() / confusion.sum(1).clamp_min(1e-30)).mean()
        step.record("loss/transfer", transfer)
        loss = cross_entropy(labeled, batch.labels) + self.config.transfer_weight * transfer
        step.update("total", loss, *step.branches["cnn"])
