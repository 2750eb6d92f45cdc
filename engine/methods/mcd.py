"""Maximum classifier discrepancy (Saito et al., CVPR 2018): two heads disagree, the CNN reconciles them."""

from dataclasses import dataclass

import torch
from torch import nn

from fastecb.engine.methods.base import Batch, Method, Step, setting
from fastecb.engine.models.heads import Head
from fastecb.kernels import cross_entropy, discrepancy


class MCD(Method):
    @dataclass(frozen=True)
    class Settings:
        conquer_steps: int = setting(4, "Updates of the CNN against the discrepancy", 1, 64)

    def extra_modules(self, features: int, classes: int) -> dict[str, nn.Module]:
        # Not the ViT's head, which would bring in what the ViT has learnt.
        return {"second_head": Head(features, classes)}

    def adapt(self, step: Step, batch: Batch) -> None:
        G, F1, F2 = step.cnn, step.cnn_head, step.modules["second_head"]
        L, y, W, n = batch.labeled, batch.labels, batch.weak, len(batch.labels)
        assert W is not None

        def supervised(features: torch.Tensor) -> torch.Tensor:
            return cross_entropy(F1(features), y) + cross_entropy(F2(features), y)

        def d(features: torch.Tensor) -> torch.Tensor:
            return discrepancy(F1(features), F2(features))

        step.update("supervised_cnn", supervised(G(L, W)[:n]), G, F1, F2)
        features = G.frozen(L, W)
        step.update("finding", supervised(features[:n]) - d(features[n:]), F1, F2)
        for turn in range(self.config.conquer_steps):
            step.update(f"conquering_{turn + 1}", d(G(W)), G)
