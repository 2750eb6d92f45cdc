"""Steps' losses and times, gathered on the device and read only when they are logged."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastecb.engine.distributed.world import World


@dataclass
class Summary:
    means: dict[str, float]
    step_ms: float
    step_seconds: float
    wait_seconds: float
    # How many steps before the last it was, and which metric.
    first_fault: tuple[int, str] | None


def _milliseconds(start: Any, end: Any) -> float:
    return 1e3 * (end - start) if isinstance(start, float) else start.elapsed_time(end)


class Window:
    """The steps since the last row of the log."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._values: list[torch.Tensor] = []
        self._marks: list[tuple[Any, Any, Any]] = []

    def __len__(self) -> int:
        return len(self._values)

    def _now(self) -> Any:
        """On a GPU, the GPU's own time."""
        if self._world.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def wait_for(self, load: Callable[[], None]) -> None:
        start = self._now()
        load()
        self._loaded = start, self._now()

    def add(self, values: torch.Tensor) -> None:
        """The metrics of the step that followed the last `wait_for`."""
        self._values.append(values.clone())
        self._marks.append((*self._loaded, self._now()))

    def close(self, names: list[str]) -> Summary:
        values = torch.stack(self._values) / self._world.size
        self._world.sum_(values)
        values = values.cpu()
        faults = values.isfinite().logical_not().nonzero().tolist()
        waits = [_milliseconds(asked, loaded) for asked, loaded, _ in self._marks]
        steps = [_milliseconds(loaded, done) for _, loaded, done in self._marks]
        self._values, self._marks = [], []
        return Summary(
            dict(zip(names, values.mean(0).tolist(), strict=True)),
            statistics.median(steps),
            sum(steps) / 1e3,
            sum(waits) / 1e3,
            (len(values) - 1 - faults[0][0], names[faults[0][1]]) if faults else None,
        )
