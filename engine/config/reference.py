"""Prints docs/configuration.md, which is made from the schema."""

import json
import types
import typing
from dataclasses import Field
from typing import Any, Literal, is_typeddict

from fastecb.engine.config.schema import Config, MethodConfig, walk
from fastecb.engine.methods import METHODS

COMMAND = "python -m fastecb.engine.config.reference > docs/configuration.md"
INTRODUCTION = f"""# Configuration

A run's settings come from a YAML file or a preset, then from `key=value` overrides. Defaults are the paper's.

```sh
fastecb train --config my-task.yaml data.shots=1 schedule.batch_size=16
```

```yaml
output: runs/webcam-amazon
data: {{root: data/office31, source: webcam, target: amazon, shots: 3}}
method: {{name: ecb, tau_cnn: 0.8}}
```

`data.root`, `data.source` and `data.target` are required. `output` defaults to `runs/<the config's name>`.
Relative paths start from the working directory.

**Shapes** names the first phase whose result depends on a key. A run resumes only if all such keys are
unchanged, and runs can share a warm-up if they agree on those that shape it. The rest are free to change.

This page is made from `engine/config/schema.py` by `{COMMAND}`.
"""
METHODS_INTRODUCTION = """## Each method's keys

They shape the adaptation. A run takes only its own method's keys, and refuses another method's.
"Yours" is [a method of your own](methods.md#adding-a-method) that declares no settings."""
_TABLE_HEAD = "\n| Key | Default | Values | {} | Meaning |\n|---|---|---|---|---|"
_TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "`true`, `false`", dict: "mapping"}
_PHASE_NAMES = {"warmup": "warm-up", "adapt": "adaptation", None: ""}


def _literal(value: object) -> str:
    if isinstance(value, list):
        return "all" if value else ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`" if value != "" else ""


def _kinds(kind: Any) -> list[str]:
    origin = typing.get_origin(kind)
    if origin is Literal:
        return [_literal(choice) for choice in typing.get_args(kind)]
    if origin in (typing.Union, types.UnionType):
        return [name for part in typing.get_args(kind) if part is not types.NoneType for name in _kinds(part)]
    if origin is list:
        return [f"a list of {', '.join(_kinds(typing.get_args(kind)[0]))}"]
    return [_TYPE_NAMES[dict if is_typeddict(kind) else origin or kind]]


def _allowed(declared: Field[Any]) -> str:
    low, high = declared.metadata["low"], declared.metadata["high"]
    limits = "" if low is None else f", at least {low}" if high is None else f", {low} to {high}"
    return ", ".join(_kinds(declared.type)) + limits


def _row(name: str, declared: Field[Any], default: Any, remark: str) -> str:
    return (
        f"| `{name}` | {_literal(default)} | {_allowed(declared)} | {remark} | {declared.metadata['doc']} |"
    )


def reference() -> str:
    lines, section = [INTRODUCTION.rstrip()], None
    for name, declared, default in walk(Config()):
        if (own := name.rpartition(".")[0]) != section:
            section = own
            lines += ["", f"## {f'`{own}`' if own else 'The run'}", _TABLE_HEAD.format("Shapes")]
        lines.append(_row(name, declared, default, _PHASE_NAMES[declared.metadata["shapes"]]))
    lines += ["", METHODS_INTRODUCTION, _TABLE_HEAD.format("Method")]
    owners = {f"`{name}`": method.Settings for name, method in METHODS.items()} | {"yours": MethodConfig}
    for owner, settings in owners.items():
        lines += (_row(*setting, owner) for setting in walk(settings(), "method."))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
