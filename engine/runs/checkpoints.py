"""Checkpoints: all that a run needs to go on, whatever its ranks, ZeRO stage or backend."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import PHASES, Phase
from fastecb.engine.runs.storage import DamagedFile, Tensors, read_tensors, within, write_tensors

KEPT = 2
SELECTED = "selected."
SUPERVISED = "before-head-start."  # which is no identifier, so no module's name
# All that the update rules keep between steps.
MOMENTUM = "momentum."
# A method's state, and its samplers' weights.
STATE, SAMPLING = "state.", "sampling."


@dataclass
class Progress:
    """`step` steps of `phase` are done. The end of the warm-up is step 0 of "adapt"."""

    fingerprint: str
    backend: str = ""
    digests: dict[str, str] = field(default_factory=dict)
    # Those that shape the result. The run's config.yaml has them too, but may be edited.
    settings: dict[str, Any] = field(default_factory=dict)
    # Such a run goes on reading its data as it did then.
    began_in_format_1: bool = False
    phase: Phase = "warmup"
    step: int = 0
    # A stop came between a step and its validation.
    validation_due: bool = False
    warmup: dict[str, Any] = field(default_factory=dict)
    # With a head start: the same scores from before it, and what its teacher chose.
    supervised: dict[str, Any] = field(default_factory=dict)
    head_start: dict[str, Any] = field(default_factory=dict)
    # By stage of the warm-up, its score without labels.
    target_scores: dict[str, float | None] = field(default_factory=dict)
    # The step and score of the weights chosen so far; empty where the last step will be.
    selected: dict[str, Any] = field(default_factory=dict)
    # The branch that adaptation delivers, so that it can be found without the method's code.
    deployed: str = "cnn"
    oracle: dict[str, Any] = field(default_factory=dict)
    step_ms: dict[str, list[float]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: {"total": 0.0, "steps": 0.0, "data_wait": 0.0})
    # By phase, how the fast step compared with the plain one.
    step_check: dict[str, Any] = field(default_factory=dict)
    # What training/tuning.py chose, and for which card and shapes.
    tuning: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def position(self) -> tuple[int, int]:
        return PHASES.index(self.phase), self.step


@dataclass
class Checkpoint:
    progress: Progress
    state: Tensors
    # Empty while the chosen weights are those in `state`.
    earlier_choice: Tensors = field(default_factory=dict)
    # The CNN from before a head start, until adaptation has taken a step.
    supervised: Tensors = field(default_factory=dict)

    @property
    def selected_weights(self) -> Tensors:
        return self.earlier_choice or {
            k: v for k, v in self.state.items() if not k.startswith((MOMENTUM, STATE, SAMPLING))
        }

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        tensors, progress = read_tensors(path)
        state = {key: value for key, value in tensors.items() if not key.startswith((SELECTED, SUPERVISED))}
        return cls(Progress(**progress), state, within(tensors, SELECTED), within(tensors, SUPERVISED))


class Checkpoints:
    """A run's `checkpoints/`, which keeps the newest two and the end of the warm-up."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.after_warmup = self._path("adapt", 0)
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def _path(self, phase: Phase, step: int) -> Path:
        return self.folder / f"{phase}-{step:09d}.safetensors"

    def paths(self) -> list[Path]:
        """Oldest first."""
        return [
            path
            for phase in PHASES
            for path in sorted(self.folder.glob(f"{phase}-{'[0-9]' * 9}.safetensors"))
        ]

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        paths = self.paths()
        for path in reversed(paths):
            try:
                return Checkpoint.read(path)
            except DamagedFile as error:
                warn(f"{error}. Trying the checkpoint before it.")
        if paths:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or choose another output."
            )
        return None

    @property
    def failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def save(self, checkpoint: Checkpoint) -> None:
        """Start writing on another thread. An error comes out of the next `save` or `wait`."""
        self.wait()
        progress = checkpoint.progress
        tensors = checkpoint.state | {
            SELECTED + key: value for key, value in checkpoint.earlier_choice.items()
        }
        tensors |= {SUPERVISED + key: value for key, value in checkpoint.supervised.items()}
        path = self._path(progress.phase, progress.step)
        self._pending = self._writer.submit(self._write, path, tensors, asdict(progress))

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(self, path: Path, tensors: Tensors, progress: dict[str, Any]) -> None:
        self.folder.mkdir(exist_ok=True)
        for leftover in (*self.folder.glob(".*.partial"), *self.folder.glob(".tmp*")):
            leftover.unlink()
        write_tensors(path, tensors, progress)
        paths = self.paths()
        # Any that lie ahead of this one were passed over as damaged, and must not count as kept.
        for old in paths[: paths.index(path) + 1][:-KEPT]:
            if old != self.after_warmup:
                old.unlink()
