"""A file of measurements, which a later command goes on from only on the same code and kind of machine."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fastecb import data_pipeline, engine, kernels
from fastecb.data_pipeline.atomic import write_text
from fastecb.engine.runs.environment import hardware, processor, versions

# Leaves a ten-minute command the time to start, and to print what it has.
MINUTES = 9.0


def origin(device: torch.device, *folders: Path) -> dict[str, Any]:
    """What the figures depend on. `folders` hold measuring code that is not in the package."""
    packages = [Path(package.__path__[0]) for package in (engine, kernels, data_pipeline)]
    digest = hashlib.sha256()
    for folder in (*packages, *folders):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    host = {"host": processor()["device"]} if device.type == "cuda" else {}  # it makes the launches
    return {"hardware": hardware(device) | host, "versions": versions(), "code": digest.hexdigest()[:16]}


def read_results(path: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    """The file's, if it has all of `wanted`, and else a new start."""
    with suppress(FileNotFoundError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict) and wanted.items() <= found.items():
            return found
    return dict(wanted)


def write_results(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(results, indent=1) + "\n")
