"""Trial steps on made-up images: what a stage costs in time and memory, and whether its step is sound.

This is the one cost model. A run's forecast and `adapt`'s plan both rest on it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.engine.distributed.passes import BATCH_SIZE
from fastecb.engine.evaluation.criteria import criterion_for
from fastecb.engine.evaluation.scoring import scored_branches
from fastecb.engine.evaluation.selector import sample_of
from fastecb.engine.execution.feeding import stage_planner
from fastecb.engine.execution.hidden_state import refusing_hidden_state
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.made_up import made_up_batch
from fastecb.engine.execution.periodic_hook import run_hook
from fastecb.engine.execution.stepper import MEMORY, Stepper, release_memory
from fastecb.engine.runs.records import Progress
from fastecb.engine.stages.base import Stage
from fastecb.engine.timing import best_seconds

# For what the trial leaves out: the feed's buffers, and the allocator's luck from one capture to the next.
MEMORY_MARGIN = 1.1
MEMORY_SPARE = 400_000_000
# A first call is slow. In a shorter stage than this, timing a second would cost more than it tells.
STEPS_WORTH_A_SECOND_TRIAL = 20


class Cost(NamedTuple):
    """Seconds per step and per scored image, and the GPU memory that both take beyond the weights."""

    step: float
    image: float
    reserved_bytes: int = 0


def scored_images(stage: Stage, splits: Splits, validations: float) -> float:
    """How many images a stage reads, outside its steps."""
    schedule, sample = stage.config.schedule, len(sample_of(splits.unlabeled, len(splits.classes)))
    each, at_end = len(splits.validation), len(splits.whole_test) + sample
    if stage.runs_method:
        needs_no_sample = criterion_for(schedule.selection, each) in ("validation", "last")
        each += len(splits.whole_test) * schedule.oracle + sample * (not needs_no_sample)
    return validations * each + at_end


def forecast(
    learner: Learner, splits: Splits, progress: Progress, warn: Callable[[str], None]
) -> tuple[float, int]:
    """The seconds and the GPU memory that the remaining steps take. The learner ends as it began."""
    before, seconds, reserved = learner.state(), 0.0, 0
    for stage in learner.stages.values():
        if steps := stage.steps_left(progress):
            cost = measure(learner, stage, 1 + (steps > STEPS_WORTH_A_SECOND_TRIAL), warn)
            images = scored_images(stage, splits, steps / learner.config.schedule.eval_every)
            seconds += steps * cost.step + images * cost.image / learner.world.size
            reserved = max(reserved, cost.reserved_bytes)
            learner.load(before)
            release_memory()
    return seconds, reserved


def try_hooks(learner: Learner, backend: Backend, progress: Progress) -> None:
    """So that a fault in a later phase's periodic hook shows now, and not hours later."""
    for stage in learner.stages.values():
        if stage.phase != progress.phase and stage.steps_left(progress) and stage.hook_is_due(0):
            before = learner.state()
            run_hook(learner, stage, backend, 0)
            stage_planner(learner, stage, backend.splits)  # which checks the samplers' weights
            learner.load(before)


def measure(learner: Learner, stage: Stage, repeats: int, warn: Callable[[str], None]) -> Cost:
    """It spoils the weights. A graph that fits may still leave no room to validate beside it."""
    while True:
        try:
            return _trial(learner, stage, repeats, warn)
        except torch.OutOfMemoryError:
            path = learner.paths[stage.name]
            # One rank alone cannot change its path.
            if not (smaller := path.smaller()) or learner.world.size > 1:
                raise
        learner.paths[stage.name] = smaller
        warn(f"{MEMORY}. Training goes on, more slowly, without {path.lost_in(smaller)}.")
        release_memory()


def _trial(learner: Learner, stage: Stage, repeats: int, warn: Callable[[str], None]) -> Cost:
    device, on_gpu = learner.world.device, learner.world.device.type == "cuda"
    release_memory()
    at_rest = torch.cuda.memory_allocated(device) if on_gpu else 0
    batch = made_up_batch(learner, stage.name)
    with refusing_hidden_state(learner):
        stepper = Stepper(learner, stage.name, batch, warn=warn)
        if on_gpu:  # what cuDNN took to try its algorithms is not needed again
            release_memory()
            torch.cuda.reset_peak_memory_stats(device)
        step_seconds = best_seconds(lambda: stepper(0), device, repeats)
    # A CPU's time grows in step with the rows, and its memory is not in question.
    rows = min(BATCH_SIZE, learner.sizes.unlabeled) if on_gpu else len(batch.labeled)
    views = batch.labeled[torch.arange(rows, device=device) % len(batch.labeled)]
    with learner.evaluating():
        branches = scored_branches(learner, stage).values()
        seconds = best_seconds(lambda: [branch(views) for branch in branches], device, repeats)
    taken = torch.cuda.max_memory_reserved(device) - at_rest if on_gpu else 0
    return Cost(step_seconds, seconds / rows, int(taken * MEMORY_MARGIN) + MEMORY_SPARE)
