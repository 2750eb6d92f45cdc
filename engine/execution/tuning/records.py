"""What was chosen for a GPU and shapes, as the cache folder, a checkpoint and `result.json` hold it."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastecb.data_pipeline.atomic import write_text
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.survey import cache_folder
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.tuning.choice import CANDIDATES
from fastecb.engine.runs.environment import hardware, versions
from fastecb.engine.runs.task import as_path

Record = dict[str, Any]


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def subject(learner: Learner) -> Record:
    """The GPU, and all else that a step's time turns on. A learning rate or a seed is no part of it."""
    config, runtime = learner.config, learner.config.runtime
    shapes = _digest(
        [weight.shape for name in learner.branches for weight in learner.modules[name].parameters()],
        (config.data.image_size, config.schedule.batch_size, bool(learner.sizes.labeled_target)),
        (config.method.name, learner.precision, learner.world.size),
        (runtime.lean, runtime.fusion, runtime.streams, runtime.cuda_graph),
        (learner.zero_stage, runtime.batch_norm),
    )
    return {"card": hardware(learner.world.device)["device"], "shapes": shapes}


def serves(record: object, wanted: Record) -> bool:
    return (
        isinstance(record, dict)
        and all(record.get(key) == value for key, value in wanted.items())
        and isinstance(record.get("winners"), list)
        and all(name in CANDIDATES for name in record["winners"])
    )


def cache_file(learner: Learner, stage: str, wanted: Record) -> Path:
    """A new run times again after an upgrade, while a resumed one keeps what it had."""
    folder = cache_folder(as_path(learner.config.data.cache_dir))
    return folder / f"tuning-{_digest(wanted, stage, versions())}.json"


def read_cached(file: Path, wanted: Record) -> Record | None:
    with suppress(OSError, ValueError):
        if serves(record := json.loads(file.read_bytes()), wanted):
            return record
    return None


def write_cached(file: Path, record: Record) -> None:
    with suppress(OSError, InputError):  # a folder that cannot be written only makes each start slower
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, json.dumps(record))
