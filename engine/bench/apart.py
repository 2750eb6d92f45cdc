"""Work in a process of its own, where a crash, a ruined CUDA context or a hang harms nothing else."""

import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

_POLL_SECONDS = 0.5


class Failed(Exception):
    """`log` is all that the process printed."""

    def __init__(self, cause: str, log: str = "") -> None:
        super().__init__(cause)
        self.log = log


class OutOfTime(Exception):
    pass


def run_apart(target: str, *arguments: Any, deadline: float) -> Iterator[Any]:
    """What the generator `module:name` yields, as it comes. `deadline` is on `time.monotonic`'s clock."""
    if time.monotonic() >= deadline:
        raise OutOfTime
    ours, theirs = Pipe()
    with ours, tempfile.TemporaryFile("w+", errors="replace") as log:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-X", "faulthandler", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[theirs.fileno()], process_group=0,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )  # fmt: skip
        try:
            ours.send((target, arguments))
            kind, value = _receive(ours, process, deadline)
            while kind == "item":
                yield value
                kind, value = _receive(ours, process, deadline)
            with suppress(subprocess.TimeoutExpired):  # a ruined CUDA context can hang the exit
                process.wait(min(20, deadline - time.monotonic()))
        finally:
            with suppress(ProcessLookupError):  # with the compilers and workers that it started
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if kind != "done":
            log.seek(0)
            raise Failed(value or _ending(process.returncode), log.read())


def _receive(connection: Connection, process: subprocess.Popen[bytes], deadline: float) -> tuple[str, Any]:
    while time.monotonic() < deadline:
        has_ended = process.poll() is not None  # its own children may hold the connection open
        try:
            if connection.poll(0 if has_ended else _POLL_SECONDS):
                return connection.recv()
        except (EOFError, ConnectionError):
            has_ended = True
        if has_ended:
            return "error", None
    raise OutOfTime


def _ending(status: int) -> str:
    return f"The process ended: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"


def _serve(connection: Connection) -> None:
    def end_with_the_parent() -> None:
        connection.poll(None)
        os.killpg(0, signal.SIGKILL)

    target, arguments = connection.recv()
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    try:
        for item in pkgutil.resolve_name(target)(*arguments):
            connection.send(("item", item))
    except Exception as error:
        traceback.print_exc()
        connection.send(("error", " ".join(f"{type(error).__name__}: {error}".split())[:300]))
    else:
        connection.send(("done", None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
