"""The weights that a run would deliver so far."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.engine.evaluation.criteria import CRITERIA, WITHOUT_LABELS, Candidate, Outputs, criterion_for
from fastecb.engine.evaluation.scoring import Evaluator, scored_branches
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.storage import Tensors
from fastecb.engine.stages.base import Stage

SAMPLE, SAMPLE_PER_CLASS = 1024, 16


def sample_of(unlabeled: ImageSet, classes: int) -> ImageSet:
    """The images on which candidates are compared."""
    order = np.random.default_rng(0).permutation(len(unlabeled))
    return unlabeled.take(np.sort(order[: max(SAMPLE, SAMPLE_PER_CLASS * classes)]))


class Selector:
    """The candidates are the end of each earlier stage, and each validation in the last.

    The criterion and the delivered branch are the last stage's, and a run may borrow all before it. So the
    earlier stages' weights are kept, and judged only as it begins.

    Every rank must make the same calls. `finite_weights` gives the learner's, or raises.
    """

    def __init__(
        self, evaluator: Evaluator, start: Checkpoint, finite_weights: Callable[[], Tensors]
    ) -> None:
        self._evaluator, self._learner, self._finite_weights = evaluator, evaluator.learner, finite_weights
        self._progress, splits = start.progress, evaluator.backend.splits
        *self._earlier, self._last = self._learner.stages.values()
        self._sample = sample_of(splits.unlabeled, len(splits.classes))
        self.criterion = criterion_for(self._learner.config.schedule.selection, len(splits.validation))
        self.weights = start.selected_weights if start.progress.selected else {}
        self.stage_ends = start.stage_ends

    @property
    def stage(self) -> str:
        """Whose weights are selected."""
        progress = self._progress
        return progress.selected["stage"] if progress.selected else self._present_stage

    @property
    def _present_stage(self) -> str:
        return (self._last if self._progress.step else self._earlier[-1]).recorded_as

    @property
    def is_present(self) -> bool:
        return (self.stage, self._progress.selected_step) == (self._present_stage, self._progress.step)

    def keep(self, stage: Stage) -> None:
        """At its end. The last stage begins from the weights of the one before, which need no copy."""
        if stage is not self._earlier[-1]:
            own = tuple(
                name + part for name in scored_branches(self._learner, stage) for part in (".", "_head.")
            )
            weights = self._finite_weights()
            self.stage_ends[stage.recorded_as] = {k: v for k, v in weights.items() if k.startswith(own)}

    def begin(self) -> None:
        """With the earlier stages, whose scores the verdict starts from."""
        progress = self._progress
        progress.selected, progress.target_scores, self.weights = None, {}, {}
        for stage in self._earlier:
            name = stage.recorded_as
            if stage is not self._earlier[-1] and not (stage.steps and name in self.stage_ends):
                continue
            with self._holding(self.stage_ends.get(name)):
                progress.ended[name] = figures = progress.ended[name] or self._evaluator.snapshot(stage)
                candidate = self._candidate(figures["validation"]["cnn"])
                self._consider(stage, candidate)
                progress.target_scores[name] = self._score(WITHOUT_LABELS, candidate)

    @contextmanager
    def _holding(self, weights: Tensors | None) -> Iterator[None]:
        learner = self._learner
        if weights is None:
            yield
            return
        present = learner.state()
        learner.load(weights)
        learner.begin_adaptation()
        try:
            yield
        finally:
            learner.load(present)

    def consider(self, stage: Stage, validation: float | None) -> dict[str, float]:
        """The learner's present weights, at a validation. Returns what there is to log."""
        score = self._consider(stage, self._candidate(validation)) if stage is self._last else None
        return {} if score is None or self.criterion == "validation" else {f"target/{self.criterion}": score}

    def score_without_labels(self) -> float | None:
        return self._score(WITHOUT_LABELS, self._candidate(None))

    def _consider(self, stage: Stage, candidate: Candidate) -> float | None:
        score, progress = self._score(self.criterion, candidate), self._progress
        if score is not None and (not progress.selected or score >= progress.selected["score"]):
            self.weights = self._finite_weights()
            progress.selected = {"stage": stage.recorded_as, "step": progress.step, "score": score}
        return score

    def _score(self, criterion: str, candidate: Candidate) -> float | None:
        score = CRITERIA[criterion](candidate)
        return self._learner.world.from_first(lambda: score)  # rounding must not part the ranks

    def _candidate(self, validation: float | None) -> Candidate:
        learner, classes = self._learner, self._learner.sizes.classes

        def read(role: str) -> Outputs:
            encoder, head = learner.delivered(learner.method.deployed if role == "cnn" else role)

            def outputs(views: torch.Tensor) -> torch.Tensor:
                features = encoder(views)
                return torch.cat([features, head(features).softmax(1)], 1)

            rows = self._evaluator.read(outputs, self._sample)
            if not rows.isfinite().all():
                self._finite_weights()  # which names the weight at fault, if there is one
            rows = rows.nan_to_num(0, 0, 0)
            return Outputs(rows[:, :-classes], rows[:, -classes:])

        return Candidate(validation, read)
