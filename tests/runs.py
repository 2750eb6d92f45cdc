"""Ways to look at a run, and to stop one."""

import os
import signal

import torch

from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder


def final_state(config):
    return RunFolder(config.output).checkpoints.newest(print).state


def logged_steps(config):
    return [(row["phase"], row["step"]) for row in RunFolder(config.output).metrics()]


def assert_same_weights(first, second, tolerance=0.0):
    """Momentum and batch-norm statistics too."""
    torch.testing.assert_close(final_state(first), final_state(second), rtol=0, atol=tolerance)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


class Listener(Observer):
    """Keeps the messages, and calls `action` when the step `at`, a phase and a number, is done."""

    def __init__(self, at=None, action=lambda: os.kill(os.getpid(), signal.SIGTERM)):
        self.at, self.action, self.messages = at, action, []

    def note(self, message):
        self.messages.append(message)

    warn = note

    def phase_started(self, phase, step, steps):
        self.phase = phase

    def stepped(self, step):
        if (self.phase, step) == self.at:
            self.action()
