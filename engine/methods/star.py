"""STar (Singh et al., CVPR Workshops 2021), which chooses the target images that get labels. Two updates:

    mean((1 - exp(-l))^2 l), where l is the class-weighted cross-entropy of the source and the chosen images
    (the share of confident weak views) CE(strong, the weak view's class) - entropy_weight H, played as in MME

At intervals it clusters the target, and asks for the labels of the clusters' central images that are furthest
from any prototype. A prototype that has been drifting more than most counts as further.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastecb.engine.methods.base import Batch, Method, Pause, Sizes, Step, setting
from fastecb.engine.methods.parts.chosen import drawing, empty_table, labels_with
from fastecb.engine.methods.parts.passes import hidden_of, hidden_over
from fastecb.engine.methods.parts.reversal import reverse_gradient
from fastecb.engine.methods.step import DrawnSet
from fastecb.engine.models.heads import HIDDEN_WIDTH
from fastecb.engine.teacher.clusters import k_means
from fastecb.kernels import cross_entropy, functional

CLASS_BALANCE, DRIFT_MEMORY, EPSILON = 0.9999, 0.2, 1e-5


class STar(Method):
    @dataclass(frozen=True)
    class Settings:
        threshold: float = setting(0.95, "Confidence from which a weak view counts as confident", 0, 1)
        entropy_weight: float = setting(0.1, "Weight of the entropy", 0)
        ask_interval: float = setting(0.047, "Share of the steps between asking for a label per class", 0, 1)
        drift_interval: float = setting(0.002, "Share of the steps over which a drift is measured", 0, 1)

    unlabeled_views = ("weak", "strong")
    draws_chosen = True
    uses_vit = False
    asks_for_labels = True

    def state(self, sizes: Sizes) -> dict[str, Tensor]:
        by_class = {"class_weights": torch.ones(sizes.classes), "drift": torch.zeros(sizes.classes)}
        return by_class | {
            "labels": empty_table(sizes.unlabeled),
            "snapshot": torch.zeros(sizes.classes, HIDDEN_WIDTH),
        }

    def refresh_every(self, adapt_steps: int) -> int:
        return self.steps(self.config.ask_interval)

    def refresh(self, pause: Pause) -> None:
        if not pause.number:
            counts = pause.labels("source").bincount(minlength=pause.sizes.classes).clamp_min(1)
            weights = 1 / (1 - CLASS_BALANCE ** counts.double())
            pause.state["class_weights"] = weights / weights.mean()
            pause.state["snapshot"] = pause.cnn_head.fc2.weight
        elif pause.labels_left and len(pool := pause.askable()):
            images = _worth_asking(pause, pool)[: min(pause.sizes.classes, pause.labels_left)]
            pause.state["labels"][images] = pause.ask(images)

    def sampling(self, pause: Pause) -> dict[DrawnSet, Tensor]:
        has_label = pause.state["labels"] >= 0
        is_split = has_label.any() and not has_label.all()
        return drawing(has_label) | ({"unlabeled": ~has_label} if is_split else {})

    def adapt(self, step: Step, batch: Batch) -> None:
        (cnn, head), config, state = step.branches["cnn"], self.config, step.state
        logits, labels = head(cnn(batch.labeled)), labels_with(state["labels"], batch)
        losses = functional.cross_entropy(
            logits, labels, state["class_weights"], ignore_index=-1, reduction="none"
        )
        focal = (torch.expm1(-losses) ** 2 * losses).sum() / (labels >= 0).sum()
        step.update("supervised_cnn", focal, cnn, head)

        weak, strong = hidden_of(step, *batch.views("weak", "strong"))
        p = head.classify(reverse_gradient(weak)).softmax(1)
        confidence, guesses = p.detach().max(1)
        share = step.gather((confidence > config.threshold).to(p.dtype)).mean()
        taught = share * cross_entropy(head.classify(strong), guesses)
        certainty = (p * (p + EPSILON).log()).sum(1).mean()
        step.record("kept/confident", share)
        step.update("unlabeled", taught + config.entropy_weight * certainty, cnn, head)

        prototypes, drift = head.fc2.weight.detach(), state["drift"]
        is_due = (step.number + 1) % self.steps(config.drift_interval) == 0
        moved = (prototypes - state["snapshot"]).norm(dim=1)
        smoothed = torch.where(drift.any(), moved.lerp(drift, DRIFT_MEMORY), moved)
        state["drift"] = torch.where(is_due, smoothed, drift)
        state["snapshot"] = torch.where(is_due, prototypes, state["snapshot"])


def _worth_asking(pause: Pause, pool: Tensor) -> Tensor:
    """The central image of each of the pool's clusters, the most worth asking about first."""
    head, drift = pause.cnn_head, pause.state["drift"]
    embedded = head.embed(hidden_over(pause, "unlabeled"))[pool]
    cosines = k_means(embedded, 2 * pause.sizes.classes)[0] @ embedded.T
    # Both images of a cluster of two are as central, and rounding must not choose between them.
    central = (cosines >= cosines.amax(1, keepdim=True) - 1e-6).int().argmax(1).unique()
    distances, nearest = torch.cdist(embedded[central], head.fc2.weight).min(1)
    scores = distances * (drift / drift.mean()).nan_to_num(1).clamp_min(1)[nearest]
    return pool[central[scores.argsort(descending=True, stable=True)]]
