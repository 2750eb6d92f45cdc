"""`python killed_runs.py CONFIG KILLS`: train, with `kill -9` at seeded moments, until the run ends.

Each attempt is a fork of this process, which has imported everything and run nothing.
"""

import os
import random
import signal
import sys
import threading

import torch._dynamo  # noqa: F401

from fastecb.engine.config.loading import load_config
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs import checkpoints, storage
from fastecb.engine.training.run import train


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Killer(Observer):
    """Strikes within the first few steps of an attempt, at any point of a step, a log or a save."""

    def __init__(self, steps, delay):
        self.steps, self.delay = steps, delay

    def stepped(self, step):
        self.steps -= 1
        if self.steps == 0:
            threading.Timer(self.delay, die).start()
        if self.steps == -2:
            die()


def tear_save(condition):
    real = storage.save_file

    def save(tensors, path, metadata):
        real(tensors, path, metadata)
        if condition(path):
            os.truncate(path, path.stat().st_size // 2)
            die()

    storage.save_file = save


def attempt(kind, moments):
    observer = Observer()
    if kind == "at any moment":
        observer = Killer(moments.randint(1, 3), moments.uniform(0, 0.05))
    elif kind == "in mid-save":
        tear_save(lambda path: True)
    elif kind == "at the change of phase":
        tear_save(lambda path: checkpoints.Checkpoints(path.parent).after_warmup.name in path.name)
    train(config, observer)


config, kills = load_config(sys.argv[1]), int(sys.argv[2])
kinds = ["in mid-save" if number % 4 == 1 else "at any moment" for number in range(kills - 1)]
kinds.insert(2, "at the change of phase")
for number, kind in enumerate([*kinds, None]):
    if (child := os.fork()) == 0:
        attempt(kind, random.Random(number))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == (-signal.SIGKILL if kind else 0), f"attempt {number} ({kind}) ended with status {status}"
