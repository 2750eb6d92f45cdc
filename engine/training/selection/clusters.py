"""How well the CNN's classes agree with k-means on its features (Ericsson et al., 2023)."""

from fastecb.engine.teaching.clusters import Clusters
from fastecb.engine.training.selection.criterion import Candidate


def merit(candidate: Candidate) -> float:
    features, probabilities = candidate.cnn
    return Clusters(features, probabilities.shape[1]).agreement(probabilities.argmax(1))
