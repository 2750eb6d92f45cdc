"""From a run's `data` settings to its planner and its backend."""

import os
import sys
from dataclasses import asdict
from typing import Any

import torch

from fastecb.data_pipeline.backends import REDUCED, Backend, choose_backend, open_backend
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.plan import Planner
from fastecb.data_pipeline.views import Augmentation, is_labeled
from fastecb.data_pipeline.workers import usable_cores
from fastecb.engine.config.schema import PHASES, Config
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.task import as_path
from fastecb.engine.stages.base import Stage
from fastecb.kernels.launch import CompileError, disable_kernels


def make_planner(config: Config, splits: Splits, world: World, batches: int = 1, **stage: Any) -> Planner:
    """A step draws `batches` batches from each set. `stage` holds the `Planner`'s options."""
    return Planner(
        splits, config.seed, batches * config.schedule.batch_size, config.data.image_size, world.rank,
        world.size, augmentation=Augmentation(**asdict(config.augmentation)), **stage,
    )  # fmt: skip


def stage_planner(learner: Learner, stage: Stage, splits: Splits) -> Planner:
    """With its samplers as they stand."""
    drawing, weights = stage.drawing, stage.sampling() | learner.sampling
    return make_planner(
        learner.config, splits, learner.world, drawing.batches, stream=PHASES.index(stage.phase),
        unlabeled=stage.runs_method or not all(map(is_labeled, drawing.views)), pooled=drawing.pooled,
        rationed=drawing.pooled, draws=drawing.draws, chosen=drawing.chosen,
        weights={name: values.numpy() for name, values in weights.items()},
    )  # fmt: skip


def open_task_backend(
    config: Config,
    splits: Splits,
    world: World,
    dtype: torch.dtype,
    observer: Observer,
    recorded: str = "",
    reserved: int | None = None,
) -> Backend:
    """`recorded` is the backend that this run has used so far, which `auto` keeps.

    `reserved` is the GPU memory that steps will take, or None where no steps follow.
    """
    data = config.data
    view_format = ViewFormat(data.image_size, world.device, dtype)
    name: str = data.backend
    if name == "auto" and reserved is None:
        # Each image is read once, so a store would not repay its making.
        name = "pillow" + (REDUCED if not recorded or recorded.endswith(REDUCED) else "")
    elif name == "auto":
        name, reason = recorded, "this run began with it"
        if not recorded:
            name, reason = world.from_first(lambda: choose_backend(splits, view_format, reserved or 0))
            name += REDUCED
        observer.note(f"Data backend: {name.removesuffix(REDUCED)}, as {reason}.")
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    # A CPU's cores are busy training, and one worker keeps ahead of them.
    spare_cores = (
        min(32, usable_cores() // ranks_here - 1) if world.device.type == "cuda" else usable_cores() // 8
    )
    backend = open_backend(
        name, splits, view_format, workers=max(1, spare_cores) if data.workers is None else data.workers,
        cache_dir=as_path(data.cache_dir), track=observer.track,
        reserved_bytes=sys.maxsize if reserved is None else reserved,
    )  # fmt: skip
    if world.device.type == "cuda":
        _try_kernels(backend, observer)
    world.barrier()
    return backend


def _try_kernels(backend: Backend, observer: Observer) -> None:
    """Every backend crops with a kernel, whether or not any step follows."""
    try:
        list(backend.evaluation(backend.splits.unlabeled, range(1), 1))
    except CompileError as error:
        disable_kernels()
        observer.warn(f"Compiling failed ({error}). Going on, more slowly, without Triton's kernels.")
