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

__version__ = "0.3.0"
__all__ = ["InputError", "Observer", "Result", "Run", "adapt", "load", "train"]
_ON_FIRST_USE = {
    "InputError": "fastecb.data_pipeline.errors",
    "Observer": "fastecb.engine.monitoring.observers",
    "Result": "fastecb.engine.runs.records",
}


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a path is taken.

    Attributes:
        path: The run folder.
        result: What its `result.json` holds, such as `result["selected"]["cnn"]`.
    """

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
    """Train, or resume, as `fastecb train` does.

    Args:
        config: A YAML file, a preset's name or a dict. A torch or Hugging Face data set may stand in
            `data.source` or `data.target`.
        overrides: Settings by dotted name, as in `{"data.shots": 1}`.
        progress: Whether to show progress bars and messages.
        observers: Told of the run as it goes.
        **settings: Settings by keyword, as in `data={"shots": 1}`.

    Example:
        >>> run = fastecb.train("demo", {"schedule.adapt_steps": 100}, output="runs/short")
        >>> run.result["selected"]["cnn"]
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
    """Plan a run for a time budget and train it, or resume it, as `fastecb adapt` does.

    Args:
        source: The labelled domain: a folder, a table or a data set.
        target: The domain to adapt to, which needs no labels.
        overrides: Settings that the plan must keep. They, `progress`, `observers` and `**settings` are as
            in `train`.
        out: The run folder; by default `runs/<source>-to-<target>`.
        minutes: The budget; by default 15.
        labels: A filled sheet of target labels, as `fastecb suggest` writes.
        from_run: An earlier run, whose networks, labels and CNN encoder this one starts from.

    Example:
        >>> run = fastecb.adapt("studio", "phone", minutes=30)
        >>> run.result["verdict"]["counts"]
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
    """The selected CNN of a run, ready to predict.

    Args:
        run: A run folder, or a `model.safetensors`.
        device: "auto", "cpu" or "cuda".
        bit_depth: The bits that 16-bit images really use; by default, as in training.

    Example:
        >>> for image, label, confidence in fastecb.load("runs/studio-to-phone").predict(["new.jpg"]):
        ...     print(image, label, confidence)
    """
    from fastecb.engine.inference.predict import Predictor

    return Predictor(run, device, bit_depth)


def __getattr__(name: str) -> type:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'fastecb' has no attribute {name!r}")
    return getattr(import_module(_ON_FIRST_USE[name]), name)
