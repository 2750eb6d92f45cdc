"""Tensor files that know when they are damaged."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.runs.migrations import FORMAT, present_name, upgraded

Tensors = dict[str, torch.Tensor]


class DamagedFile(InputError):
    pass


class ForeignFile(DamagedFile):
    """It may well be whole, but it is of no more use than a damaged one."""


def _checksum(tensors: Tensors, description: str) -> str:
    checksum = zlib.crc32(description.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def write_tensors(path: Path, tensors: Tensors, description: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT} | description)
    with replacing(path, SafetensorError) as scratch:
        save_file(tensors, scratch, {"fastecb": text, "crc32": _checksum(tensors, text)})


def read_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """Tensors and JSON only, so a stranger's file cannot run code."""
    foreign = ForeignFile(f"{path} is not a model or a checkpoint as fastecb writes them")
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        if path.suffix != ".safetensors":
            raise foreign from error
        raise DamagedFile(f"{path} is damaged: {error}") from error
    if not metadata.keys() & {"fastecb", "crc32"}:
        raise foreign
    if metadata.get("crc32") != _checksum(tensors, metadata.get("fastecb", "")):
        raise DamagedFile(f"{path} is damaged: its checksum does not match")
    return {present_name(name): value for name, value in tensors.items()}, _described(metadata, path)


def tensors_if_whole(path: Path) -> Tensors:
    """Empty for a file that is missing or damaged."""
    with suppress(DamagedFile):
        return read_tensors(path)[0] if path.is_file() else {}
    return {}


def read_description(path: Path) -> dict[str, Any]:
    """From the header alone, so a fault in the tensors goes unseen."""
    try:
        return _described(metadata_of(path), path)
    except (SafetensorError, ValueError, LookupError, TypeError) as error:
        raise DamagedFile(f"{path} is damaged: {error}") from error


def stored_checksum(path: Path) -> str:
    return metadata_of(path)["crc32"]


def metadata_of(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def _described(metadata: dict[str, str], path: Path) -> dict[str, Any]:
    description = json.loads(metadata["fastecb"])
    return upgraded("checkpoint" if "fingerprint" in description else "tensors", description, path)


def prefixed(parts: Mapping[str, Tensors]) -> Tensors:
    """One state, from which `within` gives back each prefix's part."""
    return {prefix + key: value for prefix, part in parts.items() for key, value in part.items()}


def within(state: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
