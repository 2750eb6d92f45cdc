"""The folder of each of a sweep's runs. It depends on that run alone, so a grid can gain values."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from fastecb.engine.config.schema import Config, walk

LONGEST_NAME = 200


def is_foreign(axis: str, config: Config) -> bool:
    """Whether it is a key of some other method."""
    section, _, leaf = axis.partition(".")
    return section == "method" and leaf != "name" and leaf not in config.method.settings


def folder_name(config: Config, axes: Iterable[str], *prefix: str) -> str:
    return name_with(config, [axis for axis in axes if not is_foreign(axis, config)], {}, prefix)


def task_name(config: Config) -> str:
    return _shortened(f"{_joined(config.data.sources)}-to-{_quoted(config.data.target)}")


def name_with(config: Config, axes: Iterable[str], more: Mapping[str, Any], prefix: Sequence[str]) -> str:
    values = {name: value for name, _, value in walk(config)} | dict(more)
    parts = list(prefix)
    for axis in axes:
        table, _, leaf = axis.rpartition(".")
        if axis not in values:
            text = _quoted(values[table][leaf])
        else:
            text = _joined(values[axis]) if isinstance(values[axis], list) else _quoted(values[axis])
        parts.append(f"{_quoted(leaf)}={text}")
    return f"{task_name(config)}/{_shortened(','.join(parts) or 'run')}"


def _joined(values: Iterable[Any]) -> str:
    return "+".join(map(_quoted, values))


def _quoted(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return quote(text, safe="", errors="surrogateescape")


def _shortened(name: str) -> str:
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[:LONGEST_NAME]}~{hashlib.sha256(name.encode()).hexdigest()[:12]}"
