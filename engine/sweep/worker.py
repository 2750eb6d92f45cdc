"""One run of a sweep. It saves itself and stops if the sweep dies, which closes its standard input."""

import os
import signal
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from fastecb.engine.config.loading import load_config
from fastecb.engine.training.interrupts import stop_at_once
from fastecb.engine.training.terminal import errors_as_exit_status, train_in_terminal


def _train(request: str) -> None:
    with errors_as_exit_status():
        train_in_terminal(load_config(request))


def _stop_with_the_sweep() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def train_into_log(request: str, log: str) -> int:
    """On a cluster, which stops its jobs itself. Returns the exit status."""
    # The warning of the time limit. submitit's own handler would fail the job, with nothing saved.
    signal.signal(signal.SIGUSR2, stop_at_once)
    with (
        Path(log).open("a", buffering=1, encoding="utf-8") as file,
        redirect_stdout(file),
        redirect_stderr(file),
    ):
        try:
            _train(request)
        except SystemExit as stop:
            return int(stop.code or 0)
    return 0


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    _train(sys.argv[1])
