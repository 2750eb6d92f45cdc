"""Where a run starts: at its end, at a checkpoint, at another run's warm-up or at the beginning."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import torch

from fastecb.data_pipeline.atomic import discard_leftovers
from fastecb.data_pipeline.datasets.splits import Splits, all_seen
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, Phase, differences, shaping, with_values
from fastecb.engine.distributed.world import World
from fastecb.engine.models.building import build_modules, load_initial_weights
from fastecb.engine.models.heads import Head
from fastecb.engine.models.weights import load_head
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.lineage import inherited
from fastecb.engine.runs.migrations.listings import reader_for
from fastecb.engine.runs.own_split import began_in_format, check_same_data, digests_of, stored_identity
from fastecb.engine.runs.records import END_OF_WARMUP, Progress, Result
from fastecb.engine.runs.storage import stored_checksum, tensors_if_whole, within
from fastecb.engine.runs.task import load_task
from fastecb.engine.stages import needs_vit, vit_stays_frozen
from fastecb.engine.teacher.teacher import Teacher


def open_task(folder: RunFolder, config: Config, world: World, observer: Observer) -> Splits:
    """Read as the run that this one continues, or borrows from, read it."""

    def rules() -> tuple[Path, int]:
        folder.check_compatible(config)
        lender = config.schedule.warmup_from
        began = RunFolder(lender) if lender and not stored_identity(folder) else folder
        return began.path, began_in_format(began)

    splits = load_task(config, observer.track, reader_for(*world.from_first(rules)))
    for note in splits.notes:
        observer.warn(note)
    return splits


def finished_result(folder: RunFolder, config: Config, splits: Splits) -> Result | None:
    """None if training has anything to do. An `InputError` names settings or data that have changed."""
    folder.check_compatible(config)
    if identity := stored_identity(folder):
        _check_same_settings(identity.get("settings", {}), config, folder)
        check_same_data(identity, splits, folder)
    result = _result_for(folder, config)
    if not (result and tensors_if_whole(folder.model_file)):
        return None
    checksum = stored_checksum(folder.model_file)
    if result.get("model_checksum", checksum) != checksum:
        raise InputError(
            f"{folder.model_file} is not the model that this run wrote. "
            "Move it away, and the same command makes the run's own again."
        )
    return result


def _settings_of(config: Config) -> dict[str, Any]:
    """As they come back from JSON."""
    return dict(json.loads(json.dumps(shaping(config), default=str)))


def _check_same_settings(
    stored: dict[str, Any], config: Config, folder: RunFolder, phase: Phase = "adapt"
) -> None:
    """Against what it really trained with, as far as that is stored."""
    now = with_values(config, _settings_of(config))
    if changed := differences(with_values(now, stored), now, phase):
        raise InputError(
            f"{folder.path} was trained with other settings than its config.yaml now has: "
            f"{'; '.join(changed)}. Restore that file, and give new settings another output."
        )


def _result_for(folder: RunFolder, config: Config) -> Result | None:
    result = folder.result()
    return result if result and result["last"]["step"] == config.schedule.adapt_steps else None


def modules_for(config: Config, classes: int) -> torch.nn.ModuleDict:
    """With random weights. A ViT is built even if it is dropped, so that the CNN starts alike in any run."""
    torch.manual_seed(config.seed)
    modules = build_modules(config.model, config.data.image_size, classes)
    if "vit" in modules and not needs_vit(config):
        del modules["vit"], modules["vit_head"]
    elif vit_stays_frozen(config) and config.schedule.selection == "agreement":
        modules["vit"].requires_grad_(False)
    elif vit_stays_frozen(config):  # Its head learns from the teacher's features.
        del modules["vit"]
    return modules


def starting_point(
    folder: RunFolder, config: Config, splits: Splits, modules: torch.nn.ModuleDict, observer: Observer
) -> Checkpoint:
    start = _stored_or_new(folder, config, splits, modules, observer)
    start.progress.digests, start.progress.settings = digests_of(splits), _settings_of(config)
    start.progress.adapt_steps = config.schedule.adapt_steps
    if start.progress.seen is None:
        earlier = inherited(config)
        start.progress.seen = all_seen(splits.seen(), earlier)
        start.progress.figures_are_stale |= bool(start.progress.ended and earlier["learnt"])
    if start.progress.position == END_OF_WARMUP:  # which another method may have run
        start.state = {k: v for k, v in start.state.items() if k.partition(".")[0] in modules}
    if "vit" in modules and not within(start.state, "vit."):  # It has only taught so far.
        teacher = Teacher.of(config)
        teacher.verified(vit := teacher.network(), start.progress.teacher_checksum)
        start.state |= vit.state_dict(prefix="vit.")
    return start


def _stored_or_new(
    folder: RunFolder, config: Config, splits: Splits, modules: torch.nn.ModuleDict, observer: Observer
) -> Checkpoint:
    discard_leftovers(folder.path)
    warnings: list[str] = []
    try:
        start = folder.checkpoints.newest(warnings.append)
    finally:
        for warning in warnings:
            observer.warn(warning)
    has_model = bool(tensors_if_whole(folder.model_file))
    if _result_for(folder, config) and not has_model:
        fault = "damaged" if folder.model_file.exists() else "missing"
        way = "from the newest checkpoint" if start else "by training anew, as no checkpoint is left"
        observer.warn(f"{folder.model_file} is {fault}. It is made again {way}.")
    if start:
        progress = start.progress
        check_same_data(asdict(progress), splits, folder)
        if progress.step > config.steps(progress.phase):
            raise InputError(
                f"{folder.path} has taken {progress.step} steps, more than schedule.adapt_steps asks for"
            )
        planned = progress.adapt_steps or folder.config().schedule.adapt_steps
        is_cosine = config.optimizer.schedule == "cosine" and progress.position > END_OF_WARMUP
        if is_cosine and planned != config.schedule.adapt_steps:
            raise InputError(
                f"The cosine schedule of {folder.path} spans schedule.adapt_steps={planned}, so another "
                "length would make its learning rate jump. "
                f"Choose another output, with schedule.warmup_from={folder.path}."
            )
        progress.warnings += warnings
        observer.note(f"Resuming from {progress.phase} step {progress.step}.")
        return start
    if has_model:
        raise InputError(
            f"{folder.path} holds a model but no checkpoint to go on from. "
            "Choose another output, or move the model away to train this run anew."
        )
    if config.schedule.warmup_from:
        return _borrowed_warmup(RunFolder(config.schedule.warmup_from), config, splits, "vit_head" in modules)
    model = config.model if "vit" in modules else replace(config.model, vit=None)
    load_initial_weights(modules, model, config.data.image_size)
    if model.in_service:
        if not model.cnn_weights:
            raise InputError("model.in_service needs that model, as model.cnn_weights.")
        load_head(cast(Head, modules["cnn_head"]), model.cnn_weights, splits.classes)
    return Checkpoint(Progress(splits.fingerprint()), dict(modules.state_dict()))


def _borrowed_warmup(lender: RunFolder, config: Config, splits: Splits, with_vit: bool) -> Checkpoint:
    if changed := differences(lender.config(), config, "warmup"):
        raise InputError(
            f"schedule.warmup_from: {lender.path} warmed up with other settings: {'; '.join(changed)}"
        )
    if not lender.checkpoints.after_warmup.exists():
        raise InputError(
            f"schedule.warmup_from: {lender.path} has no checkpoint from the end of its warm-up. "
            "Without that setting, this run does the same warm-up itself."
        )
    start = Checkpoint.read(lender.checkpoints.after_warmup)
    if with_vit and "vit_head.fc2.weight" not in start.state:
        raise InputError(
            f"schedule.warmup_from: {lender.path} warmed up no ViT, as its method uses none, "
            "but this run needs one."
        )
    _check_same_settings(start.progress.settings, config, lender, "warmup")
    check_same_data(asdict(start.progress), splits, lender)
    return start
