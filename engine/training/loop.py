"""The two phases of a run: steps, validation, selection and checkpoints."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastecb.data_pipeline.backends import Backend, Feed
from fastecb.data_pipeline.datasets.splits import ImageSet, Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.plan import Planner
from fastecb.engine.config.schema import Phase
from fastecb.engine.distributed.world import RankLost
from fastecb.engine.evaluation.scoring import Scores, score, scored_branches
from fastecb.engine.evaluation.selector import Choice
from fastecb.engine.execution.active_learning import asked_rows
from fastecb.engine.execution.feeding import learners_planner
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.periodic_hook import is_hook_due, run_hook
from fastecb.engine.execution.step_check import checked_stepper
from fastecb.engine.execution.stepper import release_memory
from fastecb.engine.monitoring.journal import Journal
from fastecb.engine.monitoring.metrics import Window
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.checkpoints import STATE, Checkpoint, Checkpoints
from fastecb.engine.runs.storage import Tensors
from fastecb.engine.training.conclusion import snapshot
from fastecb.engine.training.head_start import HeadStart
from fastecb.engine.training.interrupts import Interrupted, deferred_signals


class Diverged(InputError):
    """A loss or a weight is no longer a number."""


class Loop:
    """Goes on from `start`, whose state the learner already has. Only rank 0 has a `journal`."""

    def __init__(
        self,
        learner: Learner,
        backend: Backend,
        start: Checkpoint,
        checkpoints: Checkpoints,
        journal: Journal | None,
        observer: Observer,
        warn: Callable[[str], None],
        head_start: HeadStart | None = None,
    ) -> None:
        self.learner, self.backend = learner, backend
        self.config, self.world = learner.config, learner.world
        self.progress, self.checkpoints = start.progress, checkpoints
        self.choice = Choice(learner, backend, start, lambda: self._finite_state(momentum=False))
        self._head_start = head_start
        self.captured: dict[str, bool] = {}
        self._journal, self._observer, self._warn = journal, observer, warn
        self._clock = time.perf_counter()
        self._window = Window(self.world)
        self._names: list[str] = []
        self._failure: Exception | None = None
        self._saved_at = self.progress.position

    def run(self) -> None:
        progress = self.progress
        with deferred_signals() as self._signals:
            try:
                if progress.validation_due:
                    self._log(validating=True)
                    self._stop_if_needed()
                    self._save()
                if progress.phase == "warmup":
                    self._run_phase("warmup")
                    self._finish_warmup()
                elif progress.step == 0:  # the warm-up may be another method's
                    self.learner.begin_adaptation()
                    self._begin_selection()
                self._run_phase("adapt")
                self.world.from_first(self.checkpoints.wait)
            except Diverged:
                self.world.from_first(self.checkpoints.wait)
                raise

    @property
    def asked(self) -> list[int]:
        return self.backend.splits.digests(self.backend.splits.unlabeled)[asked_rows(self.learner)].tolist()

    @property
    def splits(self) -> Splits:
        return self.backend.splits.without_asked(self.asked)

    @property
    def deployed(self) -> str:
        return self.learner.method.deployed if self.progress.phase == "adapt" else "cnn"

    def scores(self, images: ImageSet, *, teaching: bool = False) -> Scores:
        learner = self.learner
        thresholds = learner.method.teachers() if teaching else None
        with learner.evaluating():
            found = score(
                scored_branches(learner, self.deployed, self.progress.phase),
                self.backend,
                images,
                self.world,
                thresholds,
            )
        return {"cnn": None, "vit": None} | found

    def record(self) -> dict[str, Any]:
        """How this run trained, for `result.json`."""
        progress = self.progress
        return {
            "selection": self.choice.criterion if progress.selected else "last step",
            "selected_stage": self.choice.stage,
            "deployed": self.deployed,
            "fast_paths": self.learner.fast_paths()
            | {"cuda_graph": self.captured, "backend": progress.backend},
            "step_check": progress.step_check,
            "tuning": progress.tuning,
        }

    def count_time(self) -> None:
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

    def _run_phase(self, phase: Phase) -> None:
        learner, schedule, progress = self.learner, self.config.schedule, self.progress
        start, stop = progress.step, self.config.steps(phase)
        if start >= stop:
            return
        with self.backend.feed(self._planner(), start, stop, learner.views(phase)) as feed:
            self._load(feed, stop)
            stepper, progress.step_check[phase] = checked_stepper(
                learner, phase, start, feed.batch, feed.render, self._warn
            )
            self.captured[phase] = stepper.captured
            self._observer.phase_started(phase, start, stop)
            self._window.wait_for(lambda: None)  # the check is no part of the first step's time
            for step in range(start, stop):
                self._window.add(stepper(step))
                progress.step = done = step + 1
                self._names = stepper.names
                if phase == "adapt":
                    self.choice.supervised = {}
                elif self._head_start and done == schedule.warmup_steps:
                    self.choice.keep_supervised()
                    feed.restart(self._planner(), done, stop)
                with self._holding_errors():
                    self._observer.stepped(done)
                validating = done % schedule.eval_every == 0 or done == stop
                # The end of the warm-up is saved as the start of the adaptation.
                saving = phase == "adapt" if done == stop else done % schedule.checkpoint_every == 0
                if validating or saving or done % schedule.log_every == 0:
                    self._log(validating=validating)
                if saving:
                    self._save()
                if done < stop:
                    self._load(feed, stop)
        self._stop_if_needed()
        del stepper
        release_memory()

    def _planner(self) -> Planner:
        if self._head_start and self.progress.phase == "warmup":
            return self._head_start.planner(self.progress.step)
        adapting = self.progress.phase == "adapt"
        return learners_planner(self.learner, self.backend.splits, stream=int(adapting), unlabeled=adapting)

    def _load(self, feed: Feed, stop: int) -> None:
        """Make the next step ready, or stop before it."""
        step = self.progress.step
        if self.progress.phase == "adapt" and is_hook_due(self.learner, step):
            self._stop_if_needed()
            before = self.learner.state()
            with self._holding_errors():
                run_hook(self.learner, self.backend, step)
                feed.restart(self._planner(), step, stop)
                self._window.wait_for(feed.load)
            self._stop_if_needed(undo=before)  # a resumed run takes this pause itself
            return
        with self._holding_errors():
            self._window.wait_for(feed.load)
        self._stop_if_needed()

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
        progress.step_ms.setdefault(progress.phase, []).append(round(summary.step_ms, 3))
        progress.seconds["steps"] += summary.step_seconds
        progress.seconds["data_wait"] += summary.wait_seconds
        return summary.means | {"time/step_ms": summary.step_ms}

    def _diverged(self, what: str) -> Diverged:
        return Diverged(
            f"Training diverged: {what}. Any checkpoint in {self.checkpoints.folder} is from before that. "
            "Lower optimizer.vit_lr, cnn_lr or head_lr, with a new output."
        )

    def _validate(self) -> dict[str, float]:
        progress, adapting = self.progress, self.progress.phase == "adapt"
        groups = {"validation": self.scores(self.splits.validation, teaching=adapting)}
        merits = self.choice.consider(groups["validation"]) if adapting else {}
        if adapting and self.config.schedule.oracle:
            # As the paper does, on the whole list.
            groups["oracle_test"] = test = self.scores(self.splits.whole_test, teaching=True)
            if test["cnn"] is not None and test["cnn"] > progress.oracle.get("cnn", -1):
                progress.oracle = {"step": progress.step, "cnn": test["cnn"], "vit": test["vit"]}
        return merits | {
            f"{g}/{name}": value
            for g, scores in groups.items()
            for name, value in scores.items()
            if value is not None
        }

    def _begin_selection(self) -> None:
        self.progress.deployed = self.learner.method.deployed
        with self._holding_errors():
            self.choice.begin()
        self._stop_if_failed()

    def _finish_warmup(self) -> None:
        progress = self.progress
        self.learner.begin_adaptation()
        self._finite_state(momentum=False)
        with self._holding_errors():
            progress.warmup = snapshot(self) | {"step": 0}
            if self.choice.supervised:
                with self.choice.as_supervised():
                    progress.supervised = snapshot(self) | {"step": 0}
        self._stop_if_failed()
        progress.phase, progress.step, self.learner.lesson = "adapt", 0, None
        self._begin_selection()
        self._save()

    def _finite_state(self, *, momentum: bool) -> Tensors:
        self.learner.share_statistics()
        state = self.learner.state(momentum=momentum)
        for name, tensor in state.items():
            # A method's own table may well hold infinities.
            if not name.startswith(STATE) and not tensor.sum().isfinite():
                raise self._diverged(
                    f"{name} is not finite after {self.progress.phase} step {self.progress.step}"
                )
        return state

    def _save(self) -> None:
        state = self._finite_state(momentum=True)
        self.count_time()
        choice = self.choice
        checkpoint = Checkpoint(
            self.progress, state, {} if choice.is_present else choice.weights, choice.supervised
        )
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
