"""Batch nuclear-norm maximisation (Cui et al., CVPR 2020): predictions that are both certain and varied.

CE(L, y) - weight mean(the singular values of the unlabelled images' matrix of predictions)
"""

from dataclasses import dataclass

import torch

from fastecb.engine.methods.base import Batch, Method, Step, setting
from fastecb.engine.methods.parts.passes import logits_of
from fastecb.kernels import cross_entropy


class BNM(Method):
    @dataclass(frozen=True)
    class Settings:
        transfer_weight: float = setting(1.0, "Weight of the loss on the target", 0)

    uses_vit = False
    capturable = False  # Any SVD waits for the GPU, so this small one is the host's.

    def adapt(self, step: Step, batch: Batch) -> None:
        labeled, target = logits_of(step, *batch.views("labeled", "weak"))
        # An SVD would raise on a NaN, before the run could say where it diverged.
        predictions = step.gather(target).softmax(1).nan_to_num()
        transfer = -torch.linalg.svdvals(predictions.cpu()).mean().to(target.device)
        step.record("loss/transfer", transfer)
        loss = cross_entropy(labeled, batch.labels) + self.config.transfer_weight * transfer
        step.update("total", loss, *step.branches["cnn"])
