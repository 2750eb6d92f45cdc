"""One run of a sweep. It saves itself and stops if the sweep dies, which closes its standard input."""

import os
import signal
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from fastecb.engine.cli import main


def _stop_with_the_sweep() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def train_into_log(request: str, log: str) -> int:
    """On a cluster, which stops its jobs itself. Returns the exit status."""
    with (
        Path(log).open("a", buffering=1, encoding="utf-8") as file,
        redirect_stdout(file),
        redirect_stderr(file),
    ):
        try:
            main(["train", "--config", request])
        except SystemExit as stop:
            return int(stop.code or 0)
    return 0


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    main(["train", "--config", sys.argv[1]])
