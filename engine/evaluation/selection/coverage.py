"""`clusters`, times how evenly the classes are predicted.

A model that merges classes merges their features too, so `clusters` alone can rise as it collapses.
"""

import math

from fastecb.engine.evaluation.selection import clusters
from fastecb.engine.evaluation.selection.criterion import Candidate
from fastecb.engine.teacher.clusters import entropy


def merit(candidate: Candidate) -> float:
    shares = candidate.cnn.probabilities.mean(0)
    return clusters.merit(candidate) * float(entropy(shares)) / math.log(len(shares))
