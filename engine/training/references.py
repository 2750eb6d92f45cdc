"""The images of known classes that a model keeps, for its open-set score."""

import numpy as np
import torch

from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.engine.evaluation.scoring import Evaluator

MOST_PER_CLASS, FEWEST_PER_CLASS, WANTED = 32, 3, 2048


def references(evaluator: Evaluator) -> torch.Tensor:
    """The deployed encoder's features of some labelled images of each class, the target's first."""
    source, shots, learner = evaluator.splits.source, evaluator.splits.labeled_target, evaluator.learner
    source = source.take(np.random.default_rng(0).permutation(len(source)))
    assert source.labels is not None and shots.labels is not None
    labels, classes = np.concatenate([shots.labels, source.labels]), learner.sizes.classes
    count = min(MOST_PER_CLASS, max(FEWEST_PER_CLASS, WANTED // classes))
    rows = np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(classes)])
    images = ImageSet(shots.paths + source.paths, None).take(rows)
    return evaluator.read(learner.delivered(learner.method.deployed).encoder, images)
