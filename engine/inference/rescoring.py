"""`fastecb eval`: a run's deployed model on a test set."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config
from fastecb.engine.distributed.world import World, choose_device
from fastecb.engine.evaluation.scoring import mark, percent
from fastecb.engine.execution.feeding import open_task_backend
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.inference.scored_images import scored_images
from fastecb.engine.models.encoder import Encoder
from fastecb.engine.models.precision import DTYPES, resolve_precision
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.lineage import seen_by
from fastecb.engine.runs.own_split import recorded_backend
from fastecb.kernels.launch import accumulator


def evaluate_run(
    run: Path, config: Config, observer: Observer, named: Collection[str] = ()
) -> dict[str, Any]:
    """`config` is the run's own, perhaps pointed at other data by the settings that are `named`."""
    model = DeployedModel(run)
    splits, is_own_split = scored_images(RunFolder(run), config, model.classes, named, observer)
    splits = splits.without_seen(seen_by(model.path))
    if not len(splits.test):
        raise InputError(
            f"Every image to be scored trained or chose the model of {run}, or one that it started from. "
            "Name other labelled images as data.target."
        )

    world = World(choose_device(config.runtime.device))
    dtype = DTYPES[resolve_precision(config.runtime.precision, world.device)]
    config = replace(config, data=replace(config.data, image_size=model.image_size))
    backend = open_task_backend(config, splits, world, dtype, observer, recorded_backend(RunFolder(run)))
    model.to(world.device, accumulator(dtype), memory_format=torch.channels_last)  # type: ignore[call-overload]
    encoder = Encoder(model.cnn, dtype, lean=False)
    branch = {"cnn": lambda views: model.cnn_head(encoder(views))}
    # In the same two parts as in training, so that the batches and the figures are the same.
    right = [
        mark(branch, backend, images, world)["cnn"].right
        for images in (splits.test, splits.whole_test.without(splits.test))
        if len(images)
    ]
    whole = _figure(np.concatenate(right)) if len(right) > 1 else None
    return _figure(right[0]) | {"own_split": is_own_split, "whole_test": whole}


def _figure(right: np.ndarray) -> dict[str, Any]:
    return {"cnn": percent(right), "images": len(right)}
