"""Finding the runs to report on, and telling which of them may be averaged."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, shaping
from fastecb.engine.runs.folder import WARMUP_NAME, RunFolder
from fastecb.engine.runs.records import Result, StageResult

# Sorted pairs of a dotted name and its value as text.
Settings = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False)
class FinishedRun:
    folder: RunFolder
    config: Config
    result: Result
    # All that shapes the result but the task and the seed. Only runs that agree on it are averaged.
    settings: Settings

    @property
    def task(self) -> tuple[str, str]:
        return self.config.data.source_name, self.config.data.target

    @property
    def has_whole_list_only(self) -> bool:
        """Its only test figure is over the whole list, with any image that chose or trained the model."""
        return self.result["tested_on"] == "whole_list"

    @property
    def holds_out(self) -> bool:
        """Whether its test accuracy is over fewer images than the whole list."""
        return self.result["data"]["test"] != self.result["data"]["whole_test"]

    def scores(self, key: str) -> Any:
        """At the end of the stage of that name, or else under that key of the result."""
        ends = {stage["name"]: stage["scores"] for stage in self.result["stages"]}
        return ends.get(key) or self.result.get(key)

    def accuracy(self, stage: str, *, whole_list: bool) -> float | None:
        """The CNN's on the test images, if it was measured. The oracle is only measured on the whole list."""
        scores = self.scores(stage)
        if not scores or (not whole_list and (self.has_whole_list_only or stage == "oracle")):
            return None
        return (scores.get("whole_test", scores) if whole_list else scores)["cnn"]

    def class_mean(self, stage: str, *, whole_list: bool) -> float | None:
        """The mean of each class's accuracy. Not every run has one, and the oracle never."""
        return self.scores(stage).get("class_mean", {}).get("whole_test" if whole_list else "test")

    @property
    def minutes(self) -> float:
        """With its warm-up, even one that it borrowed."""
        return self.result["timings"]["total_seconds"] / 60

    def settings_of(self, stage: StageResult) -> Settings:
        """Of a stage before adaptation, whose title stands for the method."""
        later = shaping(self.config).keys() - shaping(self.config, "warmup").keys()
        return (("method.name", stage["title"]), *self.without(*later, "schedule.adapt_steps"))

    def without(self, *names: str) -> Settings:
        return tuple((name, value) for name, value in self.settings if name not in names)


def grouped[Key, Item](pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return dict(groups)


def describe(settings: Settings, among: Iterable[Settings]) -> str:
    """The method, and whichever other settings tell these apart from the rest."""
    own, others = dict(settings), [dict(other) for other in among]
    method = own.pop("method.name")
    peers = [other for other in others if other["method.name"] == method]
    telling = [
        f"{name.rpartition('.')[2]}={value}"
        for name, value in own.items()
        if any(other.get(name) != value for other in (peers if name.startswith("method.") else others))
        and (name, value) != ("data.active", "False")
    ]
    # An outside method goes by its class, unless another's has that name.
    short = method.rpartition(":")[2]
    namesakes = {other["method.name"] for other in others if other["method.name"].rpartition(":")[2] == short}
    return ", ".join([short if len(namesakes) < 2 else method, *telling])


def collect_runs(paths: Sequence[Path]) -> tuple[list[FinishedRun], list[str]]:
    """The finished runs under `paths`, and a line for each run that is left out."""
    runs: dict[tuple[object, ...], FinishedRun] = {}
    left_out: list[str] = []
    versions: dict[tuple[object, ...], list[object]] = defaultdict(list)
    for folder in _find_folders(paths, left_out):
        try:
            config, result = folder.config(), folder.result()
        except InputError as error:
            left_out.append(str(error))
            continue
        if result is None:
            left_out.append(f"{folder.path} has not finished.")
        elif not _is_shared_warmup(folder, config) or folder.path in paths:
            run = FinishedRun(folder, config, result, _settings(config, result, versions))
            first = runs.setdefault((run.settings, run.task, config.seed), run)
            if first is not run:
                left_out.append(f"{folder.path} repeats the settings and seed of {first.folder.path}.")
    return list(runs.values()), left_out


def _find_folders(paths: Sequence[Path], left_out: list[str]) -> list[RunFolder]:
    found: dict[Path, RunFolder] = {}
    for path in paths:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Give run folders, or folders that hold them.")
        if not (folders := list(_folders_under(path, left_out))):
            raise InputError(f"{path} holds no fastecb run")
        for folder in folders:
            found.setdefault(folder.path.resolve(), folder)
    return list(found.values())


def _folders_under(path: Path, left_out: list[str]) -> Iterator[RunFolder]:
    def unreadable(error: OSError) -> None:
        left_out.append(f"{error.filename} cannot be read: {error.strerror}.")

    seen = set()
    for parent, children, names in os.walk(path, onerror=unreadable, followlinks=True):
        folder, real = RunFolder(parent), Path(parent).resolve()
        # A link back to a folder above would go round forever, or bring in its other runs.
        if real in seen or real in path.resolve().parents:
            children.clear()
            continue
        seen.add(real)
        children.sort()
        entries = (folder.path / name for name in sorted(names))
        left_out += [f"{entry} is a link to nothing." for entry in entries if not entry.exists()]
        if folder.config_file.is_file():
            yield folder


def _is_shared_warmup(folder: RunFolder, config: Config) -> bool:
    return folder.path.name.partition(",")[0] == WARMUP_NAME and not config.schedule.adapt_steps


def _data_state(config: Config, result: Result) -> object:
    """What must be the same in two seeds' runs. Shots that are drawn, not listed, differ by seed."""
    found = result["data"]
    if "digests" not in found:
        return found | ({} if config.data.lists else {"fingerprint": None})
    return (found["fingerprint"], found["digests"]) if config.data.lists else found["digests"]["domains"]


def _settings(config: Config, result: Result, versions: dict[tuple[object, ...], list[object]]) -> Settings:
    """`versions` gathers the states in which each task's data was found, as files can change between runs."""
    data, state = config.data, _data_state(config, result)
    task = data.root, data.lists, data.shots, data.active, data.sources, data.target
    seen = versions[*task, result["tested_on"]]
    if state not in seen:
        seen.append(state)
    settings = shaping(config) | {
        "data.root": data.root,
        "data.lists": data.lists,
        "data.data_version": seen.index(state) + 1,
        # Where it is unset, images are read as 16 would read them or are refused.
        "data.bit_depth": data.bit_depth or 16,
        "result.tested_on": result["tested_on"],
        "schedule.adapt_steps": config.schedule.adapt_steps,
        "runtime.precision": result["fast_paths"]["precision"],
    }
    for name in ("seed", "data.source", "data.target"):
        del settings[name]
    return tuple(
        (name, str(sorted(value.items()) if isinstance(value, dict) else value))
        for name, value in sorted(settings.items())
    )
