"""The images of known classes that a model keeps, from which it can later say "none of these"."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.engine.evaluation.scoring import read_all

if TYPE_CHECKING:
    from fastecb.engine.training.loop import Loop

MOST_PER_CLASS, FEWEST_PER_CLASS, WANTED = 32, 3, 2048


def references(loop: "Loop") -> torch.Tensor:
    """The deployed encoder's features of some labelled images of each class, the target's first."""
    source, shots, learner = loop.splits.source, loop.splits.labeled_target, loop.learner
    source = source.take(np.random.default_rng(0).permutation(len(source)))
    assert source.labels is not None and shots.labels is not None
    labels, classes = np.concatenate([shots.labels, source.labels]), learner.sizes.classes
    count = min(MOST_PER_CLASS, max(FEWEST_PER_CLASS, WANTED // classes))
    rows = np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(classes)])
    images = ImageSet(shots.paths + source.paths, None).take(rows)
    with learner.evaluating():
        return read_all(learner.delivered(loop.deployed).encoder, loop.backend, images, loop.world).cpu()
