"""`clusters`, times how evenly the classes are predicted.

A model that merges classes merges their features too, so `clusters` alone can rise as it collapses.
"""

import math

from fastecb.engine.teaching.clusters import entropy
from fastecb.engine.training.selection import clusters
from fastecb.engine.training.selection.criterion import Candidate


def merit(candidate: Candidate) -> float:
    shares = candidate.cnn.probabilities.mean(0)
    return clusters.merit(candidate) * float(entropy(shares)) / math.log(len(shares))
