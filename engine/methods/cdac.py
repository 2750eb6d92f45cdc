"""Cross-domain adaptive clustering (Li et al., CVPR 2021). Two updates: `CE(L, y)`, then `AAC + PL + CON`.

    AAC = mean_ij [s_ij log P_ij + (1 - s_ij) log(1 - P_ij)], lowered by the head and raised by the CNN
    PL  = the pseudo-label loss from the weak view to the second strong one
    CON = w(t) mean (p1 - p2)^2 between the strong views, with w(t) = weight exp(-5 (1 - t / ramp)^2)

`P_ij` is the product of image i's weak and image j's strong prediction, and `s_ij` says whether the encoder's
largest features are the same ones in both weak views.
"""

from dataclasses import dataclass

import torch

from fastecb.engine.methods.base import Batch, Method, Step, setting
from fastecb.engine.methods.parts.head_losses import head_cross_entropy
from fastecb.engine.methods.parts.passes import steps_done
from fastecb.engine.methods.parts.reversal import reverse_gradient
from fastecb.kernels import discrepancy, pseudo_label_loss

EPSILON = 1e-7


class CDAC(Method):
    @dataclass(frozen=True)
    class Settings:
        threshold: float = setting(0.95, "Confidence from which a prediction is a pseudo-label", 0, 1)
        top_features: int = setting(5, "How many largest features two images must share to be alike", 1)
        consistency_weight: float = setting(30.0, "Weight of the consistency loss", 0)
        ramp: float = setting(0.4, "Share of the steps over which that rises", 0, 1)

    unlabeled_views: tuple[str, ...] = ("weak", "strong", "strong2")
    uses_vit = False

    def adapt(self, step: Step, batch: Batch) -> None:
        cnn, head = step.branches["cnn"]
        step.update("supervised_cnn", head_cross_entropy(head, cnn(batch.labeled), batch.labels), cnn, head)
        self.cluster(step, batch)

    def cluster(self, step: Step, batch: Batch) -> None:
        (cnn, head), config = step.branches["cnn"], self.config
        features = cnn(*batch.views("weak", "strong", "strong2"))
        hidden = head.fc1(features)
        weak, first, second = head.classify(hidden).chunk(3)

        largest = features.detach()[: len(weak)].topk(min(config.top_features, features.shape[1])).indices
        largest = step.gather(largest.sort().values)
        same = (largest[:, None] == largest).all(2)
        p, p1 = (step.gather(head.classify(reverse_gradient(h)).softmax(1)) for h in hidden.chunk(3)[:2])
        products = p @ p1.T
        clustering = (torch.where(same, products, 1 - products).clamp_min(0) + EPSILON).log().mean()

        pseudo = pseudo_label_loss(second, weak, config.threshold)
        ramp = torch.exp(-5 * (1 - steps_done(step) / self.steps(config.ramp)).clamp_min(0) ** 2)
        consistency = config.consistency_weight * ramp * discrepancy(first, second, p=2)

        step.record("pairs/alike", same)
        step.record("kept/cnn_teaches", pseudo.mask)
        step.record("loss/clustering", clustering)
        step.record("loss/consistency", consistency)
        step.update("unlabeled", clustering + pseudo.loss + consistency, cnn, head)
