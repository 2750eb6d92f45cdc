"""Prototype-based multi-level learning (Huang et al., IJCAI 2023), with a moving mean of each target class.

    CE(L, y) + PL + batch_weight X(p^4, p'^4), and after a delay also
    batch_weight X(r, r') + CE(the source's r, y) + mean(1 - the strong view's cosine to prototype o)

`p` and `p'` are the weak and strong predictions, `r` those by the cosines to the prototypes, and `o` is
the class that optimal transport gives a weak view. `X` is the off-diagonal share of two views' correlations.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.engine.methods.base import Batch, Copy, Method, Pause, Sizes, Step, setting
from fastecb.engine.methods.parts.classes import class_means
from fastecb.engine.methods.parts.mixing import mix
from fastecb.engine.methods.parts.passes import hidden_of, hidden_over
from fastecb.engine.models.heads import HIDDEN_WIDTH
from fastecb.kernels import cross_entropy, pseudo_label_loss

TRANSPORT_ROUNDS, SHARPNESS = 21, 4
# Shares of the steps: before prototypes keep any of their past, and before unlabelled images move them.
WITHOUT_MOMENTUM, SHOTS_ALONE = 0.0004, 0.0012


def class_confusion(first: Tensor, second: Tensor) -> Tensor:
    """`X`, from logits. In float64, as a class that no row is near would leave float32 with 0 / 0."""
    products = first.double().softmax(1).T @ second.double().softmax(1)
    shares = products.diagonal() / torch.stack([products.sum(0), products.sum(1)]).clamp_min(1e-100)
    return (1 - shares.mean()).to(first.dtype)


def transported(cosines: Tensor) -> Tensor:
    kernel, (rows, classes) = (cosines - 1).exp(), cosines.shape
    by_row = kernel.new_full((rows,), 1 / rows)
    for _ in range(TRANSPORT_ROUNDS):
        by_class = (classes * by_row @ kernel).rsqrt()
        by_row = (rows * kernel @ by_class).rsqrt()
    return (kernel * by_class).argmax(1)


class ProML(Method):
    @dataclass(frozen=True)
    class Settings:
        threshold: float = setting(0.95, "Confidence from which a prediction is a pseudo-label", 0, 1)
        transport_threshold: float = setting(0.4, "Confidence from which an image moves a prototype", 0, 1)
        batch_weight: float = setting(0.2, "Weight of the class correlations", 0)
        prototype_momentum: float = setting(0.9, "What a prototype keeps of itself in a step", 0, 1)
        delay: float = setting(0.002, "Share of the steps before the prototypes' losses begin", 0, 1)
        average_decay: float = setting(0.99, "Of the deployed weights' moving average", 0, 1)

    unlabeled_views = ("weak", "strong")
    uses_vit = False
    needs_shots = True
    deployed = "average"

    def extra_branches(self) -> dict[str, Copy]:
        return {"average": Copy("cnn", decay=self.config.average_decay)}

    def state(self, sizes: Sizes) -> dict[str, Tensor]:
        return {"prototypes": torch.zeros(sizes.classes, HIDDEN_WIDTH)}

    def refresh(self, pause: Pause) -> None:
        """They start from the shots, since a short run's delay would leave most of them empty."""
        shots = pause.cnn_head.embed(hidden_over(pause, "labeled_target"))
        means, _ = class_means(shots, pause.labels("labeled_target"), pause.sizes.classes)
        pause.state["prototypes"] = F.normalize(means)

    def adapt(self, step: Step, batch: Batch) -> None:
        (cnn, head), config = step.branches["cnn"], self.config
        source, shots = batch.source_rows, batch.target_rows
        prototypes, is_late = step.state["prototypes"], step.number > self.steps(config.delay)
        hidden = hidden_of(step, *batch.views("labeled", "weak", "strong"))
        labeled, weak, strong = map(head.classify, hidden)
        embedded = [head.embed(rows) for rows in hidden]
        of_labeled, of_weak, of_strong = (rows @ F.normalize(prototypes).T for rows in embedded)
        pseudo = pseudo_label_loss(strong, weak, config.threshold)
        moved_to = step.share_of(transported(step.gather(of_weak.detach())))

        def confusion(scale: float, *views: Tensor) -> Tensor:
            return config.batch_weight * class_confusion(*(scale * step.gather(view) for view in views))

        between = cross_entropy(head.scale * of_labeled[source], batch.labels[source])
        within = 1 - of_strong.gather(1, moved_to[:, None]).mean()
        late = is_late * (confusion(head.scale, of_weak, of_strong) + between + within)
        supervised = cross_entropy(labeled, batch.labels)
        early = supervised + pseudo.loss + confusion(SHARPNESS, weak, strong)
        step.record("kept/cnn_teaches", pseudo.mask)
        for name, term in {"supervised_cnn": supervised, "between": between, "within": within}.items():
            step.record(f"loss/{name}", term)
        step.update("total", early + late, cnn, head)

        unsure = torch.where(is_late & (pseudo.confidence >= config.transport_threshold), moved_to, -1)
        guesses = torch.where(pseudo.mask & (step.number > self.steps(SHOTS_ALONE)), pseudo.labels, unsure)
        members = step.gather(torch.cat([embedded[0][shots], embedded[1]]).detach())
        classes = step.gather(torch.cat([batch.labels[shots], guesses]))
        means, present = class_means(members, classes, len(prototypes))
        kept = config.prototype_momentum * (step.number >= self.steps(WITHOUT_MOMENTUM)).to(means.dtype)
        step.state["prototypes"] = F.normalize(torch.where(present, mix(prototypes, means, kept), prototypes))
