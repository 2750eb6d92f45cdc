"""The auxiliary target-oriented classifier (Liang et al., CVPR 2021), in its neighbourhood form.

    CE(source, y) + CE(shots, y) + weight t sum(w CE(unlabelled, v)) / sum(w)

The first two have smoothed labels, and `t` is the share of the steps. `w` and `v` are the largest mean score
of an image's neighbours in a bank, and its class. After the update, the bank gets the batch's target images
anew: their embeddings, and their squared predictions as shares of each class's sum over the batch.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.engine.methods.base import Batch, Method, Sizes, Step, setting
from fastecb.engine.methods.parts.passes import hidden_of, steps_done
from fastecb.engine.models.heads import HIDDEN_WIDTH
from fastecb.kernels import cross_entropy, functional


class ATDOC(Method):
    @dataclass(frozen=True)
    class Settings:
        transfer_weight: float = setting(0.2, "Weight of the loss on the target, by the last step", 0)
        neighbours: int = setting(5, "How many of the bank's images vote", 1, 1000)
        smoothing: float = setting(0.1, "Of the given labels", 0, 1)

    uses_vit = False

    def state(self, sizes: Sizes) -> dict[str, Tensor]:
        rows = sizes.unlabeled + sizes.labeled_target
        scores = torch.full((rows, sizes.classes), 1 / sizes.classes)
        return {"features": F.normalize(torch.rand(rows, HIDDEN_WIDTH)), "scores": scores}

    def adapt(self, step: Step, batch: Batch) -> None:
        weak, labeled_places, own_places = batch.weak, batch.labeled_indices, batch.unlabeled_indices
        assert weak is not None and labeled_places is not None and own_places is not None
        (cnn, head), config, bank, shots = step.branches["cnn"], self.config, step.state, batch.target_rows
        labeled, unlabeled = hidden_of(step, batch.labeled, weak)
        logits, has_shots = head.classify(labeled), shots.stop > shots.start
        supervised = sum(
            functional.cross_entropy(logits[rows], batch.labels[rows], label_smoothing=config.smoothing)
            for rows in [batch.source_rows, shots][: 1 + has_shots]
        )

        likeness = head.embed(unlabeled.detach()) @ bank["features"].T
        likeness = likeness.scatter(1, own_places[:, None], -torch.inf)
        nearest = likeness.topk(max(min(config.neighbours, likeness.shape[1] - 1), 1)).indices
        weights, guesses = bank["scores"][nearest].mean(1).max(1)
        weights = weights / step.gather(weights).mean()
        transfer = cross_entropy(head.classify(unlabeled), guesses, weight=weights)
        ramp = (steps_done(step) + 1) / self.adapt_steps
        step.record("loss/transfer", transfer)
        step.update("total", supervised + config.transfer_weight * ramp * transfer, cnn, head)

        shot_places = labeled_places[shots] - step.sizes.source + step.sizes.unlabeled
        written = [(weak, own_places), (batch.labeled[shots], shot_places)]
        for views, places in written[: 1 + has_shots]:
            hidden, places = step.gather(head.fc1(cnn.evaluated(views)).detach()), step.gather(places)
            # An image that the batch holds twice writes its last row both times, in whatever order.
            last = ((places[:, None] == places) * torch.arange(len(places), device=places.device)).amax(1)
            bank["features"][places] = head.embed(hidden)[last]
            bank["scores"][places] = (2 * head.classify(hidden).detach().log_softmax(1)).softmax(0)[last]
