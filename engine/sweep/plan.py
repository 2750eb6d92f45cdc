"""From a grid to its runs: a folder for each, and one warm-up for those that can share it."""

import functools
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.loading import SETTINGS
from fastecb.engine.config.schema import Config, inheriting, shaping, with_values
from fastecb.engine.methods import METHODS
from fastecb.engine.methods.registry import choose
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import WARMUP_NAME, RunFolder
from fastecb.engine.runs.migrations.listings import reader_for
from fastecb.engine.runs.own_split import began_in_format, stored_identity
from fastecb.engine.runs.storage import tensors_if_whole
from fastecb.engine.runs.task import load_task, with_absolute_paths
from fastecb.engine.stages import needs_vit
from fastecb.engine.sweep.grid import TASK_KEYS, Grid
from fastecb.engine.sweep.migrations import as_begun, present_name
from fastecb.engine.sweep.names import folder_name, is_foreign
from fastecb.engine.training.start import finished_result

LOG_NAME = "log.txt"
# A run is free to change these while its images and labels stay the same, but in a grid they choose others.
DATA_KEYS = ("data.root", "data.lists", "data.image_column", "data.label_column", "data.split_column")


@dataclass(frozen=True, eq=False)
class Job:
    name: str  # Its folder, under the sweep's.
    config: Config
    warmup: "Job | None" = None

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.output)

    def can_lend(self) -> bool:
        """Whether the end of its warm-up is there, and whole."""
        return bool(tensors_if_whole(self.folder.checkpoints.after_warmup))


@dataclass(frozen=True)
class Sweep:
    output: Path
    runs: list[Job]
    # The keys in the grid that none of its methods has.
    idle_axes: list[str]

    def jobs(self) -> list[Job]:
        """The runs, each shared warm-up before the first that needs it."""
        return list(dict.fromkeys(job for run in self.runs for job in (run.warmup, run) if job))

    def remaining(self, observer: Observer) -> list[Job]:
        """Refuses, naming the change, if a run has begun on other data than it would now read."""
        to_do = set(self.runs) - _finished(self.runs, observer)
        borrowers = [run for run in self.runs if run in to_do and not run.folder.checkpoints.paths()]
        needed = list(dict.fromkeys(run.warmup for run in borrowers if run.warmup))
        to_do |= set(needed) - {warmup for warmup in _finished(needed, observer) if warmup.can_lend()}
        return [job for job in self.jobs() if job in to_do]


def _finished(jobs: list[Job], observer: Observer) -> set[Job]:
    """Each split is read once, however many jobs share it."""
    by_split: dict[tuple[str, int, int], list[Job]] = defaultdict(list)
    for job in jobs:
        if stored_identity(job.folder):
            by_split[repr(job.config.data), job.config.seed, began_in_format(job.folder)].append(job)
    finished: set[Job] = set()
    for (_, _, began), sharers in observer.track(by_split.items(), "Checking runs", len(by_split)):
        splits = load_task(sharers[0].config, observer.track, reader_for(sharers[0].folder.path, began))
        finished |= {job for job in sharers if finished_result(job.folder, job.config, splits)}
    return finished


def plan_sweep(grid: Grid) -> Sweep:
    """Refuses, before anything is trained, an output that holds runs with other settings."""
    axes = {name: values for name, values in grid.axes.items() if name not in TASK_KEYS}
    points: dict[str, Config] = {}
    keys: dict[str, list[str]] = {}
    for config, own_keys in grid.configs():
        name = folder_name(config, own_keys)
        if own_keys == list(axes):  # it is no variant
            name = present_name(Path(config.output).expanduser(), name, config, axes)
        keys[name] = own_keys
        if points.setdefault(name, config) != config:
            raise InputError(f"Two different runs of the sweep would both be named {name}. Rename a domain.")
    if not points:
        raise InputError("The sweep has no runs: data.source and data.target are the same in all of them")
    if not config.output:
        raise InputError("output is empty: name the sweep's folder")
    output = Path(config.output).expanduser().absolute()
    points = {name: as_begun(config, RunFolder(output / name)) for name, config in points.items()}

    sharing: dict[str, list[str]] = defaultdict(list)
    for name, config in points.items():
        if config.steps("warmup") and not config.schedule.warmup_from:
            shaping_keys = [key for key in keys[name] if _shapes_warmup(key) and key != "data.active"]
            shaping_keys += ["data.active"] * config.data.active
            sharing[folder_name(config, shaping_keys, WARMUP_NAME)].append(name)
    warmups: dict[str, Job] = {}
    for name, members in sharing.items():
        configs = [points[member] for member in members]
        has_idle_vit = configs[0].model.vit is not None and not any(map(needs_vit, configs))
        if is_spared := has_idle_vit and not (output / name).exists():
            name += ",without-vit"
        folder = RunFolder(output / name)
        if len(members) > 1 or folder.checkpoints.paths():
            common = as_begun(functools.reduce(inheriting, configs), folder)
            warmups |= dict.fromkeys(members, _job(output, name, _warmup_only(common, folder, is_spared)))

    runs = [_job(output, name, config, warmups.get(name)) for name, config in points.items()]
    sweep = Sweep(output, runs, [axis for axis in axes if all(is_foreign(axis, run.config) for run in runs)])
    for job in sweep.jobs():
        job.folder.check_compatible(job.config)
        if (log := job.folder.path / LOG_NAME).exists() and not job.folder.config_file.exists():
            raise InputError(f"{log} is not a run's log: move it, or choose another output.")
    return sweep


def _job(output: Path, name: str, config: Config, warmup: Job | None = None) -> Job:
    schedule = replace(config.schedule, warmup_from=warmup.config.output) if warmup else config.schedule
    return Job(
        name, with_absolute_paths(replace(config, output=str(output / name), schedule=schedule)), warmup
    )


def _warmup_only(config: Config, folder: RunFolder, spares_vit: bool) -> Config:
    """Adaptation's settings mean nothing to it, so it keeps those that it was begun with."""
    # It takes no step of its method, so any serves that is built in and asks nothing of the data.
    undemanding = (name for name, kind in METHODS.items() if not (kind.needs_shots or kind.asks_for_labels))
    method = next(name for name in undemanding if METHODS[name].uses_vit != spares_vit)
    model = Config(method=choose(method, {}))
    model = with_values(model, {"schedule.eval_every": config.schedule.eval_every})
    if folder.config_file.is_file() and (stored := folder.config()).method.name in METHODS:
        model = stored
    warming = shaping(model, "warmup")
    adapting = {name: value for name, value in shaping(model).items() if name not in warming}
    return with_values(replace(config, method=model.method), adapting | {"schedule.adapt_steps": 0})


def _shapes_warmup(axis: str) -> bool:
    if axis.startswith("method."):
        return False
    declared = SETTINGS.get(axis) or SETTINGS[axis.rpartition(".")[0]]
    return declared.metadata["shapes"] == "warmup" or axis in DATA_KEYS
