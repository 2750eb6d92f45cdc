"""Margin disparity discrepancy (Zhang et al., ICML 2019): a second head that agrees on the source alone.

    CE(L, y) + margin CE(a(source), v) - mean log(1 - softmax(a(unlabelled))[v])

`v` is the main head's class. The adversary `a` reads the features through a reversal that ramps up.
"""

from dataclasses import dataclass

import torch
from torch import nn

from fastecb.engine.methods.base import Batch, Method, Step, setting
from fastecb.engine.methods.parts.passes import steps_done
from fastecb.engine.methods.parts.reversal import reverse_gradient
from fastecb.engine.models.heads import Head
from fastecb.kernels import cross_entropy


class MDD(Method):
    @dataclass(frozen=True)
    class Settings:
        margin: float = setting(4.0, "Weight of the adversary's loss on the source", 0)
        reversal: float = setting(0.1, "The reversal's full strength", 0)
        ramp: float = setting(0.01, "Share of the steps over which it reaches 46% of that", 0, 1)

    uses_vit = False

    def extra_modules(self, features: int, classes: int) -> dict[str, nn.Module]:
        return {"adversary": Head(features, classes)}

    def adapt(self, step: Step, batch: Batch) -> None:
        (cnn, head), adversary, config = step.branches["cnn"], step.modules["adversary"], self.config
        features, n, source = cnn(*batch.views("labeled", "weak")), len(batch.labels), batch.source_rows
        strength = config.reversal * torch.tanh((steps_done(step) + 1) / (2 * self.steps(config.ramp)))
        main, other = head(features), adversary(reverse_gradient(features, strength))
        guesses = main.argmax(1)
        # The log of the other classes' share, which stays finite when the adversary is certain.
        elsewhere = other[n:].scatter(1, guesses[n:, None], -torch.inf).logsumexp(1) - other[n:].logsumexp(1)
        transfer = config.margin * cross_entropy(other[source], guesses[source]) - elsewhere.mean()
        step.record("loss/transfer", transfer)
        step.update("total", cross_entropy(main[:n], batch.labels) + transfer, cnn, head, adversary)
