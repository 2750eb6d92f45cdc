"""The weights that a run would deliver so far."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.engine.evaluation.scoring import Scores, read_all
from fastecb.engine.evaluation.selection import CRITERIA, WITHOUT_LABELS, criterion_for
from fastecb.engine.evaluation.selection.criterion import Candidate, Outputs
from fastecb.engine.execution.learner import Learner
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.storage import Tensors

SAMPLE, SAMPLE_PER_CLASS = 1024, 16


def sample_of(unlabeled: ImageSet, classes: int) -> ImageSet:
    """The images on which candidates are compared."""
    order = np.random.default_rng(0).permutation(len(unlabeled))
    return unlabeled.take(np.sort(order[: max(SAMPLE, SAMPLE_PER_CLASS * classes)]))


class Choice:
    """Every rank must make the same calls. `finite_weights` gives the learner's, or raises."""

    def __init__(
        self, learner: Learner, backend: Backend, start: Checkpoint, finite_weights: Callable[[], Tensors]
    ) -> None:
        self._learner, self._backend, self._finite_weights = learner, backend, finite_weights
        self._progress, splits = start.progress, backend.splits
        self._sample = sample_of(splits.unlabeled, len(splits.classes))
        self.criterion = criterion_for(learner.config.schedule.selection, len(splits.validation))
        self.weights = start.selected_weights if start.progress.selected else {}
        # The CNN as it was before the head start, which is kept until adaptation has taken a step.
        self.supervised = start.supervised

    @property
    def is_present(self) -> bool:
        selected = self._progress.selected
        return selected.get("step") == self._progress.step and not selected.get("supervised")

    @property
    def stage(self) -> str:
        """Whose weights are selected: "warmup", "head_start" or "adaptation"."""
        selected = self._progress.selected
        if selected.get("step", self._progress.step):
            return "adaptation"
        has_head_start = self._learner.config.schedule.head_start_steps
        return "head_start" if has_head_start and not selected.get("supervised") else "warmup"

    def keep_supervised(self) -> None:
        weights = self._finite_weights()
        self.supervised = {k: v for k, v in weights.items() if k.startswith(("cnn.", "cnn_head."))}

    @contextmanager
    def as_supervised(self) -> Iterator[None]:
        learner, present = self._learner, self._learner.state()
        learner.load(self.supervised)
        learner.begin_adaptation()
        try:
            yield
        finally:
            learner.load(present)

    def begin(self) -> None:
        """With the stages of the warm-up, whose scores the verdict starts from."""
        progress = self._progress
        progress.selected, progress.target_scores, self.weights = {}, {}, {}

        def consider_stage(stage: str, validation: Scores, **marks: bool) -> None:
            candidate = self._candidate(validation)
            self._consider(candidate, **marks)
            progress.target_scores[stage] = self._merit(WITHOUT_LABELS, candidate)

        if self.supervised:
            with self.as_supervised():
                consider_stage("warmup", progress.supervised["validation"], supervised=True)
        last = "head_start" if self._learner.config.schedule.head_start_steps else "warmup"
        consider_stage(last, progress.warmup["validation"])

    def consider(self, validation: Scores) -> dict[str, float]:
        """The learner's present weights. Returns what there is to log."""
        merit = self._consider(self._candidate(validation))
        return {} if merit is None or self.criterion == "validation" else {f"target/{self.criterion}": merit}

    def score_without_labels(self) -> float | None:
        return self._merit(WITHOUT_LABELS, self._candidate({}))

    def _consider(self, candidate: Candidate, **marks: bool) -> float | None:
        merit, progress = self._merit(self.criterion, candidate), self._progress
        if merit is not None and merit >= progress.selected.get("score", merit):
            self.weights = self._finite_weights()
            progress.selected = {"step": progress.step, "score": merit, **marks}
        return merit

    def _merit(self, criterion: str, candidate: Candidate) -> float | None:
        merit = CRITERIA[criterion](candidate)
        return self._learner.world.from_first(lambda: merit)  # rounding must not part the ranks

    def _candidate(self, validation: Scores) -> Candidate:
        learner, classes = self._learner, self._learner.sizes.classes

        def read(role: str) -> Outputs:
            encoder, head = learner.delivered(learner.method.deployed if role == "cnn" else role)

            def outputs(views: torch.Tensor) -> torch.Tensor:
                features = encoder(views)
                return torch.cat([features, head(features).softmax(1)], 1)

            with learner.evaluating():
                rows = read_all(outputs, self._backend, self._sample, learner.world).cpu()
            if not rows.isfinite().all():
                self._finite_weights()  # which names the weight at fault, if there is one
            rows = rows.nan_to_num(0, 0, 0)
            return Outputs(rows[:, :-classes], rows[:, -classes:])

        return Candidate(validation, read)
