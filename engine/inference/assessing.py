"""`fastecb eval` and `fastecb calibrate`: a deployed model beside labelled images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastecb.data_pipeline.datasets.listing import left_out
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.evaluation.calibration import UNKNOWN_SHARE, check_enough, checked_request, fit_rule
from fastecb.engine.evaluation.metrics import Assessment, assess
from fastecb.engine.inference.exported import Exported
from fastecb.engine.inference.labelled import Labelled
from fastecb.engine.inference.predict import Predictor, Reading
from fastecb.engine.inference.scored_images import Scorable, ScoredImages
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import model_file_of
from fastecb.engine.runs.rule import Request, Rule, write_rule


def evaluate(path: Path, images: Any, overrides: Mapping[str, Any], observer: Observer) -> Assessment:
    """`path` is a run, a model file or an export. Without `images`, `overrides` or the run say which."""
    model = _opened(path, overrides, observer)
    scored = ScoredImages(model, images, overrides, observer)
    labelled = without_calibration(scored.labelled, model.rule, observer)
    scored.remember("audit")

    def decisions(images: Labelled) -> np.ndarray:
        return model.decisions(observer.track(images.paths, "Scoring", len(images.paths)))

    found = assess_decisions(model, labelled, decisions(labelled))
    if (chose := scored.chose).paths:
        right = np.trace(found["confusion"]) + (decisions(chose) == chose.labels).sum()
        count = found["images"] + len(chose.paths)
        found["whole_test"] = {"images": count, "accuracy": 100 * int(right) / count}
    return found


def assess_decisions(model: Scorable, labelled: Labelled, decisions: np.ndarray) -> Assessment:
    cost = model.rule.request["cost"] if model.rule else {}
    return assess(
        labelled.labels, decisions, model.classes, model.answers, labelled.domain, labelled.sample, cost
    )


def without_calibration(labelled: Labelled, rule: Rule | None, observer: Observer) -> Labelled:
    """If the rule was fitted to them all, they are kept and marked, so that no interval is claimed."""
    is_fitted = np.isin(labelled.digests, rule.fitted_on if rule else [])
    if is_fitted.all():
        return labelled._replace(sample="calibration")
    names = list(map(str, labelled.where(is_fitted).paths))
    for note in left_out("images that the model was calibrated on", names):
        observer.note(note)
    return labelled.where(~is_fitted)


def calibrate(
    path: Path,
    images: Any,
    overrides: Mapping[str, Any],
    observer: Observer,
    *,
    cost: Mapping[str, float],
    recall: Mapping[str, float],
    unknown: float | None,
) -> Assessment:
    """Store a rule in the model, and return how it does on the images that it was fitted to."""
    predictor = _calibratable(path, overrides, observer)
    unknown = UNKNOWN_SHARE if unknown is None else unknown
    request = checked_request(predictor.classes, cost, recall, unknown)
    scored = ScoredImages(predictor, images, overrides, observer, audit_first=True)
    labelled = scored.labelled
    if labelled.sample == "suggested":
        raise InputError(
            "`suggest` chose these images to learn from, so they are no random sample and would skew the "
            "probabilities. Label a sheet from `fastecb suggest --audit`."
        )
    check_enough(labelled.labels, predictor.classes, request)
    reading = predictor.read(observer.track(labelled.paths, "Reading", len(labelled.paths)))
    rule = rule_for(reading, labelled, predictor.classes, request)
    if unknown and rule.farthest is None:
        observer.warn(f"{predictor.path} holds no examples of its classes, so it will never answer unknown.")
    scored.remember("calibration")
    write_rule(predictor.path.resolve(), rule)
    predictor.classifier.model.rule = rule
    decisions = rule.apply(reading.logits, reading.distances)[1].numpy()
    return assess_decisions(predictor, labelled._replace(sample="calibration"), decisions)


def remove_rule(path: Path) -> None:
    write_rule(_calibratable(path, {"runtime.device": "cpu"}, Observer()).path.resolve(), None)


def rule_for(reading: Reading, labelled: Labelled, classes: tuple[str, ...], request: Request) -> Rule:
    distances = None if reading.distances is None else reading.distances.numpy()
    return fit_rule(
        reading.logits.numpy(), distances, labelled.labels, classes, request, labelled.digests.tolist()
    )


def _opened(path: Path, overrides: Mapping[str, Any], observer: Observer) -> Predictor | Exported:
    if (file := model_file_of(path)).suffix.lower() == ".onnx":
        return Exported(file)
    device, bit_depth = overrides.get("runtime.device", "auto"), overrides.get("data.bit_depth")
    return Predictor(file, device, bit_depth, observer.warn)


def _calibratable(path: Path, overrides: Mapping[str, Any], observer: Observer) -> Predictor:
    if isinstance(model := _opened(path, overrides, observer), Exported):
        raise InputError(f"{path} is an export. Calibrate its run or its model file, and export that again.")
    return model
