"""From two domains and a budget to the config of a run."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastecb.data_pipeline.atomic import write_text
from fastecb.data_pipeline.datasets.locating import STORED
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.adapting import budget, costs
from fastecb.engine.adapting.earlier import Earlier
from fastecb.engine.adapting.request import keeps_its_plan, request_of
from fastecb.engine.adapting.sheets import Labels, store_labels
from fastecb.engine.config.loading import build_config, flatten
from fastecb.engine.config.schema import Config, with_values
from fastecb.engine.distributed.world import choose_device
from fastecb.engine.evaluation.criteria import criterion_for
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.ledger import add_to_ledger
from fastecb.engine.runs.task import load_task, store_datasets, with_absolute_paths
from fastecb.engine.stages import stages_of
from fastecb.engine.training.dry_run import scored_images

MINUTES, MOST_MINUTES = 15.0, 525_600
RECIPE = {
    "data.shots": "all",
    "model.vit": budget.SMALL,
    "model.cnn": "resnet18.tv_in1k",
    "model.cnn_kwargs": {"num_classes": 0},
    "optimizer.rule": "adamw",
    "optimizer.schedule": "cosine",
    "optimizer.ramp": 0.15,
    "optimizer.adapt_lr_scale": 0.1,
}
# So that the budget which a refusal names is enough, though the next timing differs.
MARGIN = 1.25
BATCH_SIZES = {"cpu": 12, "cuda": 32}


def plan_run(
    source: Any,
    target: Any,
    overrides: Mapping[str, Any],
    observer: Observer,
    *,
    minutes: float | None = None,
    labels: Sequence[Path] = (),
    earlier: Path | None = None,
) -> Config:
    """It is stored in the run folder. A run keeps it once it has begun, or for the same request."""
    if minutes is not None and not (math.isfinite(minutes) and 0 < minutes <= MOST_MINUTES):
        raise InputError(f"The budget is {minutes:g} minutes, but must be above 0 and at most a year.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            "Each rank would make a plan of its own. Make one with `fastecb adapt --plan-only`, "
            "and launch `fastecb train` on its config.yaml."
        )
    given = dict(flatten(overrides))
    given |= _domains(source, target, given)
    start = Earlier.at(earlier) if earlier else None
    given.setdefault("output", _default_output(given, start))
    folder = RunFolder(str(given["output"]))
    if start and start.folder and start.folder.path.resolve() == folder.path.resolve():
        raise InputError(f"A run made from {earlier} needs a folder of its own: choose another output.")

    request = request_of(given, minutes or MINUTES, *labels, earlier)
    if is_planned := keeps_its_plan(folder, request, minutes, start and start.model_file):
        layers = [folder.config().to_dict()]
    else:
        layers = [RECIPE, start.settings(given["data.target"]) if start else {}]
    config = with_absolute_paths(build_config(*layers, given))
    folder.check_compatible(config)
    sheets = [Path(sheet).expanduser().absolute() for sheet in (*labels, given.get("data.labels")) if sheet]
    found = Labels(config, observer) if sheets or (start and not is_planned) else None
    if found:
        _gather(found, folder if is_planned else None, start, sheets)
    table = found.table() if found else b""
    if is_planned:
        if table:
            store_labels(table, folder)
        add_to_ledger(folder, found.held_out.values() if found else ())
        observer.note(f"Keeping the plan in {folder.config_file}.")
        return with_values(config, {"data.labels": folder.config().data.labels})

    with folder.locked():
        placed = {"data.labels": str(store_labels(table, folder)) if table else None}
        add_to_ledger(folder, found.held_out.values() if found else ())
        planned = _fitted(with_values(config, placed), given, start, minutes or MINUTES, observer)
        config = with_absolute_paths(build_config(*layers, planned, given, placed))
        folder.write_config(config)
        write_text(folder.plan_file, request)
    observer.note(f"{describe(config, minutes or MINUTES)} It is stored in {folder.config_file}.")
    return config


def config_of_domains(source: Any, target: Any, overrides: Mapping[str, Any]) -> Config:
    """The task that `plan_run` would read, with no plan."""
    return with_absolute_paths(build_config(RECIPE, overrides, _domains(source, target, overrides)))


def _gather(labels: Labels, planned: RunFolder | None, start: Earlier | None, sheets: list[Path]) -> None:
    """A run that has its own copy of the earlier one's labels no longer needs that run."""
    if planned:
        labels.recall(planned, with_table=start is not None)
    elif start and start.folder:
        labels.carry(start.folder)
    for sheet in sheets:
        labels.add(sheet)


