"""Graph-based adaptive betweenness clustering (Li et al., IEEE TIP 2023). Two updates: `CE(L, y)`, then

    CE(the pseudo-labelled images' strong views) + consistency_weight KL(sharpened p || p')
    + clustering_weight (ABC(source) + ABC(shots and pseudo-labelled images))

`p` and `p'` are an unlabelled image's weak and strong predictions. `ABC` is the binary cross-entropy of
`p'_i . p_j` against whether `p_i` predicts image j's label, over all pairs with a confident `p_i`, less those
that share a class and yet are unlike. docs/baselines.md has our reading of the open points.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastecb.engine.methods.base import Batch, Method, Pause, Sizes, Step, setting
from fastecb.engine.methods.parts.chosen import drawing, empty_table, labels_with
from fastecb.engine.methods.parts.head_losses import head_cross_entropy
from fastecb.engine.methods.parts.passes import logits_of
from fastecb.engine.methods.step import DrawnSet
from fastecb.kernels import consistency_loss, cross_entropy

EPSILON = 1e-7


class GABC(Method):
    @dataclass(frozen=True)
    class Settings:
        threshold: float = setting(0.95, "Confidence from which an unlabelled image is paired", 0, 1)
        table_threshold: float = setting(0.975, "Confidence from which it is pseudo-labelled", 0, 1)
        likeness: float = setting(0.2, "The product of predictions that a pair of one class needs", 0, 1)
        temperature: float = setting(0.85, "Sharpens the weak prediction", 0.01)
        consistency_weight: float = setting(0.03, "Weight of the consistency loss", 0)
        clustering_weight: float = setting(25.0, "Weight of the pairs' loss", 0)
        refresh_interval: float = setting(0.01, "Share of the steps between passes over the target", 0, 1)

    unlabeled_views = ("weak", "strong")
    labeled_views = ("labeled_strong",)
    draws_chosen = True
    uses_vit = False

    def state(self, sizes: Sizes) -> dict[str, Tensor]:
        return {"labels": empty_table(sizes.unlabeled)}

    def refresh_every(self, adapt_steps: int) -> int:
        return self.steps(self.config.refresh_interval)

    def refresh(self, pause: Pause) -> None:
        confidence, labels = pause.over("unlabeled", pause.branches["cnn"]).softmax(1).max(1)
        pause.state["labels"] = torch.where(confidence > self.config.table_threshold, labels, -1)

    def sampling(self, pause: Pause) -> dict[DrawnSet, Tensor]:
        return drawing(pause.state["labels"] >= 0)

    def adapt(self, step: Step, batch: Batch) -> None:
        (cnn, head), config, chosen = step.branches["cnn"], self.config, batch.chosen_rows
        labels, given = labels_with(step.state["labels"], batch), slice(chosen.start)
        supervised = head_cross_entropy(head, cnn(batch.labeled[given]), labels[given])
        step.update("supervised_cnn", supervised, cnn, head)

        with torch.no_grad():
            anchors, weak = logits_of(step, *batch.views("labeled", "weak"))
        taught, strong = logits_of(step, batch.labeled_strong[chosen], *batch.views("strong"))
        plain, perturbed = weak.softmax(1), strong.softmax(1)
        confidence, guesses = plain.max(1, keepdim=True)

        def betweenness(rows: slice) -> Tensor:
            others, classes = step.gather(anchors[rows].softmax(1)).T, step.gather(labels[rows])
            same, products = guesses == classes, perturbed @ others
            is_sound = ~same | (plain @ others > config.likeness)
            kept = (confidence > config.threshold) & (classes >= 0) & is_sound
            losses = -(torch.where(same, products, 1 - products).clamp_min(0) + EPSILON).log()
            return (kept * losses).sum(1).mean() / (classes >= 0).sum().clamp_min(1)

        clustering = betweenness(batch.source_rows) + betweenness(slice(batch.source_rows.stop, None))
        consistency = consistency_loss(strong, weak, kind="kl", temperature=config.temperature)
        loss = cross_entropy(taught, labels[chosen], weight=labels[chosen] >= 0)
        loss = loss + config.consistency_weight * consistency + config.clustering_weight * clustering
        step.record("kept/in_table", step.state["labels"] >= 0)
        step.record("loss/clustering", clustering)
        step.update("unlabeled", loss, cnn, head)
