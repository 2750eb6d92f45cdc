"""A sweep file: a run's settings, with `base`, `tasks`, `variants` and `grid` beside them."""

import difflib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.loading import (
    PRESETS,
    build_config,
    find_config,
    flatten,
    parse_overrides,
    read_settings,
)
from fastecb.engine.config.schema import Config
from fastecb.engine.config.yaml_text import read_yaml
from fastecb.engine.methods import METHODS
from fastecb.engine.sweep.names import is_foreign

SWEEPS = PRESETS / "sweeps"
MOST_RUNS = 5000
TASK_KEYS = ("data.source", "data.target")
METHOD = "method.name"
_OWN_KEYS = ("base", "tasks", "variants", "grid")
# Not the commas inside a list or a table that is itself a value.
_SEPARATOR = re.compile(r",(?![^\[{]*[\]}])")


@dataclass(frozen=True)
class Grid:
    layers: list[Mapping[str, Any]]
    tasks: list[dict[str, Any]]
    variants: list[dict[str, Any]]
    axes: dict[str, list[Any]]
    # Every method that the sweep names, even one that is overridden: their keys are no mistakes.
    methods: list[str]

    def configs(self) -> Iterator[tuple[Config, list[str]]]:
        """Every point but those that adapt a domain to itself, and the keys that tell it from the others.

        `output` is still the sweep's.
        """
        blocks = [self._blocks(variant) for variant in self.variants]
        count = len(self.tasks) * sum(math.prod(map(len, block)) for own in blocks for block in own)
        if count > MOST_RUNS:
            raise InputError(f"The sweep has {count:,} runs, and the limit is {MOST_RUNS:,}. Split it.")
        points = [
            (variant, point)
            for variant, own in zip(self.variants, blocks, strict=True)
            for point in sorted(point for block in own for point in itertools.product(*block))
        ]
        for task, (variant, point) in itertools.product(self.tasks, points):
            values = {axis: self.axes[axis][i] for axis, i in zip(self.axes, point, strict=True) if i >= 0}
            config = self._config(task, variant, values)
            if config.data.target not in config.data.sources:
                yield config, [key for key in (*variant, *self.axes) if key not in TASK_KEYS]

    def _config(self, *layers: Mapping[str, Any]) -> Config:
        return build_config(*self.layers, *layers, other_methods=self.methods)

    def _blocks(self, variant: Mapping[str, Any]) -> list[list[Sequence[int]]]:
        """For each method, the places that it takes on each axis: only -1 on another method's."""
        first = (
            self.tasks[0]
            | dict(variant)
            | {axis: values[0] for axis, values in self.axes.items() if not axis.startswith("method.")}
        )
        choices = [{METHOD: name} for name in self.axes.get(METHOD, [])] or [{}]
        configs = [self._config(first, choice) for choice in choices]
        for axis, values in self.axes.items():
            if all(is_foreign(axis, config) for config in configs):  # so no run would show a mistake in it
                for value in values:
                    layers = *self.layers, first, choices[0], {axis: value}
                    build_config(*layers, other_methods=[*self.methods, *METHODS])
        return [
            [
                [place] if axis == METHOD else [-1] if is_foreign(axis, config) else range(len(values))
                for axis, values in self.axes.items()
            ]
            for place, config in enumerate(configs)
        ]


def parse_axes(options: Iterable[str]) -> dict[str, list[Any]]:
    """From `key=a,b,c`, with each value read as an override's is."""
    axes = {}
    for option in options:
        name, equals, text = (part.strip() for part in option.partition("="))
        values = _SEPARATOR.split(text)
        if not equals or not all(map(str.strip, values)) or (len(values) == 1 and text.startswith("[")):
            raise InputError(f"Cannot read --grid {option!r}: give a key and its values, such as seed=1,2,3")
        if name in axes:
            raise InputError(f"--grid gives `{name}` twice. Give all of its values once: --grid {name}=a,b,c")
        axes[name] = [parse_overrides([f"{name}={value}"])[name] for value in values]
    return axes


