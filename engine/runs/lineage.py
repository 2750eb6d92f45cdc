"""Which labelled images a set of weights has seen, through every run that it descends from."""

from contextlib import suppress
from pathlib import Path

from fastecb.data_pipeline.datasets.splits import Seen, all_seen
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.own_split import recover_record
from fastecb.engine.runs.split_record import SplitRecord
from fastecb.engine.runs.storage import read_description


def seen_by(weights: str | Path, descendants: tuple[Path, ...] = ()) -> Seen:
    """Of a run, its model or a checkpoint. Where the file does not say, the run folder around it does."""
    path, found = Path(weights).expanduser().resolve(), []
    path = RunFolder(path).model_file if path.is_dir() else path
    with suppress(InputError, OSError):
        described = read_description(path)
        if described.get("seen"):
            return all_seen(described["seen"])
        found.append(Seen(learnt=described.get("asked", []), chose=[]))
    folder = RunFolder(path.parent.parent if path.parent.name == "checkpoints" else path.parent)
    if path not in descendants and (found or path == folder.model_file):
        with suppress(InputError):
            config = folder.config()
            found.append(inherited(config, (*descendants, path)))
            sets = (SplitRecord.read(folder.path) or recover_record(folder, config)).sets
            learnt = sets["source"].digests + sets["labeled_target"].digests
            found.append(Seen(learnt=learnt, chose=sets["validation"].digests))
    return all_seen(*found)


def inherited(config: Config, descendants: tuple[Path, ...] = ()) -> Seen:
    """By the weights that a run starts from."""
    files = (config.model.cnn_weights, config.model.vit_weights, config.teacher.weights)
    return all_seen(*(seen_by(file, descendants) for file in files if file))
