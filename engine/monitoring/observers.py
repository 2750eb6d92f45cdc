"""How a run tells of itself."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any


class Observer:
    """Override what you need. On several ranks, only the first one's observers are called."""

    def started(self, config: dict[str, Any]) -> None:
        """Training is about to start or resume. `config` is as in `config.yaml`."""

    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass

    def track[Item](self, items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
        """Pass on the items of a long job, such as checking the images."""
        return items

    def phase_started(self, phase: str, step: int, steps: int) -> None:
        pass

    def stage_started(self, title: str) -> None:
        """`title` is as in the result's `stages`."""

    def stepped(self, step: int) -> None:
        pass

    def logged(self, row: dict[str, Any]) -> None:
        """`row` is as in `metrics.jsonl`."""

    def running(self, runs: dict[str, str]) -> None:
        """In a sweep, how far each of the runs under way has got, by name."""

    def finished(self, result: dict[str, Any]) -> None:
        """`result` is as in `result.json`, which has just been written."""


def _to_each(event: str) -> Callable[..., None]:
    def tell(self: "Observers", *arguments: Any) -> None:
        for observer in self.observers:
            # A copy, so that one which takes a row apart spoils it for no other.
            getattr(observer, event)(*(dict(each) if isinstance(each, dict) else each for each in arguments))

    return tell


class Observers(Observer):
    """Several as one."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self.observers = observers

    started = _to_each("started")
    note = _to_each("note")
    warn = _to_each("warn")
    phase_started = _to_each("phase_started")
    stage_started = _to_each("stage_started")
    stepped = _to_each("stepped")
    logged = _to_each("logged")
    running = _to_each("running")
    finished = _to_each("finished")

    def track[Item](self, items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
        for observer in self.observers:
            items = observer.track(items, description, total)
        return items
