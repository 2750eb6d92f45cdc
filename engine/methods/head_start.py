"""A head start's step: the CNN, and the head of the frozen ViT, learn each image's row of a lesson."""

from typing import NamedTuple

import torch

from fastecb.engine.methods.base import Batch, Sizes, Step
from fastecb.kernels import cross_entropy

# Its images come from all three sets as one, so a step takes three batches of them.
BATCHES_PER_STEP = 3


class Lesson(NamedTuple):
    """A row for each source, labelled target and unlabelled image, in that order."""

    features: torch.Tensor  # The ViT's.
    labels: torch.Tensor  # Probabilities.

    @classmethod
    def blank(cls, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> "Lesson":
        rows = sizes.source + sizes.labeled_target + sizes.unlabeled
        return cls(
            torch.ones((rows, sizes.features), device=device, dtype=dtype),
            torch.full((rows, sizes.classes), 1 / sizes.classes, device=device, dtype=dtype),
        )

    def teach(self, step: Step, batch: Batch) -> None:
        rows = batch.labeled_indices
        assert rows is not None
        cnn, labels = step.branches["cnn"], self.labels.index_select(0, rows)
        step.update("taught_cnn", cross_entropy(cnn(batch.labeled), labels), *cnn)
        logits = step.vit_head(self.features.index_select(0, rows))
        step.update("taught_vit_head", cross_entropy(logits, labels), step.vit_head)
