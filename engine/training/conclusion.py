"""What a run that has taken its steps puts in `result.json`."""

import statistics
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.engine.config import PHASES
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.environment import hardware, versions
from fastecb.engine.runs.storage import DamagedFile, Tensors
from fastecb.engine.training.own_split import domains_digest
from fastecb.engine.training.verdict import verdict

if TYPE_CHECKING:
    from fastecb.engine.training.loop import Loop

BRANCHES = ("cnn", "vit")


def snapshot(loop: "Loop") -> dict[str, Any]:
    """Test accuracy, which is only ever reported, and validation accuracy."""
    splits = loop.splits
    test, validation = loop.scores(splits.test), loop.scores(splits.validation)
    rest = splits.whole_test.without(splits.test)
    # In the field's lists the rest is the validation set, which need not be scored again.
    on_rest = validation if rest.holds_same(splits.validation) else loop.scores(rest)
    whole = {name: _pooled((test.get(name), splits.test), (on_rest.get(name), rest)) for name in BRANCHES}
    return {
        "step": loop.progress.step,
        **{name: test.get(name) for name in BRANCHES},
        "whole_test": whole,
        "validation": validation,
    }


def _pooled(*parts: tuple[float | None, ImageSet]) -> float | None:
    scored = [(accuracy, len(images)) for accuracy, images in parts if accuracy is not None]
    right = sum(round(accuracy * count / 100) for accuracy, count in scored)
    return 100 * right / sum(count for _, count in scored) if scored else None


def _rescored_warmup(loop: "Loop") -> dict[str, Any]:
    """Format 1 scored it on the whole list only, and that must not stand beside today's figures."""
    progress, file = loop.progress, loop.checkpoints.after_warmup

    def weights() -> Tensors:
        with suppress(DamagedFile, FileNotFoundError):
            return Checkpoint.read(file).selected_weights
        return {}

    earlier = loop.choice.weights if progress.selected.get("step") == 0 else loop.world.from_first(weights)
    if not earlier and progress.step:
        whole = {name: progress.warmup[name] for name in BRANCHES}
        is_same_set = len(loop.splits.test) == len(loop.splits.listing.test)
        return progress.warmup | ({} if is_same_set else dict.fromkeys(BRANCHES)) | {"whole_test": whole}
    present = loop.learner.state(momentum=False)
    loop.learner.load(earlier)
    scores = snapshot(loop) | {"step": 0}
    loop.learner.load(present)
    return scores


def conclude(loop: "Loop") -> dict[str, Any]:
    """The result. Leaves the learner holding the selected weights."""
    progress, learner, world = loop.progress, loop.learner, loop.world
    if "whole_test" not in progress.warmup:
        progress.warmup = _rescored_warmup(loop)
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
    }
