"""The selection scores, by the name that `schedule.selection` gives. None of them can see a test image."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from fastecb.engine.teacher.clusters import Clusters, entropy


class Outputs(NamedTuple):
    """A branch's, for the same sample of unlabelled target images each time."""

    features: Tensor
    probabilities: Tensor


@dataclass
class Candidate:
    """The weights at the end of a stage, or at a validation during adaptation."""

    # The deployed branch's accuracy on the validation images.
    validation: float | None
    # A pass of "cnn" or "vit" over the sample, which is made only if a criterion asks.
    read: Callable[[str], Outputs]

    @cached_property
    def cnn(self) -> Outputs:
        return self.read("cnn")


def clusters(candidate: Candidate) -> float:
    """How well the CNN's classes agree with k-means on its features (Ericsson et al., 2023)."""
    features, probabilities = candidate.cnn
    return Clusters(features, probabilities.shape[1]).agreement(probabilities.argmax(1))


def coverage(candidate: Candidate) -> float:
    """`clusters`, times how evenly the classes are predicted.

    A model that merges classes merges their features too, so `clusters` alone can rise as it collapses.
    """
    shares = candidate.cnn.probabilities.mean(0)
    return clusters(candidate) * float(entropy(shares)) / math.log(len(shares))


def information(candidate: Candidate) -> float:
    """InfoMax: the CNN is sure of each image, and spreads the images over the classes."""
    probabilities = candidate.cnn.probabilities
    mutual = entropy(probabilities.mean(0)) - entropy(probabilities).mean()
    return float(mutual) / math.log(probabilities.shape[1])


def agreement(candidate: Candidate) -> float:
    """How often the branches give the same class, beyond chance: two that have collapsed onto one score 0."""
    cnn, vit = (outputs.probabilities.argmax(1) for outputs in (candidate.cnn, candidate.read("vit")))
    classes = candidate.cnn.probabilities.shape[1]
    chance = int(cnn.bincount(minlength=classes) @ vit.bincount(minlength=classes)) / len(cnn) ** 2
    return (int((cnn == vit).sum()) / len(cnn) - chance) / (1 - chance) if chance < 1 else 0.0


# The highest score is selected, and a tie goes to the further adapted. With none, the last step is.
Criterion = Callable[[Candidate], float | None]
CRITERIA: dict[str, Criterion] = {
    "validation": lambda candidate: candidate.validation,
    "last": lambda _: None,
    "clusters": clusters,
    "coverage": coverage,
    "information": information,
    "agreement": agreement,
}
# It gives the verdict, and by default selects where there are no validation images.
WITHOUT_LABELS = "coverage"


def criterion_for(setting: str | None, validation_images: int) -> str:
    return setting or ("validation" if validation_images else WITHOUT_LABELS)
