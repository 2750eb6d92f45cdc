"""The images of known classes that a model keeps, for its open-set score."""

import numpy as np
import torch

from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.engine.evaluation.scoring import Evaluator
from fastecb.engine.inference.open_set import NEIGHBOURS

MOST_PER_CLASS, WANTED = 32, 2048


def references(evaluator: Evaluator) -> torch.Tensor:
    """The deployed encoder's features of some labelled images of each class, the target's first."""
    source, shots, learner = evaluator.splits.source, evaluator.splits.labeled_target, evaluator.learner
    source = source.take(np.random.default_rng(0).permutation(len(source)))
    assert source.labels is not None and shots.labels is not None
    labels, classes = np.concatenate([shots.labels, source.labels]), learner.sizes.classes
    count = min(MOST_PER_CLASS, max(NEIGHBOURS, WANTED // classes))
    of_classes = [np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]
    # A rare class's few are repeated, or its images would be scored against other classes' too.
    rows = np.concatenate([np.resize(own, max(len(own), NEIGHBOURS)) for own in of_classes])
    images = ImageSet(shots.paths + source.paths, None).take(rows)
    return evaluator.read(learner.delivered(learner.method.deployed).encoder, images)
