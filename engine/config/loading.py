"""From a YAML file or preset, and `key=value` overrides, to a validated `Config`."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, replace
from functools import cache, reduce
from importlib import resources
from operator import or_
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import pydantic

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, MethodChoice, walk, with_values
from fastecb.engine.config.yaml_text import check_count, read_value, read_yaml
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.migrations import upgraded

PRESETS = Path(str(resources.files("fastecb.configs")))
SETTINGS = {name: declared for name, declared, _ in walk(Config())}
_TEXT = {name for name, declared in SETTINGS.items() if declared.type in (str, str | None, str | list[str])}
_TABLES = tuple(name for name, _, default in walk(Config()) if isinstance(default, dict))
_SECTIONS = {name.partition(".")[0] for name in SETTINGS if "." in name}
# The settings whose default depends on `optimizer.rule`. The schema has SGD's.
_ADAMW = {
    "optimizer.vit_lr": 5e-5,
    "optimizer.cnn_lr": 4e-4,
    "optimizer.head_lr": 4e-3,
    "optimizer.weight_decay": 0.05,
}
_SGD = {name: SETTINGS[name].default for name in _ADAMW}
# Each of these is read only while another key has that value.
_ONLY_UNDER = {
    "optimizer.beta2": ("optimizer.rule", "adamw"),
    "optimizer.ramp": ("optimizer.schedule", "cosine"),
    "optimizer.lr_gamma": ("optimizer.schedule", "paper"),
    "optimizer.lr_power": ("optimizer.schedule", "paper"),
}


def find_config(name: str | Path, presets: Path = PRESETS) -> Path:
    known = {path.stem: path for path in sorted(presets.glob("*.yaml"))}
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if str(name) in known:
        return known[str(name)]
    raise InputError(f"{name} is neither a file nor a preset. The presets are {', '.join(known)}.")


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Sections become dotted names."""
    for name, value in settings.items():
        dotted = f"{prefix}{name}"
        if dotted not in _SECTIONS:
            yield dotted, value
        elif isinstance(value, Mapping | None):
            yield from flatten(value or {}, f"{dotted}.")
        else:
            raise InputError(
                f"`{dotted}` is a section and needs keys of its own, such as {_nearest(dotted + '.')}"
            )


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for override in overrides:
        name, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise InputError(
                f"Cannot read {override!r}: an override is key=value, such as schedule.batch_size=16"
            )
        if name == "data.source" and text[:1] + text[-1:] == "[]":
            parsed[name] = [part.strip().strip("'\"") for part in text[1:-1].split(",")]
            continue
        # A path or a domain stays as typed, even if YAML would read `007` or `no` as something else.
        parsed[name] = text if name in _TEXT and text != "null" else read_value(text, override)
    return parsed


def _nearest(name: str, known: Collection[str] = SETTINGS) -> str:
    same_leaf = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    return difflib.get_close_matches(name, same_leaf or [*known, *_SECTIONS], 1, 0)[0]


def _checked(name: str, value: Any, known: Mapping[str, Field[Any]] = SETTINGS) -> Any:
    if name not in known:
        raise InputError(f"Unknown key `{name}`. Did you mean `{_nearest(name, known)}`?")
    declared = known[name]
    kinds = _kinds(declared)
    if isinstance(value, bool) and (int in kinds or float in kinds or name == "runtime.zero_stage"):
        raise InputError(f"{name} must be a number, not {value}")
    if int in kinds:
        check_count(name, value)
    if name == "data.source" and isinstance(value, list | tuple):
        value = [_as_text(domain) for domain in value] if len(value) != 1 else value[0]
    try:
        return _validator(declared).validate_python(_as_text(value))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
        if first["type"] in ("greater_than_equal", "less_than_equal", "finite_number"):
            low, high = declared.metadata["low"], declared.metadata["high"]
            allowed = f"from {low} to {high}" if high else f"finite and at least {low}"
            raise InputError(f"{name} is {shown}, but must be {allowed}") from error
        advice = ": put it in quotes" if first["type"] == "string_type" and value is not None else ""
        raise InputError(f"{name} is {shown}. {first['msg']}{advice}") from error


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _kinds(declared: Field[Any]) -> tuple[Any, ...]:
    return get_args(declared.type) if get_origin(declared.type) in (Union, UnionType) else (declared.type,)


@cache
def _validator(declared: Field[Any]) -> pydantic.TypeAdapter[Any]:
    low, high = declared.metadata.get("low"), declared.metadata.get("high")
    ranged: dict[Any, Any] = {
        int: Annotated[int, pydantic.Field(ge=low, le=high)],
        float: Annotated[float, pydantic.Field(ge=low, le=high, allow_inf_nan=False)],
    }
    kinds: Any = (kind if low is None else ranged.get(kind, kind) for kind in _kinds(declared))
    return pydantic.TypeAdapter(reduce(or_, kinds))


