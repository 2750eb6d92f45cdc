"""Entropy minimisation (Grandvalet and Bengio, NeurIPS 2004): be confident on the unlabelled images."""

from dataclasses import dataclass

from fastecb.engine.methods.base import Batch, Method, Step, setting
from fastecb.kernels import cross_entropy, entropy


class ENT(Method):
    @dataclass(frozen=True)
    class Settings:
        entropy_weight: float = setting(0.1, "Weight of the entropy", 0)

    def adapt(self, step: Step, batch: Batch) -> None:
        assert batch.weak is not None
        n = len(batch.labels)
        logits = step.cnn_head(step.cnn(batch.labeled, batch.weak))
        supervised, uncertainty = cross_entropy(logits[:n], batch.labels), entropy(logits[n:])
        step.record("loss/supervised_cnn", supervised)
        step.record("loss/entropy", uncertainty)
        step.update("total", supervised + self.config.entropy_weight * uncertainty, step.cnn, step.cnn_head)
