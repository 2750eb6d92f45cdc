"""The time of a whole step on one path: a kernel that wins alone may lose among its neighbours."""

import statistics

import torch

from fastecb.engine import timing
from fastecb.engine.execution.fast_path import FastPath
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.made_up import made_up_batch
from fastecb.engine.execution.stepper import Stepper, release_memory

FEWEST_STEPS, MOST_STEPS, ENOUGH_SECONDS = 3, 15, 1.0


def clock(learner: Learner) -> float:
    """The first rank's, once its GPU is idle, so that all ranks decide alike."""
    now = timing.clock(learner.world.device)
    return learner.world.from_first(lambda: now)


def step_ms(learner: Learner, stage: str, path: FastPath) -> float | None:
    """None if the step cannot take that path here. The learner's state is kept."""
    before = learner.state()
    try:
        return _median_ms(learner, stage, path)
    except torch.OutOfMemoryError:
        if learner.world.size > 1:  # the others could be anywhere in their step
            raise
        return None
    finally:
        learner.load(before)
        release_memory()


def _median_ms(learner: Learner, stage: str, path: FastPath) -> float | None:
    stepper = Stepper(learner, stage, made_up_batch(learner, stage), warn=lambda _: None, path=path)
    if stepper.path != path:
        return None
    stepper(0)  # a graph's first replay also uploads it
    seconds: list[float] = []
    while len(seconds) < FEWEST_STEPS or (len(seconds) < MOST_STEPS and sum(seconds) < ENOUGH_SECONDS):
        start = clock(learner)
        stepper(0)
        seconds.append(clock(learner) - start)
    return round(1000 * statistics.median(seconds), 3)
