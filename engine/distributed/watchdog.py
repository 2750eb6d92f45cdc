"""Ends a process whose GPU is stuck in a captured collective, which PyTorch's own watchdog does not see.

The main thread is then blocked inside CUDA, where neither an exception nor a signal's handler reaches it.
"""

import os
import select
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

POLL_SECONDS = 0.5
# Long enough for a live step to end and save, and shorter than the 30 s that Slurm and torchrun allow.
SIGNAL_GRACE_SECONDS = 20

# Marks this point in the GPU's queue, and returns what tells, without waiting, whether the GPU is past it.
Mark = Callable[[], Callable[[], bool]]


@dataclass
class _Step:
    has_begun: Callable[[], bool]
    has_ended: Callable[[], bool] = lambda: False
    seen_running: float | None = None


class Watchdog:
    """Only the time that the GPU spends inside one watched step counts, so other work may take any time."""

    def __init__(self, mark: Mark, timeout: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._mark, self._timeout, self._clock = mark, timeout, clock
        self._steps: deque[_Step] = deque()
        self._signal: int | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the launch of one step."""
        step = _Step(self._mark())
        self._steps.append(step)
        try:
            yield
        finally:
            step.has_ended = self._mark()

    @contextmanager
    def running(self) -> Iterator["Watchdog"]:
        with ExitStack() as stack:
            reader, writer = map(stack.enter_context, socket.socketpair())
            thread = threading.Thread(target=self._patrol, args=(reader,), name="watchdog", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(writer.shutdown, socket.SHUT_WR)  # not `close`: forked workers have copies
            if threading.current_thread() is threading.main_thread():
                writer.setblocking(False)
                # Python writes each signal's number here at once, even while its handler cannot run.
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            yield self

    def stalled_seconds(self) -> float:
        """How long the GPU has been seen inside its present step."""
        while self._steps and self._steps[0].has_ended():
            self._steps.popleft()
        if not self._steps or not (step := self._steps[0]).has_begun():
            return 0
        if step.seen_running is None:
            step.seen_running = self._clock()
        return self._clock() - step.seen_running

    def _patrol(self, signals: socket.socket) -> None:
        while True:
            if select.select([signals], [], [], POLL_SECONDS)[0]:
                if not (numbers := signals.recv(64)):
                    return
                self._signal = next(
                    (n for n in numbers if n in (signal.SIGINT, signal.SIGTERM)), self._signal
                )
            stalled = self.stalled_seconds()
            if stalled > self._timeout:
                _end(f"A step has not ended within runtime.timeout_seconds={self._timeout}", 1)
            if self._signal and stalled > SIGNAL_GRACE_SECONDS:
                name = signal.Signals(self._signal).name
                _end(f"{name} came, but the step has hung for {stalled:.0f} s", 128 + self._signal)


def _end(what: str, status: int) -> None:
    message = (
        f"Error: {what}: another rank has probably died or lost its link. Nothing can be saved now. "
        "Run the same command again to go on from the last checkpoint.\n"
    )
    try:
        os.write(2, message.encode())
    finally:
        os._exit(status)  # any clean-up would wait for the GPU
