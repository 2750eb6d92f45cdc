"""COAL (Tan, Peng and Saenko, 2020): minimax entropy with self-training, for classes whose shares shift.

    CE(L, y) + mean(m CE(unlabelled, v)) - entropy_weight H, with H played as in MME

The source is drawn class-balanced. At intervals the target is labelled anew: `v` is an image's predicted
class, and `m` marks each class's most confident images. docs/baselines.md says which constants are ours.
"""

from dataclasses import dataclass

from torch import Tensor

from fastecb.engine.methods.base import Batch, Method, Pause, Sizes, Step, setting
from fastecb.engine.methods.parts.balance import class_balanced
from fastecb.engine.methods.parts.chosen import empty_table
from fastecb.engine.methods.parts.passes import hidden_of
from fastecb.engine.methods.parts.reversal import reverse_gradient
from fastecb.engine.methods.step import DrawnSet
from fastecb.kernels import cross_entropy, entropy


class COAL(Method):
    @dataclass(frozen=True)
    class Settings:
        entropy_weight: float = setting(0.1, "Weight of the entropy", 0)
        first_share: float = setting(0.05, "Share of each class that is pseudo-labelled at first", 0, 1)
        last_share: float = setting(0.3, "The share that it grows to", 0, 1)
        ramp: float = setting(0.25, "Share of the steps over which it grows", 0, 1)
        refresh_interval: float = setting(0.05, "Share of the steps between passes over the target", 0, 1)

    uses_vit = False

    def state(self, sizes: Sizes) -> dict[str, Tensor]:
        return {"labels": empty_table(sizes.unlabeled)}

    def refresh_every(self, adapt_steps: int) -> int:
        return self.steps(self.config.refresh_interval)

    def refresh(self, pause: Pause) -> None:
        config, table = self.config, pause.state["labels"].fill_(-1)
        grown = min(int(pause.number) / self.steps(config.ramp), 1)
        share = config.first_share + grown * (config.last_share - config.first_share)
        confidence, guesses = pause.over("unlabeled", pause.branches["cnn"]).double().softmax(1).max(1)
        order = confidence.argsort(descending=True, stable=True)
        for label in guesses.unique():
            members = order[guesses[order] == label]
            table[members[: max(round(share * len(members)), share > 0)]] = label

    def sampling(self, pause: Pause) -> dict[DrawnSet, Tensor]:
        return {"source": class_balanced(pause.labels("source"))}

    def adapt(self, step: Step, batch: Batch) -> None:
        (cnn, head), guesses = step.branches["cnn"], step.state["labels"][batch.unlabeled_indices]
        labeled, target = hidden_of(step, *batch.views("labeled", "weak"))
        self_training = cross_entropy(head.classify(target), guesses, weight=guesses >= 0)
        uncertainty = entropy(head.classify(reverse_gradient(target)))
        step.record("kept/in_table", guesses >= 0)
        step.record("loss/self_training", self_training)
        step.record("loss/entropy", uncertainty)
        supervised = cross_entropy(head.classify(labeled), batch.labels)
        step.update("total", supervised + self_training - self.config.entropy_weight * uncertainty, cnn, head)
