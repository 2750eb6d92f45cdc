"""From `method.name` to a method's class and its settings, inside the package or outside it."""

import difflib
import hashlib
import importlib
import sys
import typing
from collections.abc import Hashable, Mapping
from dataclasses import Field, asdict, fields
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import MethodChoice
from fastecb.engine.methods import METHODS
from fastecb.engine.methods.base import Method


def find_method(name: str) -> type[Method]:
    """This runs the code that `name` points to, so only a command to train may call it."""
    if name in METHODS:
        return METHODS[name]
    if ":" not in name:
        nearest = difflib.get_close_matches(name.lower(), METHODS, 1, 0)[0]
        raise InputError(
            f"method.name is {name!r}. Did you mean {nearest!r}? The built-in methods are "
            f"{', '.join(METHODS)}, and your own is file.py:Class or package.module:Class."
        )
    found = find_class(name, Method, "method.name")
    if found.adapt is Method.adapt:
        raise InputError(f"method.name: {name} does not define `adapt`.")
    return found


def find_class(name: str, base: type[Any], key: str) -> type[Any]:
    """The subclass of `base` that the setting `key` names as file.py:Class or package.module:Class."""
    place, _, class_name = name.rpartition(":")
    if not place:
        raise InputError(f"{key} is {name!r}, but must be file.py:Class or package.module:Class.")
    module = _run_file(Path(place).expanduser(), key) if place.endswith(".py") else _import(place, key)
    classes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    if class_name not in classes:
        raise InputError(
            f"{key}: {place} has no subclass of {base.__name__} named {class_name!r}. "
            f"It has: {', '.join(classes) or 'none'}."
        )
    return classes[class_name]


def _import(name: str, key: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{key}: cannot import {name} ({error}). Install it, or name its file as file.py:Class."
        ) from error


def _run_file(path: Path, key: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path.absolute()}")
    # Named by its content, so that a file edited between two runs of one process is read again.
    source = path.read_bytes()
    name = f"fastecb_method_{hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up
        module.__file__ = str(path.absolute())
        try:
            exec(compile(source, module.__file__, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def declared_settings(name: str) -> dict[str, Field[Any]]:
    return _declared(typing.cast(Hashable, find_method(name)))


@cache
def _declared(method: Any) -> dict[str, Field[Any]]:
    owner = f"{method.__name__}.Settings"
    try:
        if "__dataclass_fields__" not in vars(method.Settings):
            raise TypeError("it is not decorated with @dataclass")
        yaml.safe_dump(asdict(method.Settings()))
    except (TypeError, yaml.YAMLError) as error:
        raise InputError(
            f"{owner} must be a dataclass whose fields all have defaults that YAML can hold: {error}"
        ) from error
    declared = {field.name: field for field in fields(method.Settings)}
    if "name" in declared:
        raise InputError(f"{owner} cannot have a field `name`, since method.name chooses the method")
    for name, kind in typing.get_type_hints(method.Settings).items():
        if name in declared:
            declared[name].type = kind  # it is text under `from __future__ import annotations`
    return declared


def choose(name: str, given: Mapping[str, Any]) -> MethodChoice:
    """With every setting of that method, and none of another's."""
    own = {key: value for key, value in given.items() if key in declared_settings(name)}
    settings = asdict(find_method(name).Settings(**own))
    if not all(type(value) in (bool, int, float, str) for value in settings.values()):
        settings = yaml.safe_load(yaml.safe_dump(settings, sort_keys=False))  # as a stored config gives them
    return MethodChoice(name, settings)


def create_method(choice: MethodChoice, adapt_steps: int) -> Method:
    kind = find_method(choice.name)
    method = kind(kind.Settings(**choice.settings))
    method.adapt_steps = adapt_steps
    return method
