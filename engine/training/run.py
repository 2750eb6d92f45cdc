"""One run from its config to its result: check everything, start or resume, train, write the model."""

import time
from contextlib import ExitStack, suppress

import torch

from fastecb.data_pipeline.datasets.splits import SETS, all_seen
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, inheriting
from fastecb.engine.distributed.world import World, join_world
from fastecb.engine.evaluation.scoring import Evaluator
from fastecb.engine.execution.feeding import open_task_backend
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.tuning import tune
from fastecb.engine.inference.deployed import write_model
from fastecb.engine.monitoring.journal import Journal
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.monitoring.wording import in_words
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.ledger import read_ledger
from fastecb.engine.runs.own_split import record_split
from fastecb.engine.runs.records import END_OF_WARMUP, Result
from fastecb.engine.runs.rule import read_rule
from fastecb.engine.runs.storage import stored_checksum, tensors_if_whole
from fastecb.engine.runs.task import with_absolute_paths
from fastecb.engine.stages.base import Run
from fastecb.engine.training.conclusion import conclude
from fastecb.engine.training.dry_run import forecast, try_hooks
from fastecb.engine.training.loop import Loop
from fastecb.engine.training.references import references
from fastecb.engine.training.start import finished_result, modules_for, open_task, starting_point


def train(config: Config, observer: Observer | None = None) -> Result:
    """Returns what `result.json` holds. On several ranks, only the first reads or writes the run folder."""
    config = with_absolute_paths(config)
    with join_world(config.runtime) as world, ExitStack() as stack:
        try:
            return _train(config, world, observer if observer and world.is_first else Observer(), stack)
        except torch.OutOfMemoryError as error:
            raise InputError(
                "The GPU ran out of memory. Lower schedule.batch_size or data.image_size, choose a smaller "
                "model.vit, or keep the images off the GPU with data.backend=dali or pillow."
            ) from error


def _train(config: Config, world: World, observer: Observer, stack: ExitStack) -> Result:
    world.check_batch(config.schedule.batch_size)
    folder = RunFolder(config.output)
    config = world.from_first(lambda: _as_begun(config, folder))
    splits = open_task(folder, config, world, observer)
    world.from_first(lambda: stack.enter_context(folder.locked()))
    if finished := world.from_first(lambda: finished_result(folder, config, splits)):
        can_go_on = config.optimizer.schedule != "cosine" or not config.schedule.adapt_steps
        observer.note(
            f"{folder.path} has finished." + " Raise schedule.adapt_steps to continue it." * can_go_on
        )
        return finished

    modules = modules_for(config, len(splits.classes))
    start = world.from_first(lambda: starting_point(folder, config, splits, modules, observer))
    progress = start.progress

    def warn(message: str) -> None:
        observer.warn(message)
        if message not in progress.warnings:
            progress.warnings.append(message)

    assert progress.seen is not None
    listed, splits = splits, splits.without_seen(progress.seen, "an earlier run's")
    learnt = progress.seen["learnt"]
    if config.model.in_service:  # Labels that choose between two models are no test of the winner.
        choosers = [row.digest for row in world.from_first(lambda: read_ledger(folder)).values() if row.label]
        splits = splits.without_seen({"learnt": [], "chose": choosers})
    for note in splits.notes[len(listed.notes) :]:
        observer.note(note)

    learner = Learner(config, modules, world, {name: len(getattr(splits, name)) for name in SETS})
    learner.load(start.state)
    seconds, reserved = forecast(learner, splits, progress, warn)
    observer.note(f"This should take about {in_words(seconds)}, if the images keep up.")
    if any(stage.steps_left(progress) for stage in learner.stages.values()):
        progress.tuning = tune(learner, progress.tuning, observer.note)
    backend = open_task_backend(config, splits, world, learner.dtype, observer, progress.backend, reserved)
    progress.backend = backend.name
    try_hooks(learner, backend, progress)

    journal = succession = None

    def begin_writing() -> None:
        nonlocal journal, succession
        folder.write_config(config)
        if config.model.in_service:
            from fastecb.engine.training.succession import (
                Succession,
            )  # which needs SciPy, as training does not

            succession = Succession(folder, config, splits, learnt, observer)
        record_split(folder, config, listed)
        if config.schedule.warmup_from and not folder.checkpoints.paths():
            folder.write_metrics(RunFolder(config.schedule.warmup_from).metrics(up_to=END_OF_WARMUP))
            folder.checkpoints.save(start)
        journal = Journal(folder, progress, config.steps("warmup"), observer)

    world.from_first(begin_writing)
    observer.started(config.to_dict())
    began = time.perf_counter()
    for stage in learner.stages.values():
        stage.details = progress.details.setdefault(stage.recorded_as, {})
        if stage.steps_left(progress):
            stage.set_up(Run(backend, folder, world, observer, progress, learner.sizes))
    progress.seconds["total"] += time.perf_counter() - began
    evaluator = Evaluator(learner, backend)
    loop = Loop(evaluator, start, folder.checkpoints, journal, observer, warn)
    loop.run()
    result = conclude(progress, evaluator, loop.selector, folder.checkpoints, loop.captured)
    seen = all_seen(progress.seen, {"learnt": evaluator.asked, "chose": []})
    state, known = learner.deployed_state(), references(evaluator)

    def write_outputs() -> Result:
        if tensors_if_whole(folder.model_file) and read_rule(folder.model_file) and not succession:
            warn("The earlier weights were calibrated, and these are not: run `fastecb calibrate` again.")
        write_model(
            folder.retrained_file if succession else folder.model_file,
            state,
            config,
            splits.classes,
            known,
            seen,
        )
        if succession:
            succession.settle(result)
        result["model_checksum"] = stored_checksum(folder.model_file)
        folder.write_result(result)
        return result

    result = world.from_first(write_outputs)
    observer.finished(dict(result))
    return result


def _as_begun(config: Config, folder: RunFolder) -> Config:
    """With the settings that it leaves open taken from the run that it continues, or borrows from."""
    lender = config.schedule.warmup_from
    earlier = RunFolder(lender) if lender and not folder.checkpoints.paths() else folder
    with suppress(InputError):  # `start.py` says what is wrong with it
        if earlier.checkpoints.paths() or earlier.result_file.exists():
            return inheriting(config, earlier.config(), "adapt" if earlier is folder else "warmup")
    return config
