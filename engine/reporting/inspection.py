"""What a run's CNN makes of its images, after the warm-up and as selected."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from captum.attr import LayerGradCam
from torch import nn

from fastecb.data_pipeline.datasets.splits import ImageSet, Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.evaluation.metrics import Assessment, miss_costs
from fastecb.engine.inference.assessing import assess_decisions, without_calibration
from fastecb.engine.inference.deployed import CropClassifier
from fastecb.engine.inference.labelled import Labelled, audited
from fastecb.engine.inference.predict import Predictor
from fastecb.engine.models.ensemble import as_deployed
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.monitoring.wording import is_rejected
from fastecb.engine.reporting.runs import FinishedRun
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.lineage import seen_by
from fastecb.engine.runs.own_split import load_own_task
from fastecb.engine.runs.rule import decide
from fastecb.engine.runs.storage import Tensors

BEFORE, AFTER = "After warm-up", "Selected"
EMBEDDED_IMAGES = 500
GRAD_CAM_IMAGES, MISTAKES = 8, 16


@dataclass(frozen=True)
class InspectionOptions:
    runs: int
    device: str = "auto"
    root: Path | None = None
    lists: Path | None = None


class Outputs(NamedTuple):
    features: np.ndarray  # Unit vectors, as the class prototypes see them.
    predicted: np.ndarray
    probabilities: np.ndarray

    @property
    def likeliest_known(self) -> np.ndarray:
        """The class that is predicted or, for an answer of unknown, the likeliest."""
        is_class = self.predicted < self.probabilities.shape[1]
        return np.where(is_class, self.predicted, self.probabilities.argmax(1))


class Seen(NamedTuple):
    source: Outputs
    target: Outputs
    # A map from 0 to 1 for each of `Inspection.crops`, of the evidence for the class that is predicted.
    heat: np.ndarray


@dataclass(frozen=True)
class Inspection:
    classes: tuple[str, ...]
    answers: tuple[str, ...]
    target_labels: np.ndarray | None
    # The rows of the target that Grad-CAM shows, and their uint8 crops.
    shown: np.ndarray
    crops: np.ndarray
    stages: dict[str, Seen]
    # Of the selected CNN, where there are labels: its figures, and its surest mistakes' rows and crops.
    assessment: Assessment | None
    mistakes: list[tuple[int, np.ndarray]]


def sample_rows(count: int, most: int) -> np.ndarray:
    """The same rows whatever the model, so that nothing is picked for looking good."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def inspect_run(run: FinishedRun, options: InspectionOptions) -> Inspection:
    predictor = Predictor(run.folder.path, options.device)
    splits = _load_splits(run, options).without_seen(seen_by(predictor.classifier.model.path))
    source = splits.source.take(sample_rows(len(splits.source), EMBEDDED_IMAGES))
    labelled = _labelled(run, splits, predictor)
    unlabeled = splits.unlabeled.take(sample_rows(len(splits.unlabeled), EMBEDDED_IMAGES))
    target = ImageSet(labelled.paths, labelled.labels) if labelled.paths else unlabeled
    classifiers = {AFTER: predictor.classifier}
    if not is_rejected(run.result) and (state := _warmup_weights(run)):
        earlier = Predictor(run.folder.path, options.device).classifier
        earlier.model.load_state_dict(as_deployed(state, ["cnn"] * earlier.model.members))
        earlier.model.rule = None
        classifiers = {BEFORE: earlier} | classifiers

    shown = sample_rows(len(target), GRAD_CAM_IMAGES)
    _, crops = next(predictor.batches(target.take(shown).paths))
    sources, targets = (
        _outputs(predictor, list(classifiers.values()), images) for images in (source, target)
    )
    stages = {
        name: Seen(on_source, on_target, grad_cam(classifier, crops, on_target.likeliest_known[shown]))
        for (name, classifier), on_source, on_target in zip(
            classifiers.items(), sources, targets, strict=True
        )
    }
    assessment, mistakes = None, []
    if labelled.paths:
        assessment = assess_decisions(predictor, labelled, targets[-1].predicted)
        rows = _worst(labelled.labels, targets[-1], predictor)
        mistakes = [(row, next(predictor.batches([target.paths[row]]))[1][0].cpu().numpy()) for row in rows]
    return Inspection(
        splits.classes,
        predictor.answers,
        target.labels,
        shown,
        crops.cpu().numpy(),
        stages,
        assessment,
        mistakes,
    )


