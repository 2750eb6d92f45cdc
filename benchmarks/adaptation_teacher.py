"""The teacher alone: on targets that lack classes, have a long tail or unknown ones, and with labels."""

from pathlib import Path
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks.adaptation_tasks import domain_folder
from fastecb.engine.adapting.planning import RECIPE
from fastecb.engine.config.loading import build_config
from fastecb.engine.distributed.world import World, choose_device
from fastecb.engine.execution.feeding import open_task_backend
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.task import load_task
from fastecb.engine.teacher.labeling import label_target
from fastecb.engine.teacher.probe import Labeled
from fastecb.engine.teacher.suggestions import worth_labeling
from fastecb.engine.teacher.teacher import Teacher
from fastecb.engine.teacher.variants import VARIANTS, Task

IMAGE_SIZE, FIRST_CLASSES, TAIL, UNKNOWN_CLASSES = 112, 8, 33, 10
LABELS_PER_CLASS, SEEDS = (1, 3), 5
Rows = list[dict[str, Any]]


def domains(data: Path, source: str, target: str) -> tuple[Labeled, Labeled]:
    """The small teacher's features of both, in float32."""
    task = {"data.root": domain_folder(data, source).parent, "data.source": source, "data.target": target}
    sizes = {"data.shots": 0, "data.image_size": IMAGE_SIZE, "runtime.precision": "fp32"}
    config = build_config(RECIPE, task, sizes)
    splits, world = load_task(config), World(choose_device("auto"))
    backend = open_task_backend(config, splits, world, torch.float32, Observer())
    first, second = (
        Labeled(Teacher.of(config).read(images, backend, world, Observer())[0], torch.tensor(images.labels))
        for images in (splits.source, splits.test)
    )
    return first, second


def _rows(images: Labeled, chosen: Tensor) -> Labeled:
    return Labeled(images.features[chosen], images.labels[chosen])


def _task(source: Labeled, target: Labeled, shots: Tensor | None = None) -> tuple[Task, Tensor]:
    """And the labels of its unlabelled images."""
    is_shot = torch.isin(torch.arange(len(target.labels)), torch.arange(0) if shots is None else shots)
    rest = _rows(target, ~is_shot)
    return Task.of(source, _rows(target, is_shot), rest.features, int(source.labels.max()) + 1), rest.labels


def _accuracy(probabilities: Tensor, labels: Tensor) -> float:
    return 100 * float((probabilities.argmax(1) == labels).double().mean())


def uneven_targets(source: Labeled, target: Labeled) -> Rows:
    labels = target.labels
    draws = torch.rand(len(labels), generator=torch.Generator().manual_seed(0))
    kept = {
        "whole": labels >= 0,
        f"first {FIRST_CLASSES} classes": labels < FIRST_CLASSES,
        f"{TAIL}:1 tail": draws < TAIL ** (-labels / labels.max()),
    }
    rows = []
    for name, chosen in kept.items():
        task, truth = _task(source, _rows(target, chosen))
        each = {variant: _accuracy(label_target(task, variant).probabilities, truth) for variant in VARIANTS}
        found = label_target(task)
        rows.append(
            {"target": name, "images": len(truth), **each, "chosen": found.variant}
            | {"auto": each[found.variant], "left out, %": 100 * float(found.is_far.double().mean())}
        )
    return rows


def suggested_labels(source: Labeled, target: Labeled) -> Rows:
    """Each pair of teachers is scored on the images that neither was given."""
    rows = []
    for count in (per_class * (int(source.labels.max()) + 1) for per_class in LABELS_PER_CLASS):
        scores = torch.zeros(SEEDS, 2)
        for seed in range(SEEDS):
            drawn = torch.randperm(len(target.labels), generator=torch.Generator().manual_seed(seed))[:count]
            picks = (worth_labeling(target.features[:0], target.features, count, seed), drawn)
            numbers = torch.arange(len(target.labels))
            for column, shots in enumerate(picks):
                task, truth = _task(source, target, shots)
                fair = ~torch.isin(numbers[~torch.isin(numbers, shots)], torch.cat(picks))
                scores[seed, column] = _accuracy(label_target(task).probabilities[fair], truth[fair])
        suggested, random = scores.mean(0).tolist()
        wins = f"{int((scores[:, 0] > scores[:, 1]).sum())} of {SEEDS}"
        rows.append({"labels": count, "suggested": suggested, "random": random, "seeds won": wins})
    return rows


def foreign_photos(source: Labeled, target: Labeled, foreign: Labeled) -> Rows:
    """With one of `foreign` for every eight of the target's own."""
    drawn = torch.randperm(len(foreign.labels), generator=torch.Generator().manual_seed(0))
    added = _rows(foreign, drawn[: len(target.labels) // 8])
    task, _ = _task(source, Labeled(*map(torch.cat, zip(target, added, strict=True))))
    own, others = label_target(task).is_far.double().split([len(target.labels), len(added.labels)])
    return [{"foreign left out, %": 100 * float(others.mean()), "own left out, %": 100 * float(own.mean())}]


def unknown_classes(source: Labeled, target: Labeled) -> Rows:
    known = int(source.labels.max()) + 1 - UNKNOWN_CLASSES
    task, truth = _task(_rows(source, source.labels < known), target)
    found, is_unknown = label_target(task), truth >= known
    return [
        {
            "AUROC, %": 100 * float(roc_auc_score(is_unknown, found.open_set_scores)),
            "unknown left out, %": 100 * float(found.is_far[is_unknown].double().mean()),
            "known left out, %": 100 * float(found.is_far[~is_unknown].double().mean()),
        }
    ]
