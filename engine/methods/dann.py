"""Domain-adversarial training (Ganin and Lempitsky, ICML 2015): features that hide their domain."""

import torch
import torch.nn.functional as F
from torch import nn

from fastecb.engine.methods.base import Batch, Method, NoSettings, Step
from fastecb.engine.methods.parts.reversal import reverse_gradient
from fastecb.engine.models.heads import HIDDEN_WIDTH, LOGIT_SCALE
from fastecb.kernels import cross_entropy

DISCRIMINATOR_WIDTH = 1024


class DANN(Method):
    Settings = NoSettings

    def extra_modules(self, features: int, classes: int) -> dict[str, nn.Module]:
        width = DISCRIMINATOR_WIDTH
        layers = nn.Linear(HIDDEN_WIDTH, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        return {"discriminator": nn.Sequential(*layers, nn.Linear(width, 1))}

    def adapt(self, step: Step, batch: Batch) -> None:
        assert batch.weak is not None
        head, discriminator = step.cnn_head, step.modules["discriminator"]
        hidden = head.fc1(step.cnn(batch.labeled, batch.weak))
        supervised = cross_entropy(head.classify(hidden[: len(batch.labels)]), batch.labels)

        strength = torch.tanh(5 * step.progress)  # the paper's 2 / (1 + exp(-10 p)) - 1
        # The head ignores a feature's length, so the CNN could grow it forever to beat the discriminator.
        is_source = discriminator(reverse_gradient(F.normalize(hidden) * LOGIT_SCALE, strength))
        sources = len(batch.weak)  # a step draws as many from each set; labelled target rows count as target
        domain = -(F.logsigmoid(is_source[:sources]).mean() + F.logsigmoid(-is_source[sources:]).mean()) / 2

        step.record("loss/supervised_cnn", supervised)
        step.record("loss/domain", domain)
        step.update("total", supervised + domain, step.cnn, head, discriminator)
