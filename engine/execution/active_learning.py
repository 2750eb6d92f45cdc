"""Active learning: a method that `asks_for_labels` gets no shots, and chooses as many images to label."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from fastecb.data_pipeline.datasets.listing import NO_LABEL
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.errors import InputError

if TYPE_CHECKING:
    from fastecb.engine.execution.learner import Learner

# In such a method's state, the engine's record of the unlabelled images whose labels it has.
ASKED = "asked"


def asked_rows(learner: "Learner") -> np.ndarray:
    """Those images, as rows of `splits.unlabeled`. Other methods have none."""
    if not learner.method.asks_for_labels:
        return np.empty(0, np.int64)
    return np.flatnonzero(learner.networks.state[ASKED].cpu().numpy())


class Oracle:
    """Answers from the labels that the task withholds, within its budget."""

    def __init__(self, learner: "Learner", splits: Splits) -> None:
        if not learner.method.asks_for_labels:
            raise InputError("A method that asks for labels must declare `asks_for_labels`.")
        self._asked, self._budget = learner.networks.state[ASKED], splits.withheld
        selects = np.isin(splits.digests(splits.unlabeled), splits.digests(splits.validation))
        labels = np.where(selects, NO_LABEL, [entry.label for entry in splits.listing.unlabeled])
        self._answers = torch.from_numpy(labels).to(self._asked.device)

    @property
    def labels_left(self) -> int:
        return self._budget - int(self._asked.sum())

    def askable(self) -> torch.Tensor:
        return ((self._answers != NO_LABEL) & ~self._asked).nonzero()[:, 0]

    def ask(self, images: torch.Tensor) -> torch.Tensor:
        if len(images) > self.labels_left or not torch.isin(images, self.askable()).all():
            raise InputError("A method may ask for at most `labels_left` labels, all of `askable` images.")
        self._asked[images] = True
        return self._answers[images]