def load_grid(name: str | Path, overrides: Mapping[str, Any], more_axes: Mapping[str, list[Any]]) -> Grid:
    """`name` is a sweep or a run's config, as a file or a preset. An override pins an axis to one value."""
    path = _find(name)
    settings = _read_settings(path)
    base, tasks, listed, grid = (settings.pop(key, None) for key in _OWN_KEYS)
    for key in settings:
        if meant := difflib.get_close_matches(str(key).lower(), _OWN_KEYS, 1, 0.8):
            raise InputError(f"{path}: unknown key `{key}`. Did you mean `{meant[0]}`?")
    written = _axes(grid, path)
    axes = written | dict(more_axes)
    for axis, values in axes.items():
        _check_whole(axis, values)
    if "output" in axes:
        raise InputError("`output` cannot be in the grid: it is the folder that holds all of the runs")
    if tasks is not None and (both := [key for key in TASK_KEYS if key in axes]):
        raise InputError(f"{path} has `tasks`, so the grid cannot vary {both[0]} too")
    axes |= {key: [value] for key, value in overrides.items() if key in axes or key in TASK_KEYS}
    variants = _variants(listed, written, path)
    # A run's config already has `runs/<its stem>` for itself.
    output = f"runs/{path.stem}" if tasks or listed or grid else f"runs/{path.stem}-sweep"
    layers = [_base(base, path), {"output": output}, settings, overrides]
    named = [dict(flatten(layer)).get(METHOD) for layer in (*layers, *variants)]
    named += [*written.get(METHOD, []), *more_axes.get(METHOD, [])]
    methods = list(dict.fromkeys(method for method in named if isinstance(method, str)))
    variants = [{k: v for k, v in own.items() if k not in axes and k not in overrides} for own in variants]
    return Grid(layers, _tasks(tasks, path), variants, axes, methods)


def _check_whole(axis: str, values: list[Any]) -> None:
    """A comma inside a number, as in 10,000 or 0,01, makes two values of it."""
    for before, after in itertools.pairwise(values):
        if isinstance(before, int) and isinstance(after, str) and re.fullmatch(r"0\d+", after):
            raise InputError(
                f"In the grid, `{axis}` has {before},{after}, which could be one number or two. "
                "Write numbers as 10000 or 0.01."
            )


def _find(name: str | Path) -> Path:
    try:
        return find_config(name, SWEEPS)
    except InputError:
        if (PRESETS / f"{name}.yaml").is_file():
            return find_config(name)
        raise


def _read_settings(path: Path) -> dict[str, Any]:
    settings = read_settings(path)
    if "format" in read_yaml(path):  # a run's own config.yaml, whose folder is taken
        settings.pop("output", None)
    return settings


def _base(base: object, path: Path) -> dict[str, Any]:
    if base is None:
        return {}
    if not isinstance(base, str):
        raise InputError(f"{path}: `base` must name a preset or a config file")
    beside = path.parent / base
    return _read_settings(beside if beside.is_file() else find_config(base))


def _tasks(tasks: object, path: Path) -> list[dict[str, Any]]:
    if tasks is None:
        return [{}]
    if not (isinstance(tasks, list) and tasks and all(isinstance(t, list) and len(t) == 2 for t in tasks)):
        raise InputError(f"{path}: `tasks` must list [source, target] pairs, such as [[webcam, amazon]]")
    return [dict(zip(TASK_KEYS, task, strict=True)) for task in tasks]


def _variants(listed: object, axes: Mapping[str, object], path: Path) -> list[dict[str, Any]]:
    if listed is None:
        return [{}]
    if not (isinstance(listed, list) and listed and all(isinstance(own, dict) for own in listed)):
        raise InputError(
            f"{path}: `variants` must list settings, such as [{{method.name: mme}}, {{seed: 2}}]"
        )
    variants = [dict(flatten(own)) for own in listed]
    for key in (key for variant in variants for key in variant):
        if key in axes or key in ("output", *TASK_KEYS):
            place = "the grid varies it" if key in axes else "that is for `tasks` or the sweep itself"
            raise InputError(f"{path}: a variant cannot set `{key}`, as {place}")
    return variants


def _axes(grid: object, path: Path) -> dict[str, list[Any]]:
    if not isinstance(grid, dict | None):
        raise InputError(f"{path}: `grid` must hold `key: [values]` lines")
    axes: dict[str, list[Any]] = {}
    for name, values in flatten(grid or {}):
        if not isinstance(values, list) or not values:
            raise InputError(f"{path}: in the grid, `{name}` needs a list of values, such as [1, 2]")
        if name in axes:
            raise InputError(f"{path}: `{name}` is in the grid twice")
        axes[name] = values
    return axes