def _domains(source: Any, target: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Paths become names under the folder that holds both, unless `data.root` is given."""
    named = {"data.source": source, "data.target": target}
    if twice := named.keys() & given.keys():
        raise InputError(f"{min(twice)} is given twice: as an argument, and as a setting.")
    named = {key: os.fspath(one) if isinstance(one, os.PathLike) else one for key, one in named.items()}
    named |= store_datasets({**given, **named})
    paths = {
        key: Path(os.path.abspath(Path(one).expanduser()))  # noqa: PTH100 (a link keeps its own name)
        for key in ("data.source", "data.target")
        if isinstance(one := named[key], str) and not one.startswith(STORED)
    }
    if "data.root" in given or not paths:
        return named
    if len(paths) == 1:  # beside a data set, or a list of domains
        return named | {"data.root": os.curdir}
    root = os.path.commonpath([path.parent for path in paths.values()])
    return named | {key: str(path.relative_to(root)) for key, path in paths.items()} | {"data.root": root}


def _default_output(given: Mapping[str, Any], start: Earlier | None) -> str:
    if start and start.folder and start.folder.config().data.target == given["data.target"]:
        return f"{start.folder.path.resolve()}-labelled"
    source, target = given["data.source"], given["data.target"]
    names = [Path(str(name)).stem for name in (source if isinstance(source, list) else [source])]
    return f"runs/{'+'.join(names)}-to-{Path(str(target)).stem}"


def _fitted(
    config: Config, fixed: Mapping[str, Any], start: Earlier | None, minutes: float, observer: Observer
) -> dict[str, Any]:
    """The settings that depend on the data and the machine. Those in `fixed` are not for it to choose."""
    if config.model.vit is None:
        raise InputError("`adapt` needs a ViT as its teacher, but model.vit is null. Use `fastecb train`.")
    splits, model = load_task(config, observer.track), config.model
    assert splits.survey is not None and model.vit is not None
    side = float(np.median(splits.survey.sizes[splits.numbers(splits.unlabeled.paths)].max(1)))
    is_own_teacher = model.vit not in budget.TEACHER_COSTS or model.vit_weights or model.vit_kwargs
    ladder = budget.rungs(
        side,
        model.vit if "model.vit" in fixed or config.teacher.model or (start and is_own_teacher) else None,
        config.data.image_size if "data.image_size" in fixed else None,
    )
    timed, known = ladder[budget.LADDER.index(budget.USUAL)], start.read_already() if start else set()
    if start:  # It may grow, but never shrinks.
        timed = budget.Rung(model.vit, config.data.image_size)
        larger = (rung for rung in ladder if rung.fewest_steps and timed.image_size < rung.image_size <= side)
        ladder = [timed, *larger]
    usual_batch = BATCH_SIZES[choose_device(config.runtime.device).type]
    chosen = {
        "schedule.batch_size": config.schedule.batch_size if "schedule.batch_size" in fixed else usual_batch,
        "schedule.selection": criterion_for(None, len(splits.validation)),
    }

    def trial(rung: budget.Rung, adapt_steps: int) -> Config:
        return with_values(config, chosen | budget.Plan(rung, 1, 1, adapt_steps).settings())

    observer.note("Timing this machine.")
    seconds, cached = 60 * minutes, int(np.isin(splits.digests(splits.pooled), list(known)).sum())
    work = work_of(trial(timed, 0), splits)._replace(cached=cached)
    reading = costs.of_reading(trial(timed, 0))
    if config.teacher.model:  # which reads alike on every rung
        seconds, reading = seconds - budget.OVERHEAD * (work.to_read - cached) * reading, 0
    found = budget.Costs(reading, costs.of_stage(trial(timed, 0), splits, "distillation", observer.warn))
    plan = budget.choose_plan(
        ladder,
        timed,
        found,
        lambda rung: costs.of_stage(trial(rung, 1), splits, "adapt", observer.warn),
        work,
        seconds,
    )
    if plan.overrun and "schedule.head_start_steps" not in fixed:
        enough = math.ceil(MARGIN * (minutes + plan.overrun / 60))
        raise InputError(
            f"{minutes:g} minutes are too few for this machine to read the images and to learn each of the "
            f"target's {work.target} once. Give it at least {enough}."
        )
    return plan.settings() | chosen


def work_of(config: Config, splits: Splits) -> budget.Work:
    *earlier, last = stages_of(config)
    return budget.Work(
        to_read=len(splits.pooled),
        target=len(splits.labeled_target) + len(splits.unlabeled),
        per_step=max(stage.drawing.batches for stage in earlier) * config.schedule.batch_size,
        # The verdict reads every unlabelled image.
        scored=sum(scored_images(stage, splits, budget.VALIDATIONS / 2) for stage in earlier)
        + len(splits.unlabeled),
        scored_in_adaptation=scored_images(last, splits, budget.VALIDATIONS),
    )


def describe(config: Config, minutes: float) -> str:
    schedule, model = config.schedule, config.model
    adaptation = (
        f"{schedule.adapt_steps} of {config.method.name}" if schedule.adapt_steps else "no adaptation"
    )
    return (
        f"The plan for {minutes:g} minutes: {config.teacher.model or model.vit} teaches {model.cnn} "
        f"at {config.data.image_size} px, with {schedule.warmup_steps} supervised steps, "
        f"{schedule.head_start_steps} of distillation and {adaptation}."
    )
