"""`model.in_service`: the model in service is replaced only with one that is no worse."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.datasets.splits import ImageSet, Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config
from fastecb.engine.evaluation.calibration import check_enough
from fastecb.engine.evaluation.comparison import by_labels, without_held_out_labels
from fastecb.engine.evaluation.criteria import Candidate, Outputs, coverage
from fastecb.engine.evaluation.scoring import Marks, snapshot_of
from fastecb.engine.evaluation.selector import sample_of
from fastecb.engine.evaluation.verdict import predictions_in_brief
from fastecb.engine.inference.assessing import rule_for
from fastecb.engine.inference.labelled import Labelled, audited
from fastecb.engine.inference.predict import Predictor
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder, model_file_of
from fastecb.engine.runs.lineage import seen_by
from fastecb.engine.runs.records import Comparison, Result
from fastecb.engine.runs.rule import write_rule

MOST_COMPARED = 256


class Succession:
    """Made before the first step, so that what would stop it at the end stops it now."""

    def __init__(
        self, folder: RunFolder, config: Config, splits: Splits, learnt: list[int], observer: Observer
    ) -> None:
        self._folder, self._splits, self._observer = folder, splits, observer
        self._device, self._bit_depth = config.runtime.device, config.data.bit_depth
        if not (
            folder.earlier_file.exists() and folder.has_work()
        ):  # Its own run may go before this one ends.
            _copy(model_file_of(config.model.cnn_weights or ""), folder.earlier_file)
        earlier = Predictor(folder.earlier_file, "cpu")
        self._has_same_classes = earlier.classes == splits.classes
        self._request = earlier.rule.request if earlier.rule else None
        audit = audited(folder, config.data, splits.classes, observer)
        self._audit = audit.where(~np.isin(audit.digests, learnt))
        if self._request:
            try:
                if gone := {*self._request["cost"], *self._request["recall"]} - {*splits.classes}:
                    raise InputError(f"The source no longer has the class {min(gone)}.")
                check_enough(self._audit.labels, splits.classes, self._request)
            except InputError as error:
                raise InputError(
                    f"The model in service is calibrated, and its successor could not be. {error} Give an "
                    "audit's sheet with --labels, or do without with model.in_service=false."
                ) from error

    def settle(self, result: Result) -> None:
        """The retrained model is in its own file. This puts the better one in place, and amends `result`."""
        folder, audit = self._folder, self._audit
        earlier, retrained = models = [
            Predictor(file, self._device, self._bit_depth)
            for file in (folder.earlier_file, folder.retrained_file)
        ]
        self._observer.note("Comparing it with the model that it started from.")
        if self._request:
            write_rule(
                retrained.path, rule_for(retrained.read(audit.paths), audit, retrained.classes, self._request)
            )
        result["comparison"] = comparison = self._compared(models)
        if comparison["delivered"] == "retrained":
            folder.retrained_file.replace(folder.model_file)
        else:
            _copy(folder.earlier_file, folder.model_file)
            self._describe(earlier, result)

    def _compared(self, models: list[Predictor]) -> Comparison:
        splits, audit = self._splits, self._audit
        if not self._has_same_classes:
            return Comparison(
                by="nothing", measure="", images=0, earlier=None, retrained=None, delivered="retrained"
            )
        if audit.paths:
            decisions = [self._decisions(model, audit) for model in models]
            by = "audit" if audit.sample == "audit" else "held-out"
            return by_labels(by, audit.labels, decisions, splits.classes, self._request)
        if (validation := splits.validation).paths:
            assert validation.labels is not None
            decisions = [model.decisions(validation.paths) for model in models]
            return by_labels("validation", validation.labels, decisions, splits.classes, None)
        # Those that both have learnt count apart too, or wrong new labels would hide what they have undone.
        shots = splits.labeled_target
        old = shots.take(np.flatnonzero(np.isin(splits.digests(shots), seen_by(models[0].path)["learnt"])))
        learnt = {
            "earlier labelled": _some(old),
            "labelled target": _some(shots),
            "source": _some(splits.source),
        }
        marks = {
            name: [_marks(model, images).right for model in models]
            for name, images in learnt.items()
            if images
        }
        sample = sample_of(splits.unlabeled, len(splits.classes))
        return without_held_out_labels(
            marks, [model.read(sample.paths).logits.argmax(1).numpy() for model in models]
        )

    def _decisions(self, model: Predictor, audit: Labelled) -> np.ndarray:
        """Under a rule, each gets one fitted to these same labels, so that neither has the advantage."""
        reading = model.read(audit.paths)
        if not self._request:
            return reading.logits.argmax(1).numpy()
        return rule_for(reading, audit, model.classes, self._request).apply(*reading[1:])[1].numpy()

    def _describe(self, earlier: Predictor, result: Result) -> None:
        splits = self._splits
        result["selected"] = snapshot_of(lambda images: {"cnn": _marks(earlier, images)}, splits, 0)
        paths = self._observer.track(splits.unlabeled.paths, "Predicting", len(splits.unlabeled))
        confidence, predicted = _probabilities(earlier, paths).max(1)
        result["verdict"].update(predictions_in_brief(confidence, predicted, splits))
        result["verdict"]["after"] = _coverage(earlier, sample_of(splits.unlabeled, len(splits.classes)))


def _probabilities(model: Predictor, paths: Iterable[Path]) -> torch.Tensor:
    """Of the weights alone, as every figure of a run is."""
    return model.read(paths).logits.softmax(1)


def _marks(model: Predictor, images: ImageSet) -> Marks:
    if not images:
        return Marks(np.empty(0, bool), np.empty(0))
    confidence, predicted = _probabilities(model, images.paths).max(1)
    return Marks(predicted.numpy() == images.labels, confidence.numpy())


def _coverage(model: Predictor, sample: ImageSet) -> float:
    features, logits, _ = model.read(sample.paths)
    return coverage(Candidate(None, lambda _: Outputs(features, logits.softmax(1))))


def _some(images: ImageSet) -> ImageSet:
    return images.take(np.random.default_rng(0).permutation(len(images))[:MOST_COMPARED])


def _copy(model_file: Path, to: Path) -> None:
    if not model_file.is_file():
        raise InputError(f"model.in_service needs a model as model.cnn_weights, and {model_file} is none.")
    with replacing(to) as scratch:
        shutil.copyfile(model_file, scratch)
