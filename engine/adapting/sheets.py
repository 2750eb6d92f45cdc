"""The sheet of images to label: written from a run, and taken back into a new one."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.datasets.sheet import read_sheet
from fastecb.data_pipeline.datasets.splits import ImageSet, Splits
from fastecb.data_pipeline.datasets.text import encoded
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, with_values
from fastecb.engine.distributed.passes import read_all
from fastecb.engine.distributed.world import World, choose_device
from fastecb.engine.execution.feeding import open_task_backend
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.own_split import load_own_task, recorded_backend
from fastecb.engine.runs.storage import read_tensors
from fastecb.engine.runs.task import list_task
from fastecb.engine.teacher.suggestions import worth_labeling
from fastecb.engine.text_formats import as_csv

SUGGESTED = "to-label.csv"


def suggest(run: Path, count: int, out: Path | None, observer: Observer) -> Path:
    """Write the `count` unlabelled images most worth labelling, and return where."""
    folder = RunFolder(run)
    config, out = folder.config(), out or folder.path / SUGGESTED
    if out.exists():
        raise InputError(f"{out} exists, and may hold your labels: move it, or name another file.")
    splits = load_own_task(folder, config, observer.track)
    labeled = set(splits.labeled_target.paths)
    rows = torch.tensor([row for row, path in enumerate(splits.unlabeled.paths) if path not in labeled])
    if not 1 <= count <= len(rows):
        raise InputError(f"Cannot suggest {count} images: {folder.path} has {len(rows)} unlabelled ones.")
    features, guesses = _target_as_seen(folder, config, splits, observer)
    shots = len(splits.labeled_target)
    chosen = rows[worth_labeling(features[:shots], features[shots + rows], count)].tolist()
    lines = [(str(splits.unlabeled.paths[row]), "", splits.classes[guesses[shots + row]]) for row in chosen]
    _write(out, as_csv(("image", "label", "guess"), lines).encode("utf-8-sig", "surrogateescape"))
    return out


def _target_as_seen(
    folder: RunFolder, config: Config, splits: Splits, observer: Observer
) -> tuple[torch.Tensor, list[int]]:
    """The features and classes of the shots and then the unlabelled images: the teacher's, or the CNN's."""
    if folder.teacher_file.exists():
        stored, rows = read_tensors(folder.teacher_file)[0], slice(len(splits.source), None)
        return stored["features"][rows], stored["labels"][rows].argmax(1).tolist()
    world = World(choose_device(config.runtime.device))
    model = DeployedModel(folder.path).to(world.device, torch.float32)
    backend = open_task_backend(config, splits, world, torch.float32, observer, recorded_backend(folder))
    images = ImageSet(splits.labeled_target.paths + splits.unlabeled.paths, None)
    features = read_all(model.cnn, backend, images, world)
    return features.cpu(), model.cnn_head(features).argmax(1).tolist()


def collect_labels(sheets: Sequence[Path], config: Config) -> bytes:
    """One table of all their labels, where a later sheet corrects an earlier. Empty with no sheets."""
    if not sheets:
        return b""
    splits = list_task(with_values(config, {"data.labels": None}))
    labels = {
        entry.name: splits.classes[entry.label]
        for sheet in sheets
        for entry in read_sheet(sheet, splits.listing, splits.locator)
    }
    # So that a spreadsheet takes no name for a formula, and the table still moves with data.root.
    rows = [(name if name.startswith("/") else f"./{name}", label) for name, label in sorted(labels.items())]
    return encoded(as_csv(("image", "label"), rows))


def store_labels(table: bytes, folder: RunFolder) -> Path:
    """The run keeps its own copy, so that the user's sheet may change or go."""
    path = folder.labels_file.absolute()
    if path.is_file() and path.read_bytes() == table:
        return path
    is_own = folder.config_file.exists() and folder.config().data.labels == str(path)
    if folder.has_work() and (path.exists() or not is_own):
        raise InputError(f"{folder.path} holds a run with other labels. Choose another output.")
    if path.exists() and not is_own:
        raise InputError(f"{path} would be overwritten: move it, or choose another output.")
    _write(path, table)
    return path


def _write(path: Path, content: bytes) -> None:
    with replacing(path, advice="Name another place.") as scratch:
        scratch.write_bytes(content)
