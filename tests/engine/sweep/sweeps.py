"""Planning a sweep, and running one without its processes."""

import subprocess
from pathlib import Path

from fastecb.engine.config.loading import load_config
from fastecb.engine.sweep import runner
from fastecb.engine.sweep.grid import load_grid, parse_axes
from fastecb.engine.sweep.plan import plan_sweep
from fastecb.engine.training import run


def plan(name, overrides=None, axes=()):
    return plan_sweep(load_grid(name, overrides or {}, parse_axes(axes)))


def run_jobs_here(monkeypatch):
    """Returns a list that gains the name of each job's folder as it starts."""
    started, popen = [], subprocess.Popen

    class Finished:
        returncode = 0

        def poll(self):
            return 0

        communicate = poll

    def launch(command, *arguments, **options):
        if "fastecb.engine.sweep.worker" not in command:
            return popen(command, *arguments, **options)
        started.append(Path(command[-1]).parent.name)
        run.train(load_config(command[-1]))
        return Finished()

    monkeypatch.setattr(subprocess, "Popen", launch)
    monkeypatch.setattr(runner, "POLL_SECONDS", 0)
    return started
