"""Where a run's rows of metrics go: `metrics.jsonl`, TensorBoard and the observer."""

from typing import Any

from fastecb.engine.monitoring.event_file import EventFile
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.records import Progress


class Journal:
    """Drops what an earlier attempt logged after its last checkpoint, since those steps are taken again."""

    def __init__(self, folder: RunFolder, progress: Progress, warmup_steps: int, observer: Observer) -> None:
        self._folder, self._observer = folder, observer
        self._offsets = {"warmup": 0, "adapt": warmup_steps}
        folder.write_metrics(folder.metrics(up_to=progress.position))
        resumed_at = self._offsets[progress.phase] + progress.step
        self._board = EventFile(folder.path / "tensorboard", resumed_at + 1)

    def write(self, row: dict[str, Any]) -> None:
        self._folder.append_metrics(row)
        scalars = {name: value for name, value in row.items() if name not in ("phase", "step")}
        self._board.add_scalars(scalars, self._offsets[row["phase"]] + row["step"])
        self._observer.logged(row)
