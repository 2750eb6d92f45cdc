"""SENTRY (Prabhu et al., ICCV 2021): entropy steered by a committee of views, on class-balanced batches.

    CE(L, y) + diversity_weight mean(p . log q) + committee_weight mean(h)

`p` is the plain view's prediction, and `q` the classes' shares in a queue of such predictions. Three strong
views vote on its class. Where most agree, `h` is the entropy of the last that does; elsewhere it is minus the
entropy of the last that does not.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastecb.engine.methods.base import Batch, Method, Pause, Sizes, Step, setting
from fastecb.engine.methods.parts.balance import class_balanced
from fastecb.engine.methods.parts.chosen import empty_table
from fastecb.engine.methods.parts.classes import one_hot
from fastecb.engine.methods.parts.passes import logits_of
from fastecb.engine.methods.step import DrawnSet
from fastecb.kernels import cross_entropy

COMMITTEE = ("strong", "strong2", "strong3")
EPSILON = 1e-12


class SENTRY(Method):
    @dataclass(frozen=True)
    class Settings:
        diversity_weight: float = setting(0.1, "Weight of the term that evens out the predicted classes", 0)
        committee_weight: float = setting(1.0, "Weight of the committee's entropy", 0)
        queue: int = setting(256, "How many predictions the queue holds", 1, 1_000_000)
        refresh_interval: float = setting(0.025, "Share of the steps between passes over the target", 0, 1)

    unlabeled_views = ("plain", *COMMITTEE)
    uses_vit = False

    def state(self, sizes: Sizes) -> dict[str, Tensor]:
        return {"queue": empty_table(self.config.queue)}

    def refresh_every(self, adapt_steps: int) -> int:
        return self.steps(self.config.refresh_interval)

    def refresh(self, pause: Pause) -> None:
        pause.state["queue"].fill_(-1)

    def sampling(self, pause: Pause) -> dict[DrawnSet, Tensor]:
        guesses = pause.over("unlabeled", lambda views: pause.branches["cnn"](views).argmax(1))
        return {"source": class_balanced(pause.labels("source")), "unlabeled": class_balanced(guesses)}

    def adapt(self, step: Step, batch: Batch) -> None:
        labeled, plain, *others = logits_of(step, *batch.views("labeled", "plain", *COMMITTEE))
        guesses, queue, config = plain.argmax(1), step.state["queue"], self.config
        step.state["queue"] = torch.cat([queue, step.gather(guesses)])[-len(queue) :]
        shares = one_hot(queue, step.sizes.classes, plain).mean(0)
        diversity = (plain.softmax(1) @ (shares + EPSILON).log()).mean()

        votes = torch.stack(others).softmax(2)
        agrees = votes.argmax(2) == guesses
        is_consistent = 2 * agrees.sum(0) > len(votes)
        turns = torch.arange(len(votes), device=votes.device)[:, None]
        last = ((agrees == is_consistent) * turns).amax(0, keepdim=True)
        entropies = -(votes * (votes + EPSILON).log()).sum(2).gather(0, last)[0]
        committee = torch.where(is_consistent, entropies, -entropies).mean()

        step.record("kept/consistent", is_consistent)
        step.record("loss/committee", committee)
        loss = config.diversity_weight * diversity + config.committee_weight * committee
        step.update("total", cross_entropy(labeled, batch.labels) + loss, *step.branches["cnn"])
