"""Any stop that can save does, and the run then ends as an unbroken one."""

import os
import shutil
import signal

import pytest

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.task import load_task
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests import toy
from tests.runs import Listener, assert_same_weights

RARE_SAVES = {"schedule.checkpoint_every": 100, "method.name": "ent", "model.vit": None}


def saved_at(config):
    progress = RunFolder(config.output).checkpoints.newest(print).progress
    return progress.phase, progress.step


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGXCPU], ids=lambda n: n.name)
def test_a_signal_that_would_kill_saves(toy_config, number):
    config, previous = toy_config(RARE_SAVES), signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(Interrupted) as stop:
            train(config, Listener(("warmup", 3), lambda: os.kill(os.getpid(), number)))
    finally:
        signal.signal(number, previous)
    assert (stop.value.exit_status, saved_at(config)) == (128 + number, ("warmup", 3))


def test_under_nohup_a_hangup_stops_nothing(toy_config):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        listener = Listener(("warmup", 3), lambda: os.kill(os.getpid(), signal.SIGHUP))
        assert train(toy_config(RARE_SAVES), listener)["last"]["step"] == 4
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_an_observers_error_comes_out_after_a_save(toy_config):
    config = toy_config(RARE_SAVES)
    with pytest.raises(ZeroDivisionError):
        train(config, Listener(("adapt", 3), lambda: 1 / 0))
    assert saved_at(config) == ("adapt", 3)


@pytest.mark.parametrize(
    ("lost", "at", "method"),
    [
        ("source", ("adapt", 1), {}),
        ("validation", ("adapt", 2), {}),
        ("validation", ("adapt", 4), {}),
        ("test", ("warmup", 4), {}),
        ("unlabeled", ("adapt", 3), toy.OUTSIDE_METHODS["pairs"]),
    ],
    ids=["in a step", "in a validation", "in the last validation", "after the warm-up", "in a pause"],
)
def test_images_lost_mid_run_cost_no_step(toy_config, toy_images, tmp_path, lost, at, method):
    root = shutil.copytree(toy_images, tmp_path / "images")
    settings = RARE_SAVES | method | {"data.root": root}
    whole, broken = toy_config(settings, "whole"), toy_config(settings, "broken")
    result, paths = train(whole), getattr(load_task(whole), lost).paths

    def lose():
        for path in paths:
            path.unlink()

    with pytest.raises(InputError, match=r"\.jpg.*\nStopped and saved"):
        train(broken, Listener(at, lose))
    assert saved_at(broken) == at
    shutil.copytree(toy_images, root, dirs_exist_ok=True)
    resumed = train(broken)
    assert all(resumed[stage] == result[stage] for stage in ("warmup", "last", "selected"))
    assert_same_weights(whole, broken)
    validated = [
        [(row["phase"], row["step"]) for row in RunFolder(config.output).metrics() if "validation/cnn" in row]
        for config in (whole, broken)
    ]
    assert validated[0] == validated[1]
