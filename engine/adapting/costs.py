"""What a run would cost on this machine, by the dry run that every run begins with. Weights are random."""

from collections.abc import Callable

import torch

from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.datasets.splits import SETS, Splits
from fastecb.engine.config.schema import Config
from fastecb.engine.distributed.world import World, choose_device
from fastecb.engine.execution.learner import Learner
from fastecb.engine.teacher.teacher import Teacher
from fastecb.engine.timing import best_seconds
from fastecb.engine.training.dry_run import Cost, measure
from fastecb.engine.training.start import modules_for

ROWS = {"cpu": 16, "cuda": 64}
# The first are slow while memory is claimed, so the quickest counts.
REPEATS = 3


def of_stage(config: Config, splits: Splits, name: str, warn: Callable[[str], None] = print) -> Cost:
    sizes = {each: len(getattr(splits, each)) for each in SETS}
    world = World(choose_device(config.runtime.device))
    learner = Learner(config, modules_for(config, len(splits.classes)), world, sizes)
    stage = learner.stages[name]
    return measure(learner, stage, REPEATS - stage.runs_method, warn)


def of_reading(config: Config) -> float:
    """The teacher's seconds per image."""
    teacher, device = Teacher.of(config), choose_device(config.runtime.device)
    read = teacher.reader(teacher.network(with_weights=False), device)
    views = ViewFormat(teacher.image_size, device, teacher.dtype(device)).zeros(ROWS[device.type]).normal_()
    with torch.no_grad():
        return best_seconds(lambda: read(views), device, REPEATS) / len(views)
