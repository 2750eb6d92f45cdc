"""Finds the runs that a sweep of format 1 left, which it named and planned otherwise."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydantic

from fastecb.engine.config.schema import Config, MethodConfig, inheriting
from fastecb.engine.config.yaml_text import read_yaml
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.sweep.grid import MOST_RUNS
from fastecb.engine.sweep.names import is_foreign, name_with, task_name

# In format 1 every method had these keys.
_COMMON_KEYS = pydantic.TypeAdapter(MethodConfig)


def present_name(output: Path, name: str, config: Config, axes: Mapping[str, list[Any]]) -> str:
    """`name`, unless format 1 left this run under others: then that of the copy that got furthest."""
    if not (output / task_name(config)).is_dir():
        return name
    names = dict.fromkeys([name, *itertools.islice(_format_1_names(config, axes), MOST_RUNS)])
    present = [other for other in names if RunFolder(output / other).config_file.is_file()]
    return max(present, key=lambda other: _progress(RunFolder(output / other)), default=name)


def _progress(folder: RunFolder) -> tuple[bool, list[tuple[bool, str]]]:
    newest = folder.checkpoints.paths()[-1:]
    return folder.result_file.exists(), [(path.name.startswith("adapt"), path.name) for path in newest]


def as_begun(config: Config, folder: RunFolder) -> Config:
    """A run that format 1 only planned must still train as its finished neighbours did."""
    if not folder.config_file.is_file():
        return config
    stored = folder.config()
    is_format_1 = read_yaml(folder.config_file, stored=True)["format"] == 1
    return inheriting(config, stored) if is_format_1 or folder.has_work() else config


def _format_1_names(config: Config, axes: Mapping[str, Sequence[Any]]) -> Iterator[str]:
    """Format 1 trained a run once for each value of another method's keys, and named those too."""
    foreign = {
        axis: _format_1_values(axis, values) for axis, values in axes.items() if is_foreign(axis, config)
    }
    for values in itertools.product(*foreign.values()):
        yield name_with(config, axes, dict(zip(foreign, values, strict=True)), ())


def _format_1_values(axis: str, values: Iterable[Any]) -> list[Any]:
    leaf, converted = axis.removeprefix("method."), []
    for value in values:
        with suppress(AttributeError, pydantic.ValidationError):  # format 1 had no such key or value
            converted.append(getattr(_COMMON_KEYS.validate_python({leaf: value}), leaf))
    return converted
