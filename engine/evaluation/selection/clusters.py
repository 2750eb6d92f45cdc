"""How well the CNN's classes agree with k-means on its features (Ericsson et al., 2023)."""

from fastecb.engine.evaluation.selection.criterion import Candidate
from fastecb.engine.teacher.clusters import Clusters


def merit(candidate: Candidate) -> float:
    features, probabilities = candidate.cnn
    return Clusters(features, probabilities.shape[1]).agreement(probabilities.argmax(1))
