"""The learner's present weights, scored on a run's images."""

import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.splits import ImageSet, Splits
from fastecb.engine.distributed.passes import Reader, read_all
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.active_learning import asked_rows
from fastecb.engine.execution.learner import Learner
from fastecb.engine.methods.step import Branch
from fastecb.engine.runs.records import Accuracies, Snapshot
from fastecb.engine.stages.base import Stage


class Marks(NamedTuple):
    """A branch's, a row for each image."""

    right: np.ndarray
    confidence: np.ndarray


def mark(
    branches: Mapping[str, Reader | Branch], backend: Backend, images: ImageSet, world: World
) -> dict[str, Marks]:
    if not len(images) or images.labels is None:
        return dict.fromkeys(branches, Marks(np.empty(0, bool), np.empty(0)))

    def classify(views: torch.Tensor) -> torch.Tensor:
        best = [branch(views).softmax(1).max(1) for branch in branches.values()]
        return torch.stack(
            [torch.stack([each.indices.double(), each.values.double()]) for each in best]
        ).permute(2, 0, 1)

    rows = read_all(classify, backend, images, world).cpu().numpy()
    return {name: Marks(rows[:, n, 0] == images.labels, rows[:, n, 1]) for n, name in enumerate(branches)}


def percent(right: np.ndarray) -> float | None:
    return 100 * int(right.sum()) / len(right) if len(right) else None


def scored_branches(learner: Learner, stage: Stage) -> dict[str, Branch]:
    """`cnn` is the branch that would be delivered."""
    has_vit = "vit" in learner.branches and stage.trains_vit and learner.method.uses_vit
    cnn = learner.delivered(learner.method.deployed if stage.runs_method else "cnn")
    return {"cnn": cnn} | ({"vit": learner.branches["vit"]} if has_vit else {})


class Evaluator:
    """Every rank must make the same calls."""

    def __init__(self, learner: Learner, backend: Backend) -> None:
        self.learner, self.backend = learner, backend

    @property
    def asked(self) -> list[int]:
        """The digests of the images whose labels active learning has taken."""
        splits = self.backend.splits
        return splits.digests(splits.unlabeled.take(asked_rows(self.learner))).tolist()

    @property
    def splits(self) -> Splits:
        splits, asked = self.backend.splits, self.asked
        return splits.without_seen({"learnt": asked, "chose": []}) if asked else splits

    def read(self, read: Reader, images: ImageSet) -> torch.Tensor:
        with self.learner.evaluating():
            return read_all(read, self.backend, images, self.learner.world).cpu()

    def _marks(self, stage: Stage, images: ImageSet) -> dict[str, Marks]:
        with self.learner.evaluating():
            return mark(scored_branches(self.learner, stage), self.backend, images, self.learner.world)

    def scores(self, stage: Stage, images: ImageSet) -> dict[str, float]:
        """Each branch's accuracy and, if it teaches, that of its pseudo-labels."""
        thresholds = self.learner.method.teachers() if stage.runs_method else {}
        marks = self._marks(stage, images)
        found = {name: percent(own.right) for name, own in marks.items()} | {
            f"{name}_pseudo_labels": percent(own.right[own.confidence >= thresholds[name]])
            for name, own in marks.items()
            if name in thresholds
        }
        return {name: value for name, value in found.items() if value is not None}

    def snapshot(self, stage: Stage, step: int = 0) -> Snapshot:
        return snapshot_of(partial(self._marks, stage), self.splits, step)


def snapshot_of(marks: Callable[[ImageSet], dict[str, Marks]], splits: Splits, step: int) -> Snapshot:
    """Test accuracy, which is only ever reported, and validation accuracy."""
    rest = splits.whole_test.without(splits.test)
    test, validation = marks(splits.test), marks(splits.validation)
    # In the field's lists the rest is the validation set, which need not be scored again.
    is_validation = rest.holds_same(splits.validation)
    rest, others = (splits.validation, validation) if is_validation else (rest, marks(rest))
    whole = {
        name: Marks(*map(np.concatenate, zip(own, others[name], strict=True))) for name, own in test.items()
    }
    return {
        "step": step,
        **_accuracies(test),
        "whole_test": _accuracies(whole),
        "validation": _accuracies(validation),
        "class_mean": {
            "test": _class_mean(test["cnn"], splits.test),
            "whole_test": _class_mean(whole["cnn"], splits.test, rest),
        },
    }


def _accuracies(marks: dict[str, Marks]) -> Accuracies:
    return {
        "cnn": percent(marks["cnn"].right),
        "vit": percent(marks["vit"].right) if "vit" in marks else None,
    }


def _class_mean(marks: Marks, *sets: ImageSet) -> float | None:
    """The accuracy on each class that has images, averaged."""
    labels = np.concatenate([images.labels for images in sets if images.labels is not None])
    each = [marks.right[labels == label].mean() for label in np.unique(labels)]
    return 100 * statistics.fmean(each) if each else None
