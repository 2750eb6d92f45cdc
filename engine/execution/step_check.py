"""Before a phase's first step: does the step, as it will run on this GPU, agree with the plain one?"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fastecb.data_pipeline.batch import Batch
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.execution.fast_path import FastPath
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.rounding import ALLOWED_RATIO, Outcome, nudged, outcome, worst_ratio
from fastecb.engine.execution.stepper import Stepper, release_memory
from fastecb.kernels.launch import plain_references, uses_kernels

# Rounding can tip a row over a threshold in one step and not the other. A wrong kernel is wrong each time.
STARTS = 3
FEWEST_ROWS = 2
LARGEST_RECORDED = 1e9  # JSON has no infinity


def checked_stepper(
    learner: Learner,
    phase: str,
    step: int,
    batch: Batch,
    render: Callable[[], None],
    warn: Callable[[str], None],
) -> tuple[Stepper, dict[str, Any]]:
    """The fastest stepper that agrees with the plain step, and the record of that. The state is kept."""
    path = learner.paths[phase]
    if not (path.streams or path.fusion != "none" or uses_kernels(batch.labeled)):
        return Stepper(learner, phase, batch, render, warn), {"outcome": "the step is the plain one"}
    check = _Check(learner, phase, step, batch, render)
    try:
        return check.run(warn)
    finally:
        learner.load(check.before)


def first_rows(batch: Batch, rows: int) -> Batch:
    """A copy with that many rows of each set."""
    had = _rows(batch)
    cut = batch.map(lambda tensor: torch.cat([part[:rows] for part in tensor.split(had)]))
    return replace(cut, source_count=rows, chosen_count=min(rows, batch.chosen_count))


def _rows(batch: Batch) -> int:
    return len(batch.labeled[batch.source_rows])


class _Check:
    def __init__(
        self, learner: Learner, phase: str, step: int, batch: Batch, render: Callable[[], None]
    ) -> None:
        self.learner, self.phase, self.step, self.before = learner, phase, step, learner.state()
        self.whole = self.compared = batch, render
        # Compiled dropout draws other masks than eager dropout, so there the masks count as rounding.
        learner.take(learner.paths[phase])
        self.masks_differ = "compile" in learner.fusion.values()

    def run(self, warn: Callable[[str], None]) -> tuple[Stepper, dict[str, Any]]:
        learner, phase = self.learner, self.phase
        plain = self._plain_outcomes()
        stepper = Stepper(learner, phase, *self.compared, warn)
        tried = learner.paths[phase]
        ratio, where = self._judge(stepper, plain)
        record: dict[str, Any] = {
            "outcome": "agrees",
            "rows": _rows(self.compared[0]) * learner.world.size,
            "gap_over_rounding": round(min(ratio, LARGEST_RECORDED), 2),
            "limit": ALLOWED_RATIO,
            "worst": where,
        }
        if ratio <= ALLOWED_RATIO and self.compared is self.whole:
            return stepper, record
        del stepper
        release_memory()
        if ratio > ALLOWED_RATIO:
            path = self._first_that_agrees(tried, plain, warn)
            found = (
                f"With {tried.lost_in(path)}, the step differs from the plain one on this machine "
                f"({where}, by {min(ratio, LARGEST_RECORDED):.3g} times its rounding)"
            )
            if tried.fusion in ("triton", "compile") and path.fusion == "none":
                raise InputError(f"{found}. With runtime.fusion=auto, training goes on without them.")
            warn(f"{found}. Training goes on, more slowly, without. Please report this with result.json.")
            record |= {"outcome": "differs", "given_up": tried.lost_in(path)}
            for each in learner.paths:
                learner.paths[each] = learner.paths[each].within(path)
        return Stepper(learner, phase, *self.whole, warn), record

    def _first_that_agrees(
        self, tried: FastPath, plain: list[Outcome], warn: Callable[[str], None]
    ) -> FastPath:
        for path in tried.plainer():
            stepper = Stepper(self.learner, self.phase, *self.compared, warn, path)
            if self._judge(stepper, plain)[0] <= ALLOWED_RATIO:
                return stepper.path
            del stepper
            release_memory()
        raise InputError(
            "The plain step gives another result each time from the same state. A method must take its "
            "random numbers from batch.draws or from torch; otherwise, suspect the GPU."
        )

    def _plain_outcomes(self) -> list[Outcome]:
        """They come first, while no graph holds memory. Stock layers take more of it than fused ones."""
        while True:
            try:
                stepper = Stepper(self.learner, self.phase, *self.compared, path=FastPath())
                return [self._outcome(stepper, start) for start in range(STARTS)]
            except torch.OutOfMemoryError:
                if (rows := _rows(self.compared[0]) // 2) < FEWEST_ROWS:
                    raise
            release_memory()
            batch, render = self.whole
            with plain_references():
                render()
            self.compared = first_rows(batch, rows), lambda: None

    def _outcome(self, stepper: Stepper, start: int) -> Outcome:
        learner = self.learner
        before = nudged(self.before, learner.dtype, start) if start else self.before
        learner.load(before)
        learner.prepare(self.phase, self.step)
        if self.masks_differ:
            learner.reseed(start)
        metrics = stepper.run_prepared()
        return outcome(before, learner.state(), metrics)

    def _judge(self, stepper: Stepper, plain: list[Outcome]) -> tuple[float, str]:
        """The same on every rank, as far as being within the limit goes."""
        verdicts = []
        for start, expected in enumerate(plain):
            others = [other for other in plain if other is not expected]
            verdict = worst_ratio(self._outcome(stepper, start), expected, others, self.learner.dtype)
            if not self.learner.world.any(verdict[0] > ALLOWED_RATIO):
                return verdict
            verdicts.append(verdict if verdict[0] > ALLOWED_RATIO else (torch.inf, "on another rank"))
        return min(verdicts)