def _merged(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for layer in map(dict, map(flatten, layers)):
        rule = flat.get("optimizer.rule", "sgd")
        if layer.get("optimizer.rule", rule) != rule:  # A stored config spells out its own rule's defaults.
            defaults = _ADAMW if rule == "adamw" else _SGD
            flat = {name: value for name, value in flat.items() if (name, value) not in defaults.items()}
        for name, value in layer.items():
            table, _, entry = name.rpartition(".")
            flat |= {table: (flat.get(table) or {}) | {entry: value}} if table in _TABLES else {name: value}
    return _ADAMW | flat if flat.get("optimizer.rule") == "adamw" else flat


def _without_method(flat: Mapping[str, Any]) -> Config:
    values = {name: _checked(name, value) for name, value in flat.items() if not name.startswith("method.")}
    config = with_values(Config(), values)
    for name in ("root", "source", "target"):
        if not getattr(config.data, name):
            raise InputError(f"data.{name} is not set. {SETTINGS[f'data.{name}'].metadata['doc']}.")
    return config


def _registry() -> Any:
    from fastecb.engine.methods import registry  # which loads the models, as reading a stored run must not

    return registry


def _method(layers: Sequence[Mapping[str, Any]], other_methods: Collection[str]) -> MethodChoice:
    given, named = {}, MethodChoice.name
    chosen = _checked("method.name", _merged(layers).get("method.name", named))
    for layer in layers:
        own = {name: value for name, value in flatten(layer) if name.startswith("method.")}
        named = _checked("method.name", own.pop("method.name", named))
        for name, value in own.items():
            owner = next((one for one in (chosen, named, *other_methods) if name in _keys_of(one)), None)
            if not owner and (owners := [one for one in _registry().METHODS if name in _keys_of(one)]):
                raise InputError(
                    f"`{name}` is a key of {', '.join(owners)}, but method.name is {chosen}. Remove it. "
                    f"The keys of {chosen} are: {', '.join(_keys_of(chosen)) or 'none'}."
                )
            given[name.removeprefix("method.")] = _checked(name, value, SETTINGS | _keys_of(owner or chosen))
    return _registry().choose(chosen, given)


def _keys_of(method: str) -> dict[str, Field[Any]]:
    return {f"method.{name}": field for name, field in _registry().declared_settings(method).items()}


def build_config(*layers: Mapping[str, Any], other_methods: Collection[str] = ()) -> Config:
    """Each layer, nested or with dotted names, overrides those before it.

    A method's key must be that method's. Only those of one that a later layer replaces, or of one among
    `other_methods`, are checked and then left out.
    """
    config = replace(_without_method(_merged(layers)), method=_method(layers, other_methods))
    if _registry().find_method(config.method.name).asks_for_labels:
        config = replace(config, data=replace(config.data, active=True))
    if config.data.active and config.data.shots in (0, "all"):
        raise InputError(
            f"data.shots is {config.data.shots}, but with data.active or a method that asks for labels, "
            "it is how many may be asked for per class: give a number from 1."
        )
    return config


def override_stored(config: Config, overrides: Mapping[str, Any]) -> Config:
    """For using a stored run, whose method is neither changed nor imported."""
    return replace(_without_method(_merged([config.to_dict(), overrides])), method=config.method)


def read_settings(path: Path) -> dict[str, Any]:
    """A config file's settings. A run's own config.yaml is brought up to the present format."""
    settings = read_yaml(path)
    counts = Counter(name for name, _ in flatten(settings))  # as a dotted name, and within its section
    if twice := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"{path}: `{twice[0]}` is given twice")
    return upgraded("config", settings, path) if "format" in settings else settings


def load_config(source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Config:
    """`source` is the settings, or a file or preset, whose output defaults to `runs/<its stem>`."""
    layers: list[Mapping[str, Any]]
    if isinstance(source, Mapping):
        layers = [source]
    else:
        path = find_config(source)
        layers = [{"output": f"runs/{path.stem}"}, read_settings(path)]
        # A run's own config means that run, wherever its folder has been moved.
        if path.name == "config.yaml" and "format" in read_yaml(path):
            run = RunFolder(path.parent)
            layers.append(run.own_files(dict(flatten(layers[1])).get("data.labels")))
            layers.append({"output": str(run.path)} if run.has_work() or run.plan_file.exists() else {})
    config = build_config(*layers, overrides or {})
    if not config.output:
        raise InputError("output is empty: name the run folder")
    folder = RunFolder(config.output)
    if not (folder.config_file.is_file() and folder.has_work()):
        _refuse_idle(config, overrides or {})
    elif config.optimizer.rule == "adamw":  # One that began with SGD's defaults goes on with them.
        given = {name for layer in (*layers, overrides or {}) for name, _ in flatten(layer)}
        stored = dict(flatten(folder.config().to_dict()))
        return with_values(config, {k: v for k, v in _SGD.items() if k not in given and stored[k] == v})
    return config


def _refuse_idle(config: Config, overrides: Mapping[str, Any]) -> None:
    values = dict(flatten(config.to_dict()))
    for name in dict(flatten(overrides)).keys() & _ONLY_UNDER.keys():
        key, needed = _ONLY_UNDER[name]
        if values[key] != needed and values[name] != SETTINGS[name].default:
            raise InputError(
                f"{name} has no effect under {key}={values[key]}. Add {key}={needed}, or drop it."
            )
