"""Fast ECB domain adaptation.

The engine is imported on first use, so that `fastecb.kernels` loads torch and Triton only.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastecb.data_pipeline.errors import InputError
    from fastecb.engine.inference.predict import Predictor
    from fastecb.engine.monitoring.observers import Observer
    from fastecb.engine.runs.records import Result

__version__ = "0.2.0"
__all__ = ["InputError", "Observer", "Result", "Run", "adapt", "load", "train"]
_ON_FIRST_USE = {
    "InputError": "fastecb.data_pipeline.errors",
    "Observer": "fastecb.engine.monitoring.observers",
    "Result": "fastecb.engine.runs.records",
}


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a path is taken."""

    path: Path
    result: "Result" = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    config: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    progress: bool = True,
    observers: Iterable["Observer"] = (),
    **settings: Any,
) -> Run:
    """Train, or resume, as `fastecb train` does. `config` is a YAML file, a preset's name or a dict.

    Override by dotted name, as in `{"data.shots": 1}`, or by keyword, as in `data={"shots": 1}`.
    A torch or Hugging Face data set may stand in `data.source` or `data.target`.
    """
    from fastecb.engine.config.loading import find_config, flatten, load_config, read_settings
    from fastecb.engine.monitoring.console import console_observer
    from fastecb.engine.monitoring.observers import Observer, Observers
    from fastecb.engine.runs.task import store_datasets
    from fastecb.engine.training import run

    given = dict([*flatten(overrides or {}), *flatten(settings)])
    base = config if isinstance(config, Mapping) else read_settings(find_config(config))
    loaded = load_config(config, given | store_datasets(dict(flatten(base)) | given))
    with console_observer() if progress else nullcontext(Observer()) as console:
        result = run.train(loaded, Observers([console, *observers]))
    return Run(Path(loaded.output).expanduser().absolute(), result)


def adapt(
    source: Any,
    target: Any,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    minutes: float | None = None,
    labels: str | os.PathLike[str] | None = None,
    from_run: str | os.PathLike[str] | None = None,
    progress: bool = True,
    observers: Iterable["Observer"] = (),
    **settings: Any,
) -> Run:
    """Plan and train, or resume, as `fastecb adapt` does. A domain is a folder, a table or a data set.

    `minutes` is 15 by default. Settings are overridden as in `train`.
    """
    from fastecb.engine.adapting.planning import plan_run
    from fastecb.engine.config.loading import flatten
    from fastecb.engine.monitoring.console import console_observer
    from fastecb.engine.monitoring.observers import Observer, Observers
    from fastecb.engine.training import run

    given = dict([*flatten(overrides or {}), *flatten(settings)]) | (
        {"output": os.fspath(out)} if out else {}
    )
    sheet, earlier = (Path(path) if path else None for path in (labels, from_run))
    with console_observer() if progress else nullcontext(Observer()) as console:
        observer = Observers([console, *observers])
        config = plan_run(source, target, given, observer, minutes=minutes, labels=sheet, earlier=earlier)
        result = run.train(config, observer)
    return Run(Path(config.output).expanduser().absolute(), result)


def load(run: str | os.PathLike[str], device: str = "auto", bit_depth: int | None = None) -> "Predictor":
    """The selected CNN of a run folder or a `model.safetensors`, on "auto", "cpu" or "cuda"."""
    from fastecb.engine.inference.predict import Predictor

    return Predictor(run, device, bit_depth)


def __getattr__(name: str) -> type:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'fastecb' has no attribute {name!r}")
    return getattr(import_module(_ON_FIRST_USE[name]), name)
