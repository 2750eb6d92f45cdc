"""What a run that has taken its steps puts in `result.json`."""

import statistics
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.engine.config.schema import PHASES
from fastecb.engine.evaluation.scoring import Scores, judge, scored_branches
from fastecb.engine.evaluation.verdict import verdict
from fastecb.engine.execution.active_learning import asked_rows
from fastecb.engine.execution.declarations import is_of_base_module
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.environment import hardware, versions
from fastecb.engine.runs.own_split import domains_digest
from fastecb.engine.runs.storage import DamagedFile, Tensors

if TYPE_CHECKING:
    from fastecb.engine.training.loop import Loop

BRANCHES = ("cnn", "vit")


class _Marked(NamedTuple):
    """Some images' labels, and by branch whether it got each right."""

    labels: np.ndarray
    right: dict[str, np.ndarray]

    @classmethod
    def of(cls, loop: "Loop", images: ImageSet) -> "_Marked":
        branches = scored_branches(loop.learner, loop.deployed, loop.progress.phase)
        if not len(images) or images.labels is None:
            return cls(np.empty(0, np.int64), dict.fromkeys(branches, np.empty(0, bool)))
        with loop.learner.evaluating():
            found = judge(branches, loop.backend, images, loop.world)
        return cls(images.labels, {name: rows[:, 0].numpy() for name, rows in found.items()})

    def joined(self, other: "_Marked") -> "_Marked":
        right = {name: np.concatenate([own, other.right[name]]) for name, own in self.right.items()}
        return _Marked(np.concatenate([self.labels, other.labels]), right)

    def accuracies(self) -> Scores:
        found = {name: 100 * int(own.sum()) / len(own) for name, own in self.right.items() if len(own)}
        return {name: found.get(name) for name in BRANCHES}

    def class_mean(self) -> float | None:
        """The CNN's accuracy on each class that has images, averaged."""
        each = [self.right["cnn"][self.labels == label].mean() for label in np.unique(self.labels)]
        return 100 * statistics.fmean(each) if each else None


def snapshot(loop: "Loop") -> dict[str, Any]:
    """Test accuracy, which is only ever reported, and validation accuracy."""
    splits = loop.splits
    test, validation = _Marked.of(loop, splits.test), _Marked.of(loop, splits.validation)
    rest = splits.whole_test.without(splits.test)
    # In the field's lists the rest is the validation set, which need not be scored again.
    whole = test.joined(validation if rest.holds_same(splits.validation) else _Marked.of(loop, rest))
    return {
        "step": loop.progress.step,
        **test.accuracies(),
        "whole_test": whole.accuracies(),
        "validation": validation.accuracies(),
        "class_mean": {"test": test.class_mean(), "whole_test": whole.class_mean()},
    }


def _rescore_warmup(loop: "Loop") -> None:
    """On today's test images: format 1 scored the whole list, and a method may since have asked for some."""
    progress, learner = loop.progress, loop.learner

    def stored() -> tuple[Tensors, Tensors]:
        with suppress(DamagedFile, FileNotFoundError):
            found = Checkpoint.read(loop.checkpoints.after_warmup)
            return {
                key: value for key, value in found.state.items() if is_of_base_module(key)
            }, found.supervised
        return {}, {}

    weights = dict(zip(("warmup", "supervised"), loop.world.from_first(stored), strict=True))
    if progress.selected.get("step") == 0:
        weights["supervised" if progress.selected.get("supervised") else "warmup"] = loop.choice.weights
    present = learner.state(momentum=False)
    for stage, earlier in weights.items():
        if not (scores := getattr(progress, stage)):
            continue
        if earlier or not progress.step:
            learner.load(earlier)
            scores = snapshot(loop) | {"step": 0}
            learner.load(present)
        else:
            whole = dict.fromkeys(BRANCHES) if loop.asked else {name: scores[name] for name in BRANCHES}
            if len(loop.splits.test) != len(loop.splits.listing.test):
                scores = scores | dict.fromkeys(BRANCHES)
            scores = {key: value for key, value in scores.items() if key != "class_mean"} | {
                "whole_test": whole
            }
        setattr(progress, stage, scores)


def conclude(loop: "Loop") -> dict[str, Any]:
    """The result. Leaves the learner holding the selected weights."""
    progress, learner, world = loop.progress, loop.learner, loop.world
    if "whole_test" not in progress.warmup or loop.asked:
        _rescore_warmup(loop)
    last = snapshot(loop) if progress.step else progress.warmup
    selected, step = last, progress.selected.get("step", progress.step)
    if progress.selected.get("supervised"):
        learner.load(loop.choice.weights)
        selected = progress.supervised
    elif step != progress.step:
        learner.load(loop.choice.weights)
        selected = snapshot(loop) | {"step": step} if step else progress.warmup
    judged = verdict(loop)
    loop.count_time()
    result = {"warmup": progress.warmup, "last": last, "selected": selected, "tested_on": "held_out"}
    result |= {name: kept for name in ("supervised", "head_start") if (kept := getattr(progress, name))}
    if progress.oracle:
        at_start = {"step": 0, **progress.warmup["whole_test"]}
        result["oracle"] = max(progress.oracle, at_start, key=lambda scores: scores["cnn"])
    seconds = progress.seconds
    timings = {
        f"{p}_step_ms": statistics.median(progress.step_ms[p]) if p in progress.step_ms else None
        for p in PHASES
    }
    return (
        result
        | loop.record()
        | {
            "verdict": judged,
            "settings": progress.settings,
            "data": _data(loop),
            "timings": timings
            | {
                "data_wait_share": seconds["data_wait"] / ((seconds["data_wait"] + seconds["steps"]) or 1),
                "total_seconds": seconds["total"],
            },
            "hardware": hardware(world.device) | {"ranks": world.size},
            "versions": versions(),
            "warnings": progress.warnings,
        }
    )


def _data(loop: "Loop") -> dict[str, Any]:
    progress, splits = loop.progress, loop.splits
    sets = ("source", "labeled_target", "unlabeled", "validation", "test", "whole_test")
    return {
        "fingerprint": progress.fingerprint,
        "digests": progress.digests | {"domains": domains_digest(splits)},
        "began_in_format_1": progress.began_in_format_1,
        "classes": len(splits.classes),
        **{name: len(getattr(splits, name)) for name in sets},
        "listed_test": len(splits.listing.test),
        "left_out": list(splits.notes),
    } | ({"asked": _asked_names(loop)} if loop.asked else {})


def _asked_names(loop: "Loop") -> list[str]:
    rows = asked_rows(loop.learner).tolist()
    return [loop.backend.splits.listing.unlabeled[row].name for row in rows]
