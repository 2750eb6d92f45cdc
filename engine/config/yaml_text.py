"""YAML as people type it, in a config file or after an override's `=`."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from fastecb.data_pipeline.errors import InputError

LARGEST_FILE = 2**20
MOST_VALUES = 20_000
DEEPEST = 32

_FLOAT = "tag:yaml.org,2002:float"
_EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$")
# Ten thousand in much of the world, and ten in the rest.
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
# Where a no-break space, as web pages and word processors leave them, can only mean a space.
_LAYOUT = re.compile(r"^[ \xa0]*(-[ \xa0]+)?([\w.]+:[ \xa0]+)?", re.MULTILINE)


class _BoundedLoader(yaml.SafeLoader):
    """Counts an alias as all that it stands for, since ten nested ones can stand for billions of values."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._values = 0.0
        self._depth = 0
        self._sizes: dict[yaml.Node | None, float] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        self._depth += 1
        if self._depth > DEEPEST:
            raise yaml.MarkedYAMLError(None, None, f"it nests more than {DEEPEST} deep", event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._values += self._sizes.get(node, math.inf)  # one that is still open contains itself
        else:
            self._values += 1 + len(getattr(event, "value", "")) // 100
            self._sizes[node] = self._values - before
        if self._values > MOST_VALUES:
            problem = f"with its aliases written out, it has more than {MOST_VALUES:,} values"
            raise yaml.MarkedYAMLError(None, None, problem, event.start_mark)
        return node


class _MaybeThousands(float):
    """Typed as `10.000`. Only the key that it is given for can tell whether that is in doubt."""


class _Loader(_BoundedLoader):
    """YAML 1.1 reads `1e-4` as text, `032` as 26 and the last of two equal keys. People mean none of that."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self.buffer = _LAYOUT.sub(lambda layout: layout[0].replace("\xa0", " "), self.buffer)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        is_plain = re.fullmatch(r"[-+]?(0|[1-9][0-9_]*)", node.value)
        return self.construct_yaml_int(node) if is_plain else node.value

    def construct_real(self, node: yaml.ScalarNode) -> float | str:
        if ":" in node.value:  # base 60
            return node.value
        value = self.construct_yaml_float(node)
        return _MaybeThousands(value) if _DOTTED_THOUSANDS.fullmatch(node.value) else value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for name, _ in node.value:
            if str(name.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"`{name.value}` is given twice", name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor(_FLOAT, _Loader.construct_real)
_Loader.add_implicit_resolver(_FLOAT, _EXPONENT, None)
_Dumper.add_implicit_resolver(_FLOAT, _EXPONENT, None)
for _dumper in (yaml.SafeDumper, _Dumper):
    _dumper.add_representer(_MaybeThousands, lambda dumper, value: dumper.represent_float(float(value)))


def check_count(name: str, value: object) -> None:
    """Refuse `10.000` for a key that takes whole numbers."""
    text = f"{value:.3f}" if isinstance(value, _MaybeThousands) else value
    if isinstance(text, str) and _DOTTED_THOUSANDS.fullmatch(text.strip()):
        raise InputError(
            f"{name} is {text}, which could be {text.replace('.', '')} or {float(text):g}. "
            "Write a whole number with no separator."
        )


def read_yaml(path: Path, *, stored: bool = False) -> dict[str, Any]:
    """A `stored` file was written by a program, so it means what YAML says."""
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{path} is larger than {LARGEST_FILE // 2**20} MiB, the limit for a config")
    try:
        content = yaml.load(path.read_bytes(), _BoundedLoader if stored else _Loader)
    except (yaml.YAMLError, ValueError) as error:
        where = re.sub(r'in "<(byte|unicode) string>",', "at", str(error))
        raise InputError(f"{path} is not valid YAML: {where}") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold `key: value` lines")
    return content or {}


def read_value(text: str, override: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"Cannot read the value in {override!r}: {error}") from error


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
