"""Source label adaptation (Yu and Lin, CVPR 2023): a host method, whose source labels are softened.

The first update is on `(CE(source, (1 - alpha) y + alpha q) + CE(shots, y)) / 2`, and the second is the
host's on the unlabelled images. `q = softmax(-sharpness |e - c|)`, where `e` is a source image's scaled
embedding and `c` the centres of the target's predicted classes. `alpha` is 0 until those are first made.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fastecb.engine.methods.base import Batch, Pause, Sizes, Step, setting
from fastecb.engine.methods.cdac import CDAC
from fastecb.engine.methods.parts.chosen import empty_table
from fastecb.engine.methods.parts.classes import class_means, one_hot
from fastecb.engine.methods.parts.mixing import mix
from fastecb.engine.methods.parts.passes import hidden_of, hidden_over
from fastecb.engine.methods.parts.reversal import reverse_gradient
from fastecb.engine.models.heads import HIDDEN_WIDTH
from fastecb.kernels import cross_entropy, entropy


class SLA(CDAC):
    @dataclass(frozen=True)
    class Settings(CDAC.Settings):
        ramp: float = setting(0.2, "Share of the steps over which that rises", 0, 1)
        host: Literal["cdac", "mme"] = setting("cdac", "The method whose source labels are softened")
        entropy_weight: float = setting(0.1, "Weight of the entropy, under `mme`", 0)
        alpha: float = setting(0.3, "The centres' share of a source label", 0, 1)
        sharpness: float = setting(0.6, "Multiplies the distances to the centres", 0)
        delay: float = setting(0.2, "Share of the steps that the host takes alone", 0, 1)
        refresh_interval: float = setting(0.05, "Share of the steps between passes over the target", 0, 1)

    needs_shots = True

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        if config.host == "mme":
            self.unlabeled_views = ("weak",)

    def state(self, sizes: Sizes) -> dict[str, Tensor]:
        return {"centres": torch.zeros(sizes.classes, HIDDEN_WIDTH), "classes": empty_table(sizes.unlabeled)}

    def rate_restarts(self) -> Iterable[int]:
        return [self.steps(self.config.delay)]

    def pauses_before(self, step: int) -> bool:
        first = self.steps(self.config.delay)
        return step == first or (step > first and step % self.steps(self.config.refresh_interval) == 0)

    def refresh(self, pause: Pause) -> None:
        head, state, classes = pause.cnn_head, pause.state, pause.sizes.classes
        hidden = hidden_over(pause, "unlabeled")
        embedded, predicted = head.scale * head.embed(hidden), head.classify(hidden).argmax(1)
        centres, present = class_means(embedded, predicted, classes)
        # A class that no image is predicted to have keeps the images that it last had.
        state["centres"] = torch.where(present, centres, class_means(embedded, state["classes"], classes)[0])
        if present.all() or (state["classes"] < 0).all():
            state["classes"] = predicted

    def adapt(self, step: Step, batch: Batch) -> None:
        (cnn, head), config = step.branches["cnn"], self.config
        source, shots = batch.source_rows, batch.target_rows
        (hidden,) = hidden_of(step, batch.labeled)
        logits, embedded = head.classify(hidden), head.scale * head.embed(hidden[source].detach())
        distances = (embedded[:, None] - step.state["centres"]).norm(dim=2)
        alpha = config.alpha * (step.number >= self.steps(config.delay)).to(logits.dtype)
        given = one_hot(batch.labels[source], step.sizes.classes, logits)
        softened = mix((-config.sharpness * distances).softmax(1), given, alpha)
        loss = cross_entropy(logits[source], softened) + cross_entropy(logits[shots], batch.labels[shots])
        step.record("labels/moved", 1 - (softened * given).sum(1))
        step.update("supervised_cnn", loss / 2, cnn, head)

        if config.host == "cdac":
            self.cluster(step, batch)
        else:
            uncertainty = entropy(head.classify(reverse_gradient(*hidden_of(step, *batch.views("weak")))))
            step.update("unlabeled", -config.entropy_weight * uncertainty, cnn, head)
