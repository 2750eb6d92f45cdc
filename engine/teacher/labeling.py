"""The teacher's soft labels for a target, and which images are too far from every class to teach."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.engine.teacher.clusters import Clusters
from fastecb.engine.teacher.familiarity import familiarity
from fastecb.engine.teacher.neighbours import Graph
from fastecb.engine.teacher.probe import Labeled
from fastecb.engine.teacher.variants import VARIANTS, Guess, Task

# An image is far if it is as unfamiliar as this lowest share of the target would be, were their classes
# unknown. A higher limit catches more of a neighbouring class, but loses many hard images of the known ones.
FAR_QUANTILE = 0.1
# Where classes lie well apart those scores hardly vary, so the limit is this far on to a typical image's.
FAR_MARGIN = 0.25
# A teacher that hardly tells the classes apart would otherwise find half of any target far.
MOST_FAR = 0.25


class Labeling(NamedTuple):
    """The tensors have a row for each unlabelled image."""

    probabilities: Tensor
    open_set_scores: Tensor  # Higher where it is more likely of no class.
    is_far: Tensor
    variant: str
    # Of each variant that was tried: how well its classes agree with the target's clusters.
    agreements: dict[str, float]


class _Spread(NamedTuple):
    task: Task
    graph: Graph
    probabilities: Tensor  # Of the shots too.
    agreement: float


def _spread(guess: Guess, clusters: Clusters) -> _Spread:
    task, guessed = guess
    graph, shots = Graph(task.target), len(task.shots.labels)
    given = F.one_hot(task.shots.labels, task.classes).to(guessed)
    spread = graph.spread(torch.cat([given, guessed]), held=shots)
    # The graph makes any guess look like clusters, and the probe alone is noisy, so both count.
    agreement = sum(clusters.agreement(each.argmax(1)) for each in (guessed, spread[shots:])) / 2
    return _Spread(task, graph, spread, agreement)


def label_target(task: Task, variant: str = "auto") -> Labeling:
    clusters = Clusters(task.unlabeled, task.classes)
    tried = {
        name: _spread(way(task), clusters) for name, way in VARIANTS.items() if variant in ("auto", name)
    }
    agreements = {name: each.agreement for name, each in tried.items()}
    variant = max(agreements, key=agreements.__getitem__)
    task, graph, probabilities, _ = tried[variant]

    known, shots = Labeled(*map(torch.cat, zip(task.source, task.shots, strict=True))), len(task.shots.labels)
    scores = graph.spread(familiarity(task.target, probabilities.argmax(1), known))
    familiar, if_unknown = scores[shots:].unbind(1)
    is_far = familiar < _least_to_teach(familiar, if_unknown)
    # An image that is as near to other classes as to its own is the stranger for it.
    return Labeling(probabilities[shots:], if_unknown / 2 - familiar, is_far, variant, agreements)


def _least_to_teach(familiar: Tensor, if_unknown: Tensor) -> Tensor:
    limit = _quantile(if_unknown, FAR_QUANTILE).lerp(familiar.median(), FAR_MARGIN)
    return limit.minimum(_quantile(familiar, MOST_FAR))


def _quantile(values: Tensor, share: float) -> Tensor:
    return values.sort().values[int(share * (len(values) - 1))]
