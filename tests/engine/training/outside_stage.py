"""A stage as a user would write one."""

from dataclasses import dataclass

import torch

from fastecb.engine.stages.base import Drawing, Stage
from fastecb.kernels import cross_entropy, entropy


class Sharpen(Stage):
    """Entropy minimisation, weighted by a running mean of the confidence, on a source that it reweighs."""

    @dataclass(frozen=True)
    class Settings:
        weight: float = 0.1

    title = "sharpening"
    drawing = Drawing(views=("labeled", "weak"))

    def declare_state(self, sizes):
        return {"confidence": torch.zeros(())}

    def set_up(self, run):
        self.details["images"] = run.sizes.unlabeled

    def hook_is_due(self, step):
        return step == 0

    def hook(self, pause):
        return {"source": pause.over("source", pause.branches["cnn"]).softmax(1).amax(1)}

    def step(self, step, batch):
        cnn = step.branches["cnn"]
        labeled, weak = cnn(batch.labeled, batch.weak).split([len(batch.labeled), len(batch.weak)])
        confidence = step.gather(weak.detach()).softmax(1).amax(1).mean()
        self.state["confidence"] = self.state["confidence"].lerp(confidence, 0.5)
        weight = self.settings.weight * self.state["confidence"]
        step.update("sharpened", cross_entropy(labeled, batch.labels) + weight * entropy(weak), *cnn)
