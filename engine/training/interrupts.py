"""Whatever would end a run, held back until a step boundary, where the run can save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# These kill a process that does not handle them. Under `nohup`, or a caller's handler, they are left alone.
_FATAL_BY_DEFAULT = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class Interrupted(Exception):
    """The run was asked to stop, and has saved itself."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def stop_at_once(number: int, _: object) -> None:
    """A handler for the times when there is nothing to save. `deferred_signals` takes its place meanwhile."""
    raise SystemExit(128 + number)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """The signals received so far. Launchers send several for one Ctrl-C, so a second changes nothing."""
    received: list[int] = []
    unhandled = (
        each for each in _FATAL_BY_DEFAULT if signal.getsignal(each) in (signal.SIG_DFL, stop_at_once)
    )
    numbers = (signal.SIGINT, signal.SIGTERM, *unhandled)
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (numbers if threading.current_thread() is threading.main_thread() else ())
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
