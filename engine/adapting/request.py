"""`plan.json`: what `adapt` was asked for, so that the same command finds the same plan."""

import filecmp
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.runs.folder import RunFolder


def request_of(given: Mapping[str, Any], minutes: float, *files: Path | None) -> str:
    """The same wherever the folders lie."""
    settings = {name: value for name, value in given.items() if name not in ("output", "data.root")}
    request = {"minutes": minutes, "settings": settings, "files": [file and file.name for file in files]}
    return json.dumps(request, default=str, sort_keys=True)


def keeps_its_plan(folder: RunFolder, request: str, minutes: float | None, earlier: Path | None) -> bool:
    """A run that has begun does, and refuses a budget or a starting model that it could only ignore."""
    stored = {}
    with suppress(OSError, ValueError, TypeError):
        stored = dict(json.loads(folder.plan_file.read_bytes()))
    if not (folder.config_file.exists() and folder.has_work()):
        return folder.config_file.exists() and stored == json.loads(request)
    if minutes and stored.get("minutes", minutes) != minutes:
        raise InputError(
            f"{folder.path} was planned for {stored['minutes']} minutes, and has begun. "
            "Leave the budget out to go on with it, or choose another output."
        )
    if earlier:
        files = [earlier, Path(folder.config().model.cnn_weights or "")]
        if not files[1].name or (all(map(Path.is_file, files)) and not filecmp.cmp(files[0], files[1])):
            raise InputError(f"{folder.path} has begun, and not from {earlier}. Choose another output.")
    return True
