"""A run's stages, one after another: steps, validation, selection and checkpoints."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastecb.data_pipeline.backends import Feed
from fastecb.data_pipeline.datasets.splits import all_seen
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.distributed.world import RankLost
from fastecb.engine.evaluation.scoring import Evaluator
from fastecb.engine.evaluation.selector import Selector
from fastecb.engine.execution.feeding import stage_planner
from fastecb.engine.execution.periodic_hook import run_hook
from fastecb.engine.execution.step_check import checked_stepper
from fastecb.engine.execution.stepper import release_memory
from fastecb.engine.monitoring.journal import Journal
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.checkpoints import STAGE_STATE, STATE, Checkpoint, Checkpoints
from fastecb.engine.runs.storage import Tensors
from fastecb.engine.stages.base import Stage
from fastecb.engine.training.interrupts import Interrupted, deferred_signals
from fastecb.engine.training.metrics import Window


class Diverged(InputError):
    """A loss or a weight is no longer a number."""


class Loop:
    """Goes on from `start`, whose state the learner already has. Only rank 0 has a `journal`."""

    def __init__(
        self,
        evaluator: Evaluator,
        start: Checkpoint,
        checkpoints: Checkpoints,
        journal: Journal | None,
        observer: Observer,
        warn: Callable[[str], None],
    ) -> None:
        self.evaluator, self.learner, self.backend = evaluator, evaluator.learner, evaluator.backend
        self.config, self.world = self.learner.config, self.learner.world
        self.progress, self.checkpoints = start.progress, checkpoints
        self.selector = Selector(evaluator, start, lambda: self._finite_state(momentum=False))
        self.captured: dict[str, bool] = {}
        self._stages = list(self.learner.stages.values())
        self._journal, self._observer, self._warn = journal, observer, warn
        self._clock = time.perf_counter()
        self._window = Window(self.world)
        self._names: list[str] = []
        self._failure: Exception | None = None
        self._saved_at = self.progress.position
        self._announced_phase = ""

    @property
    def _stage(self) -> Stage:
        return self._stages[len(self.progress.ended)]

    def run(self) -> None:
        """The last stage never ends for good, as it may be given more steps."""
        progress, last = self.progress, self._stages[-1]
        with deferred_signals() as self._signals:
            try:
                if progress.validation_due:
                    self._log(validating=True)
                    self._stop_if_needed()
                    self._save()
                while self._stage is not last:
                    self._run_stage()
                    self._end_stage()
                if progress.phase != last.phase or not progress.step:
                    self._begin_last_stage()
                self._run_stage()
                self.world.from_first(self.checkpoints.wait)
            except Diverged:
                self.world.from_first(self.checkpoints.wait)
                raise
        self._count_time()

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.progress.seconds["total"] += now - self._clock
        self._clock = now

    @contextmanager
    def _holding_errors(self) -> Iterator[None]:
        """Around work that leaves the weights whole if it fails. The run then saves before it stops."""
        try:
            yield
        except (Diverged, RankLost):
            raise
        except Exception as error:
            self._failure = self._failure or error

    def _run_stage(self) -> None:
        """Steps are numbered within the phase, but the stage is given its own numbers."""
        learner, schedule, progress, stage = self.learner, self.config.schedule, self.progress, self._stage
        if not stage.steps_left(progress):
            return
        start, stop = progress.step, stage.first + stage.steps
        planner = stage_planner(learner, stage, self.backend.splits)
        with self.backend.feed(planner, start, stop, stage.drawing.views) as feed:
            self._load(feed, stop)
            stepper, progress.step_check[stage.name] = checked_stepper(
                learner, stage.name, start - stage.first, feed.batch, feed.render, self._warn
            )
            self.captured[stage.name] = stepper.captured
            if self._announced_phase != stage.phase:
                self._announced_phase = stage.phase
                self._observer.phase_started(stage.phase, start, self.config.steps(stage.phase))
            self._observer.stage_started(stage.title)
            self._window.wait_for(lambda: None)  # the check is no part of the first step's time
            is_last = stage is self._stages[-1]
            for step in range(start, stop):
                self._window.add(stepper(step - stage.first))
                progress.step = done = step + 1
                self._names = stepper.names
                if is_last:
                    self.selector.stage_ends = {}
                with self._holding_errors():
                    self._observer.stepped(done)
                validating = done % schedule.eval_every == 0 or done == stop
                # The end of the earlier phase is saved as the start of the last.
                ends_phase = done == self.config.steps(stage.phase)
                saving = is_last if ends_phase else done % schedule.checkpoint_every == 0
                if validating or saving or done % schedule.log_every == 0:
                    self._log(validating=validating)
                if saving:
                    self._save()
                if done < stop:
                    self._load(feed, stop)
        self._stop_if_needed()
        del stepper
        release_memory()

    def _end_stage(self) -> None:
        stage = self._stage
        self._finite_state(momentum=False)
        with self._holding_errors():
            figures = self.evaluator.snapshot(stage)
        self._stop_if_failed()
        self.selector.keep(stage)
        self.progress.ended[stage.recorded_as], self.learner.sampling = figures, {}
        stage.tear_down()

    def _begin_last_stage(self) -> None:
        """Also for a run that resumes here, since all before may be another method's."""
        progress, phase = self.progress, self._stage.phase
        is_new = progress.phase != phase
        self.learner.begin_adaptation()
        progress.phase, progress.step, progress.deployed = phase, 0, self.learner.method.deployed
        with self._holding_errors():
            self.selector.begin()
        self._stop_if_failed()
        if is_new:
            self._save()

    def _load(self, feed: Feed, stop: int) -> None:
        """Make the next step ready, or stop before it."""
        stage, step, before = self._stage, self.progress.step, None
        if stage.hook_is_due(step - stage.first):
            self._stop_if_needed()
            before = self.learner.state()
        with self._holding_errors():
            if before:
                run_hook(self.learner, stage, self.backend, step - stage.first)
                feed.restart(stage_planner(self.learner, stage, self.backend.splits), step, stop)
            self._window.wait_for(feed.load)
        self._stop_if_needed(undo=before)  # a resumed run runs this hook itself

    def _log(self, *, validating: bool) -> None:
        progress = self.progress
        row = {"phase": progress.phase, "step": progress.step} | (self._close() if len(self._window) else {})
        if validating:
            progress.validation_due = True
            with self._holding_errors():
                row |= self._validate()
                progress.validation_due = False
        if self._journal:
            with self._holding_errors():
                self._journal.write(row)

    def _close(self) -> dict[str, Any]:
        progress, summary = self.progress, self._window.close(self._names)
        if summary.first_fault:
            steps_ago, name = summary.first_fault
            raise self._diverged(
                f"{name} is NaN or infinite at {progress.phase} step {progress.step - steps_ago}"
            )
        progress.step_ms.setdefault(self._stage.name, []).append(round(summary.step_ms, 3))
        progress.seconds["steps"] += summary.step_seconds
        progress.seconds["data_wait"] += summary.wait_seconds
        return summary.means | {"time/step_ms": summary.step_ms}

    def _diverged(self, what: str) -> Diverged:
        return Diverged(
            f"Training diverged: {what}. Any checkpoint in {self.checkpoints.folder} is from before that. "
            "Lower optimizer.vit_lr, cnn_lr or head_lr, with a new output."
        )

    def _validate(self) -> dict[str, float]:
        progress, stage, splits = self.progress, self._stage, self.evaluator.splits
        groups = {"validation": self.evaluator.scores(stage, splits.validation)}
        selection = self.selector.consider(stage, groups["validation"].get("cnn"))
        if stage.runs_method and self.config.schedule.oracle:
            # As the paper does, on the whole list.
            groups["oracle_test"] = test = self.evaluator.scores(stage, splits.whole_test)
            if test and (not progress.oracle or test["cnn"] > (progress.oracle["cnn"] or 0)):
                progress.oracle = {"step": progress.step, "cnn": test["cnn"], "vit": test.get("vit")}
        return selection | {f"{g}/{name}": value for g, own in groups.items() for name, value in own.items()}

    def _finite_state(self, *, momentum: bool) -> Tensors:
        self.learner.share_statistics()
        state = self.learner.state(momentum=momentum)
        for name, tensor in state.items():
            # A method's own table may well hold infinities.
            if not name.startswith((STATE, STAGE_STATE)) and not tensor.sum().isfinite():
                raise self._diverged(
                    f"{name} is not finite after {self.progress.phase} step {self.progress.step}"
                )
        return state

    def _save(self) -> None:
        state = self._finite_state(momentum=True)
        self._count_time()
        if (asked := self.evaluator.asked) and self.progress.seen:
            self.progress.seen = all_seen(self.progress.seen, {"learnt": asked, "chose": []})
        selector = self.selector
        chosen = {} if selector.is_present else selector.weights
        checkpoint = Checkpoint(self.progress, state, chosen, selector.stage_ends)
        self.world.from_first(lambda: self.checkpoints.save(checkpoint))
        self._saved_at = self.progress.position

    def _stop_if_failed(self) -> None:
        if self.world.any(self._failure is not None):
            self._stop_if_needed()

    def _stop_if_needed(self, undo: Tensors | None = None) -> None:
        """The ranks vote, so that all save and stop at the same step."""
        progress = self.progress
        if not self.world.any(bool(self._signals or self._failure) or self.checkpoints.failed):
            return
        if undo is not None:
            self.learner.load(undo)
        if len(self._window):
            self._log(validating=False)
        if progress.position != self._saved_at:
            self._save()
        self.world.from_first(self.checkpoints.wait)
        saved = f"Stopped and saved at {progress.phase} step {progress.step}."
        failed = self.world.any(self._failure is not None and not self._signals)
        if not failed:
            number = self._signals[0] if self._signals else signal.SIGTERM
            raise Interrupted(f"{saved} Run the same command again to go on.", number)
        failure = self._failure or InputError("Another rank failed.")
        if isinstance(failure, InputError):
            raise InputError(f"{failure}\n{saved} Mend that, and run the same command again.") from failure
        failure.add_note(saved)
        raise failure
