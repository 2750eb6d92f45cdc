"""Methods that the tests name as `outside.py:Class`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from fastecb.engine.methods.base import Copy, Method, setting
from fastecb.engine.methods.parts.balance import class_balanced
from fastecb.kernels import cross_entropy


class Pairs(Method):
    """No sense as a method, but it leans on every seam, so that each one shapes the weights."""

    @dataclass(frozen=True)
    class Settings:
        every: int = setting(3, "Steps between pauses", 1)

    unlabeled_views = ("plain", "strong", "strong2")
    labeled_views = ("labeled_strong",)
    random_draws = 2
    deployed = "twin"

    def extra_branches(self):
        return {"twin": Copy("cnn", learns=True), "anchor": Copy("cnn")}

    def extra_modules(self, features, classes):
        return {"projection": nn.Linear(classes, 4)}

    def state(self, sizes):
        return {
            "bank": torch.zeros(sizes.unlabeled, sizes.classes),
            "visits": torch.zeros(sizes.source + sizes.labeled_target, dtype=torch.int64),
        }

    def refresh_every(self, adapt_steps):
        return self.config.every

    def refresh(self, pause):
        pause.state["bank"] = pause.over("unlabeled", pause.branches["twin"]).softmax(1)

    def sampling(self, pause):
        return {
            "source": class_balanced(pause.labels("source")),
            "unlabeled": pause.state["bank"][:, 0] + 0.1,
        }

    def adapt(self, step, batch):
        twin, bank, share = step.branches["twin"], step.state["bank"], batch.draws[:, :1, None, None]
        mixed = torch.lerp(batch.strong, batch.strong2, share.to(batch.strong.dtype))
        labeled, unlabeled = twin(batch.labeled_strong, mixed).split([len(batch.labels), len(mixed)])
        projected = step.modules["projection"](unlabeled)
        rows, sources = step.gather(projected), step.gather(labeled[batch.source_rows])
        pairs = (rows @ rows.T).tanh().mean() + (sources - sources.flip(0)).square().mean() / 100
        target = (bank[batch.unlabeled_indices] + step.branches["anchor"](batch.plain).softmax(1)) / 2
        visits = step.state["visits"][batch.labeled_indices]
        supervised = cross_entropy(labeled, batch.labels, weight=1 / (1 + visits.to(labeled.dtype)))
        loss = supervised + pairs * step.number / 10 + F.mse_loss(unlabeled.softmax(1), target)
        step.update("total", loss, *twin, step.modules["projection"])

        seen = step.gather(batch.labeled_indices)
        step.state["visits"].index_add_(0, seen, torch.ones_like(seen))
        bank += step.gather(unlabeled).softmax(1).mean(0) / 10
