"""Minimax entropy (Saito et al., ICCV 2019): class prototypes raise the entropy, the features lower it."""

from dataclasses import dataclass

from fastecb.engine.methods.base import Batch, Method, Step, setting
from fastecb.engine.methods.parts.reversal import reverse_gradient
from fastecb.kernels import cross_entropy, entropy


class MME(Method):
    @dataclass(frozen=True)
    class Settings:
        entropy_weight: float = setting(0.1, "Weight of the entropy", 0)

    def adapt(self, step: Step, batch: Batch) -> None:
        assert batch.weak is not None
        n, head = len(batch.labels), step.cnn_head
        # The prototypes are the rows of fc2, so fc1 is on the features' side of the game.
        hidden = head.fc1(step.cnn(batch.labeled, batch.weak))
        supervised = cross_entropy(head.classify(hidden[:n]), batch.labels)
        uncertainty = entropy(head.classify(reverse_gradient(hidden[n:])))
        step.record("loss/supervised_cnn", supervised)
        step.record("loss/entropy", uncertainty)
        step.update("total", supervised - self.config.entropy_weight * uncertainty, step.cnn, head)
