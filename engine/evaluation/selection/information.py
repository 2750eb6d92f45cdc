"""InfoMax: the CNN is sure of each image, and spreads the images over the classes."""

import math

from fastecb.engine.evaluation.selection.criterion import Candidate
from fastecb.engine.teacher.clusters import entropy


def merit(candidate: Candidate) -> float:
    probabilities = candidate.cnn.probabilities
    information = entropy(probabilities.mean(0)) - entropy(probabilities).mean()
    return float(information) / math.log(probabilities.shape[1])
