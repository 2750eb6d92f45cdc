"""Fast ECB domain adaptation.

The engine is imported on first use, so that `fastecb.kernels` loads torch and Triton only.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastecb.data_pipeline.errors import InputError
    from fastecb.engine.evaluation.metrics import Assessment
    from fastecb.engine.inference.predict import Predictor
    from fastecb.engine.monitoring.observers import Observer
    from fastecb.engine.runs.records import Result

__version__ = "0.3.0"
__all__ = [
    "Assessment",
    "InputError",
    "Observer",
    "Result",
    "Run",
    "adapt",
    "calibrate",
    "evaluate",
    "export",
    "load",
    "suggest",
    "train",
]
_ON_FIRST_USE = {
    "Assessment": "fastecb.engine.evaluation.metrics",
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
    from fastecb.engine.runs.task import store_datasets
    from fastecb.engine.training import run

    given = dict([*flatten(overrides or {}), *flatten(settings)])
    base = config if isinstance(config, Mapping) else read_settings(find_config(config))
    loaded = load_config(config, given | store_datasets(dict(flatten(base)) | given))
    with _observing(progress, observers) as observer:
        result = run.train(loaded, observer)
    return Run(Path(loaded.output).expanduser().absolute(), result)


def adapt(
    source: Any,
    target: Any,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    minutes: float | None = None,
    labels: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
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
        labels: A filled sheet from `suggest`, or several. An audit's is never trained on.
        from_run: The run or model in service. This one starts from its weights and labels, and delivers it
            again if the new model is worse.

    Example:
        >>> run = fastecb.adapt("studio", "phone", minutes=30)
        >>> run.result["verdict"]["counts"]
    """
    from fastecb.engine.adapting.planning import plan_run
    from fastecb.engine.config.loading import flatten
    from fastecb.engine.training import run

    given = dict([*flatten(overrides or {}), *flatten(settings)]) | (
        {"output": os.fspath(out)} if out else {}
    )
    sheets, earlier = _paths(labels), Path(from_run) if from_run else None
    with _observing(progress, observers) as observer:
        config = plan_run(source, target, given, observer, minutes=minutes, labels=sheets, earlier=earlier)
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


def suggest(
    run: str | os.PathLike[str],
    images: Any = None,
    *,
    count: int,
    audit: bool = False,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Path:
    """Write a sheet of images to label and, beside it, a page to label them on. Returns the sheet's path.

    Args:
        run: A run folder.
        images: A folder, a table or a data set to draw from; by default, the run's target as it is now.
        count: How many images you will label.
        audit: Draw at random, to measure with, and not the images that teach most (active learning).
        out: The sheet; by default, the run's `to-label.csv` or `audit.csv`. It is never overwritten.
        seed: Of the draw.
        progress: Whether to show progress bars and messages.

    Example:
        >>> sheet = fastecb.suggest(run, count=100, audit=True)
    """
    from fastecb.engine.adapting import suggesting

    with _observing(progress) as observer:
        sheet = Path(out) if out else None
        return suggesting.suggest(Path(run), images, count, sheet, observer, audit=audit, seed=seed).sheet


def evaluate(
    model: str | os.PathLike[str],
    images: Any = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    progress: bool = True,
) -> "Assessment":
    """How good a model's decisions are: what `fastecb eval --format json` prints.

    Args:
        model: A run folder, a `model.safetensors` or an ONNX export.
        images: A folder of classes, a table, a filled sheet or a data set. By default, the run's test images
            or else its audit. Those that the model has learnt are left out.
        overrides: `data.*` settings, and `runtime.device`.
        progress: Whether to show progress bars and messages.

    Example:
        >>> found = fastecb.evaluate(run, "audit.csv")
        >>> found["accuracy"], found["interval"], found["classes"]["crack"]["recall"]
    """
    from fastecb.engine.config.loading import flatten
    from fastecb.engine.inference import assessing

    with _observing(progress) as observer:
        return assessing.evaluate(Path(model), images, dict(flatten(overrides or {})), observer)


def calibrate(
    model: str | os.PathLike[str],
    images: Any = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    cost: Mapping[str, float] | None = None,
    recall: Mapping[str, float] | None = None,
    unknown: float = 0.01,
    progress: bool = True,
) -> "Assessment":
    """Store a decision rule in a model, and return how it does on the images that it was fitted to.

    Args:
        model: A run folder or a `model.safetensors`. Its weights do not change.
        images: A random sample of labelled images. They, `overrides` and `progress` are as in `evaluate`.
        cost: Of missing a class, by its name. Any other mistake costs 1.
        recall: In place of costs, the share of one class that must be found.
        unknown: The share of the known classes' images that may be answered as "unknown"; 0 for none.

    Example:
        >>> fastecb.calibrate(run, "audit.csv", cost={"crack": 10})
    """
    from fastecb.engine.config.loading import flatten
    from fastecb.engine.inference import assessing

    given, wanted = dict(flatten(overrides or {})), {"cost": cost or {}, "recall": recall or {}}
    with _observing(progress) as observer:
        return assessing.calibrate(Path(model), images, given, observer, unknown=unknown, **wanted)


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    int8: bool = False,
    images: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
) -> Path:
    """Write a model as ONNX, with its classes, its preprocessing and any rule. Returns the file's path.

    Args:
        model: A run folder or a `model.safetensors`.
        out: The file; by default, `model.onnx` or `model.int8.onnx` beside the model.
        int8: Whether to quantise the CNN to 8 bits.
        images: For `int8`, folders or files to fit it to; by default, the run's target.

    Example:
        >>> onnxruntime.InferenceSession(fastecb.export(run))
    """
    from fastecb.engine.inference import export, sources

    return export.export(Path(model), Path(out) if out else None, int8, _paths(images), sources.log_note)[0]


def _paths(given: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None) -> list[Path]:
    return [Path(one) for one in ([given] if isinstance(given, str | os.PathLike) else given or ()) if one]


@contextmanager
def _observing(progress: bool, observers: Iterable["Observer"] = ()) -> Iterator["Observer"]:
    from fastecb.engine.monitoring.console import console_observer
    from fastecb.engine.monitoring.observers import Observer, Observers

    with console_observer() if progress else nullcontext(Observer()) as console:
        yield Observers([console, *observers])


def __getattr__(name: str) -> type:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'fastecb' has no attribute {name!r}")
    return getattr(import_module(_ON_FIRST_USE[name]), name)