def _labelled(run: FinishedRun, splits: Splits, predictor: Predictor) -> Labelled:
    """The test images, or else the audit's. There may be none."""
    test, data = splits.test, replace(run.config.data, root=str(splits.locator.root))
    assert test.labels is not None
    found = Labelled(
        tuple(map(str, test.paths)), test.paths, test.labels, splits.digests(test), "test", "test"
    )
    if not test:
        found = audited(run.folder, data, splits.classes, Observer())
        found = found.where(~np.isin(found.digests, seen_by(predictor.path)["learnt"]))
    return without_calibration(found, predictor.rule, Observer())


def _worst(labels: np.ndarray, outputs: Outputs, predictor: Predictor) -> list[int]:
    """The costliest mistakes, and among those the ones that give the true class least."""
    costs = miss_costs(predictor.classes, predictor.rule.request["cost"] if predictor.rule else {})[labels]
    order = np.lexsort((outputs.probabilities[np.arange(len(labels)), labels], -costs))
    return order[outputs.predicted[order] != labels[order]][:MISTAKES].tolist()


def _warmup_weights(run: FinishedRun) -> Tensors:
    if not run.folder.checkpoints.after_warmup.exists():
        return {}
    stored, (first, *later) = Checkpoint.read(run.folder.checkpoints.after_warmup), run.result["stages"]
    return stored.stage_ends.get(first["name"], {}) if len(later) > 1 else stored.state


def _load_splits(run: FinishedRun, options: InspectionOptions) -> Splits:
    data = run.config.data
    lists = options.lists or data.lists
    data = replace(data, root=str(options.root or data.root), lists=str(lists) if lists else None)
    try:
        return load_own_task(run.folder, replace(run.config, data=data))
    except InputError as error:
        raise InputError(f"{error} If the data has moved, give --data-root and --data-lists.") from error


@torch.no_grad()
def _outputs(predictor: Predictor, classifiers: Sequence[CropClassifier], images: ImageSet) -> list[Outputs]:
    """One for each classifier, with every image decoded once."""
    pieces: list[list[tuple[torch.Tensor, ...]]] = [[] for _ in classifiers]
    for _, crops in predictor.batches(images.paths):
        for classifier, own in zip(classifiers, pieces, strict=True):
            model = classifier.model
            hidden = model.cnn_head.fc1(features := model.cnn(classifier.normalized(crops)))
            distances = model.distances(features) if model.rule else None
            probabilities, predicted = decide(model.rule, model.cnn_head.classify(hidden), distances)
            own.append((F.normalize(hidden).cpu(), predicted.cpu(), probabilities.cpu()))
    return [Outputs(*(torch.cat(column).numpy() for column in zip(*own, strict=True))) for own in pieces]


def grad_cam(classifier: CropClassifier, crops: torch.Tensor, classes: np.ndarray) -> np.ndarray:
    cnn, views = classifier.model.cnn, classifier.normalized(crops).requires_grad_()
    # timm's networks name their stages. Of any other, the last convolution serves.
    if stages := getattr(cnn, "feature_info", None):
        layer = cnn.get_submodule(stages[-1]["module"])
    else:
        layer = [module for module in cnn.modules() if isinstance(module, nn.Conv2d)][-1]
    try:
        maps = LayerGradCam(classifier.model, layer).attribute(
            views, classes.tolist(), relu_attributions=True
        )
        maps = F.interpolate(maps.detach(), crops.shape[1:3], mode="bilinear")[:, 0]
    except (ValueError, AssertionError):  # this "CNN" has tokens, not a feature map
        return np.empty(0)
    return (maps / maps.amax((1, 2), keepdim=True).clamp_min(1e-12)).cpu().numpy()
