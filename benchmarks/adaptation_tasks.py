"""Tasks laid out as a user would have them, with the labels that are to be scored kept elsewhere."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

import fastecb
from fastecb.data_pipeline.atomic import creating_folder
from fastecb.data_pipeline.datasets.digits import digits_folder
from fastecb.data_pipeline.datasets.walking import is_image_name
from fastecb.data_pipeline.images.survey import cache_folder

KEPT_OUT = 5  # One target image in this many.
_DATA_SETS = {
    "amazon": "office31",
    "dslr": "office31",
    "webcam": "office31",
    "photo": "pacs",
    "sketch": "pacs",
}


class Task(NamedTuple):
    source: Path
    target: Path
    # Images by their true class: those that the run has without labels, in its order, and those kept out.
    unlabeled: dict[Path, str]
    kept_out: dict[Path, str]


def domain_folder(data: Path, name: str) -> Path:
    return (
        data.absolute() / _DATA_SETS[name] / name
        if name in _DATA_SETS
        else digits_folder(cache_folder(None)) / name
    )


def _shuffled(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if is_image_name(path.name))
    return [paths[row] for row in np.random.default_rng(0).permutation(len(paths))]


def lay_out(
    data: Path, work: Path, source: str, target: str, shots: int, most: int | None = None, unknown: int = 0
) -> Task:
    """As links under `work`. Each domain is cut to `most` images, and `unknown` classes have no labels."""
    cuts = (f"-{most}" if most else "") + (f"-{unknown}-unknown" if unknown else "")
    folder = work.absolute() / "tasks" / f"{source}-to-{target}-{shots}-shots{cuts}"
    images = _shuffled(domain_folder(data, target))
    kept_out, rest = images[: len(images) // KEPT_OUT], images[len(images) // KEPT_OUT :][:most]
    classes = sorted({path.parent.name for path in images})[: -unknown or None]
    labeled = {path for name in classes for path in [p for p in rest if p.parent.name == name][:shots]}
    known = [path for path in _shuffled(domain_folder(data, source)) if path.parent.name in classes]
    links = {f"source/{path.parent.name}/{path.name}": path for path in known[:most]}
    unlabeled = {}
    for number, path in enumerate(rest):
        name = f"target/{path.parent.name if path in labeled else 'unlabeled'}/{number:06d}{path.suffix}"
        links[name] = path
        if path not in labeled:
            unlabeled[folder / name] = path.parent.name
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with creating_folder(folder) as scratch:
            for name, path in links.items():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).symlink_to(path)
    return Task(folder / "source", folder / "target", unlabeled, {p: p.parent.name for p in kept_out})


def accuracy(run: fastecb.Run, truth: dict[Path, str]) -> float:
    predictions = fastecb.load(run).predict(list(truth))
    return 100 * float(
        np.mean([found[1] == name for found, name in zip(predictions, truth.values(), strict=True)])
    )


def unknown_auroc(run: fastecb.Run, truth: dict[Path, str]) -> float:
    """How well `predict` tells the images whose class the model lacks."""
    model = fastecb.load(run)
    scores = [found.none_of_these for found in model.predict(list(truth), none_of_these=True)]
    return 100 * float(roc_auc_score([name not in model.classes for name in truth.values()], scores))
