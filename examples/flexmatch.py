"""FlexMatch (Zhang et al., 2021): FixMatch, with a lower threshold for the classes not yet learnt."""

from dataclasses import dataclass

import torch

from fastecb.engine.methods.base import Batch, Method, Sizes, Step, setting
from fastecb.kernels import cross_entropy, pseudo_label_loss


class FlexMatch(Method):
    @dataclass(frozen=True)
    class Settings:
        threshold: float = setting(0.95, "Confidence that the best-learnt class needs", 0, 1)

    unlabeled_views = ("weak", "strong")

    def state(self, sizes: Sizes) -> dict[str, torch.Tensor]:
        # Each image's last confident class. The number after the last class stands for none yet.
        return {"learnt": torch.full((sizes.unlabeled,), sizes.classes)}

    def adapt(self, step: Step, batch: Batch) -> None:
        views, cnn, learnt = (
            (batch.labeled, batch.weak, batch.strong),
            step.branches["cnn"],
            step.state["learnt"],
        )
        labeled, weak, strong = cnn(*views).split([len(view) for view in views])
        counts = weak.new_zeros(weak.shape[1] + 1).index_add_(0, learnt, weak.new_ones(len(learnt)))
        effect = counts[:-1] / counts.max()
        pseudo = pseudo_label_loss(strong, weak, self.config.threshold * effect / (2 - effect))
        step.record("kept/cnn_teaches", pseudo.mask)
        step.update("total", cross_entropy(labeled, batch.labels) + pseudo.loss, *cnn)

        images = batch.unlabeled_indices
        latest = torch.where(pseudo.confidence >= self.config.threshold, pseudo.labels, learnt[images])
        learnt[step.gather(images)] = step.gather(latest)
