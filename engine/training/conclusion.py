"""What a run that has taken its steps puts in `result.json`."""

import statistics
import time
from contextlib import suppress
from typing import Any, cast

from fastecb.engine.evaluation.scoring import Evaluator
from fastecb.engine.evaluation.selector import Selector
from fastecb.engine.evaluation.verdict import verdict
from fastecb.engine.execution.active_learning import asked_rows
from fastecb.engine.execution.declarations import is_of_base_module
from fastecb.engine.runs.checkpoints import Checkpoint, Checkpoints
from fastecb.engine.runs.environment import hardware, versions
from fastecb.engine.runs.own_split import domains_digest
from fastecb.engine.runs.records import Accuracies, Oracle, Progress, Result, Snapshot, StageResult
from fastecb.engine.runs.storage import DamagedFile, Tensors

UNKNOWN: Accuracies = {"cnn": None, "vit": None}


def conclude(
    progress: Progress,
    evaluator: Evaluator,
    selector: Selector,
    checkpoints: Checkpoints,
    captured: dict[str, bool],
) -> Result:
    """Leaves the learner holding the selected weights. `captured` tells which stages ran as a CUDA graph."""
    began, learner = time.perf_counter(), evaluator.learner
    *_, before, final = stages = list(learner.stages.values())
    figures = cast(dict[str, Snapshot], dict(progress.ended))
    if progress.figures_are_stale or evaluator.asked:
        figures |= _rescored(figures, progress, evaluator, selector, checkpoints)
    start = figures[before.recorded_as]
    figures[final.recorded_as] = last = evaluator.snapshot(final, progress.step) if progress.step else start
    selected = figures[selector.stage]
    if not selector.is_present:
        learner.load(selector.weights)
        if progress.selected_step:
            selected = evaluator.snapshot(final, progress.selected_step)
    judged, seconds = verdict(evaluator, selector, progress.target_scores), progress.seconds
    step_ms = {stage.name: progress.step_ms.get(stage.name) for stage in stages}
    result: Result = {
        "stages": [
            StageResult(
                name=s.recorded_as,
                title=s.title,
                steps=s.steps,
                scores=figures[s.recorded_as],
                details=s.details,
            )
            for s in stages
        ],
        "warmup": figures[stages[0].recorded_as],
        "last": last,
        "selected": selected,
        "tested_on": "held_out",
        "selection": selector.criterion if progress.selected else "last step",
        "selected_stage": selector.stage,
        "deployed": learner.method.deployed,
        "fast_paths": learner.fast_paths() | {"cuda_graph": captured, "backend": progress.backend},
        "step_check": progress.step_check,
        "tuning": progress.tuning,
        "verdict": judged,
        "settings": progress.settings,
        "data": _data(progress, evaluator),
        "timings": {f"{name}_step_ms": statistics.median(ms) if ms else None for name, ms in step_ms.items()}
        | {
            "data_wait_share": seconds["data_wait"] / ((seconds["data_wait"] + seconds["steps"]) or 1),
            "total_seconds": seconds["total"] + time.perf_counter() - began,
        },
        "hardware": hardware(learner.world.device) | {"ranks": learner.world.size},
        "versions": versions(),
        "warnings": progress.warnings,
    }
    if progress.oracle:
        at_start: Oracle = {"step": 0, **start["whole_test"]}
        result["oracle"] = max(progress.oracle, at_start, key=lambda scores: scores["cnn"] or 0)
    return cast(Result, {**result, **{s.recorded_as: s.details for s in stages[1:] if s.details}})


def _rescored(
    figures: dict[str, Snapshot],
    progress: Progress,
    evaluator: Evaluator,
    selector: Selector,
    checkpoints: Checkpoints,
) -> dict[str, Snapshot]:
    """The earlier stages, on the images that the test set now has, as far as their weights are at hand."""
    learner, splits = evaluator.learner, evaluator.splits
    *earlier, _ = learner.stages.values()

    def stored() -> dict[str, Tensors]:
        with suppress(DamagedFile, FileNotFoundError):
            found = Checkpoint.read(checkpoints.after_warmup)
            base = {key: value for key, value in found.state.items() if is_of_base_module(key)}
            return found.stage_ends | {earlier[-1].recorded_as: base}
        return {}

    present, rescored = learner.state(momentum=False), {}
    weights = learner.world.from_first(stored) | ({} if progress.step else {earlier[-1].recorded_as: present})
    if selector.weights:
        weights[selector.stage] = selector.weights
    for stage in earlier:
        old = figures[name := stage.recorded_as]
        if name in weights:
            learner.load(weights[name])
            rescored[name] = evaluator.snapshot(stage)
            learner.load(present)
            continue
        whole = UNKNOWN if evaluator.asked else old["whole_test"]
        test = whole if len(splits.test) == len(splits.listing.test) else UNKNOWN
        rescored[name] = {"step": 0, **test, "whole_test": whole, "validation": old["validation"]}
    return rescored


def _data(progress: Progress, evaluator: Evaluator) -> dict[str, Any]:
    splits = evaluator.splits
    asked = [splits.listing.unlabeled[row].name for row in asked_rows(evaluator.learner)]
    sets = ("source", "labeled_target", "unlabeled", "validation", "test", "whole_test")
    return {
        "fingerprint": progress.fingerprint,
        "digests": progress.digests | {"domains": domains_digest(splits)},
        "began_in_format": progress.began_in_format,
        "classes": len(splits.classes),
        **{name: len(getattr(splits, name)) for name in sets},
        "listed_test": len(splits.listing.test),
        "left_out": list(splits.notes),
    } | ({"asked": asked} if asked else {})
