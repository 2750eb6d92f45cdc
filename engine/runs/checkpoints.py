"""Checkpoints: all that a run needs to go on, whatever its ranks, ZeRO stage or backend."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import PHASES, Phase
from fastecb.engine.runs.records import Progress
from fastecb.engine.runs.storage import DamagedFile, Tensors, prefixed, read_tensors, within, write_tensors

KEPT = 2
SELECTED = "selected."
# All that the update rules keep between steps.
MOMENTUM = "momentum."
# A method's state, and the samplers' weights.
STATE, SAMPLING = "state.", "sampling."
# A stage's name follows these. They are no identifiers, so no module's name.
STAGE_STATE, STAGE_END = "state-of-", "end-of-"


@dataclass
class Checkpoint:
    progress: Progress
    state: Tensors
    # Empty while the chosen weights are those in `state`.
    earlier_choice: Tensors = field(default_factory=dict)
    # By stage, its last weights where those are not in `state`, until adaptation has taken a step.
    stage_ends: dict[str, Tensors] = field(default_factory=dict)

    @property
    def selected_weights(self) -> Tensors:
        return self.earlier_choice or {
            k: v for k, v in self.state.items() if not k.startswith((MOMENTUM, STATE, STAGE_STATE, SAMPLING))
        }

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        tensors, progress = read_tensors(path)
        state = {key: value for key, value in tensors.items() if not key.startswith((SELECTED, STAGE_END))}
        ends = {name: own for name in progress["ended"] if (own := within(tensors, f"{STAGE_END}{name}."))}
        return cls(Progress(**progress), state, within(tensors, SELECTED), ends)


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
        ends = {f"{STAGE_END}{name}.": weights for name, weights in checkpoint.stage_ends.items()}
        tensors = checkpoint.state | prefixed({SELECTED: checkpoint.earlier_choice} | ends)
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
