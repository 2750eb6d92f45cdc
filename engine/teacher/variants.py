"""Ways to bring the target's features to the source's, which assume more or less of its mix of classes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.engine.teacher.probe import Labeled, Probe


class Task(NamedTuple):
    """A teacher's features, each of length 1."""

    source: Labeled
    shots: Labeled
    unlabeled: Tensor
    classes: int

    @classmethod
    def of(cls, source: Labeled, shots: Labeled, unlabeled: Tensor, classes: int) -> "Task":
        return cls(source, shots, unlabeled, classes).moved(0.0, 0.0)

    @property
    def target(self) -> Tensor:
        """The shots, then the unlabelled images."""
        return torch.cat([self.shots.features, self.unlabeled])

    def moved(self, source_by: Tensor | float, target_by: Tensor | float) -> "Task":
        return Task(
            Labeled(F.normalize(self.source.features + source_by), self.source.labels),
            Labeled(F.normalize(self.shots.features + target_by), self.shots.labels),
            F.normalize(self.unlabeled + target_by),
            self.classes,
        )

    def probed(self) -> Tensor:
        return Probe([self.source, self.shots], self.classes)(self.unlabeled)


class Guess(NamedTuple):
    """The features as a variant moved them, and the unlabelled images' probabilities."""

    task: Task
    probabilities: Tensor


def plain(task: Task) -> Guess:
    """Assumes nothing."""
    return Guess(task, task.probed())


def centred(task: Task) -> Guess:
    """Assumes that the domains have the same mix of classes, and an even one."""
    task = task.moved(-task.source.features.mean(0), -task.target.mean(0))
    probabilities = task.probed()
    return Guess(task, F.normalize(probabilities / probabilities.mean(0).sqrt(), 1))


def shifted(task: Task) -> Guess:
    """Moves the target's mean onto the source's class means, in the mix that `plain` predicts."""
    features, labels = task.source
    mix = task.probed().argmax(1).bincount(minlength=task.classes).to(features.dtype)
    weights = (mix / labels.bincount(minlength=task.classes).clamp(min=1))[labels]
    expected = weights @ features / weights.sum().clamp(min=1)
    centre = features.mean(0)
    task = task.moved(-centre, expected - task.unlabeled.mean(0) - centre)
    return Guess(task, task.probed())


VARIANTS: dict[str, Callable[[Task], Guess]] = {"plain": plain, "centred": centred, "shifted": shifted}
