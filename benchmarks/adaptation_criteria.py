"""Which criterion selects best, over short runs whose target labels are hidden from them."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import fastecb
from benchmarks.adaptation_tasks import Task, lay_out
from fastecb.data_pipeline.atomic import write_text
from fastecb.engine.adapting.planning import RECIPE
from fastecb.engine.evaluation.criteria import CRITERIA, WITHOUT_LABELS, Candidate, Criterion
from fastecb.engine.monitoring.wording import NO_CHANGE
from fastecb.engine.teacher.clusters import entropy

# Fewer than a criterion's sample, so a candidate's rows are all the unlabelled images.
IMAGES = 400
TASKS = {("printed", "handwritten"): 42, ("amazon", "webcam"): 56}
SHORT = {
    "schedule.warmup_steps": 30,
    "schedule.head_start_steps": 60,
    "schedule.batch_size": 8,
    "schedule.selection": "last",
    "runtime.precision": "fp32",
}
_BASELINE = {"schedule.adapt_steps": 40, "schedule.eval_every": 20}
RUNS: dict[str, dict[str, Any]] = {
    "ecb": {"schedule.adapt_steps": 20, "schedule.eval_every": 10},
    "mme": _BASELINE | {"method.name": "mme"},
    "dann": _BASELINE | {"method.name": "dann"},
    "harmful": _BASELINE | {"method.name": "ent", "method.entropy_weight": 5, "optimizer.adapt_lr_scale": 2},
}
VALIDATION_IMAGES, VALIDATION_DRAWS = 30, 200
# A verdict of "about as good" is right within this many points.
MARGIN = 2.0
# For each candidate in turn: whether each image is `right`, and each criterion's score.
Trace = list[dict[str, Any]]


def confidence(candidate: Candidate) -> float:
    return -float(entropy(candidate.cnn.probabilities).mean())


def density(candidate: Candidate) -> float:
    """Soft neighbourhood density (Saito et al., 2021)."""
    rows = F.normalize(candidate.cnn.probabilities)
    return float(entropy((rows @ rows.T).fill_diagonal_(-torch.inf).div(0.05).softmax(1)).mean())


COMPARED: dict[str, Criterion] = {
    name: CRITERIA[name] for name in ("coverage", "clusters", "information", "agreement")
}
COMPARED |= {"confidence": confidence, "density": density}


def _trace(task: Task, folder: Path, settings: dict[str, Any]) -> Trace:
    file, trace = folder.with_suffix(".json"), []
    if file.exists():
        return json.loads(file.read_text())
    classes = sorted(path.name for path in task.source.iterdir())
    truth = torch.tensor([classes.index(name) for name in task.unlabeled.values()])

    def record(candidate: Candidate) -> None:
        right = (candidate.cnn.probabilities.argmax(1) == truth).int().tolist()
        trace.append({"right": right} | {name: score(candidate) for name, score in COMPARED.items()})

    shutil.rmtree(folder, ignore_errors=True)  # a trace must see the run from its start
    data = {"data.root": task.source.parent, "data.source": "source", "data.target": "target"}
    last, CRITERIA["last"] = CRITERIA["last"], record  # which is shown every candidate, and selects none
    try:
        fastecb.train(RECIPE | SHORT | data | settings, output=folder, progress=False)
    finally:
        CRITERIA["last"] = last
    write_text(file, json.dumps(trace))
    return trace


def traces(data: Path, work: Path) -> dict[str, Trace]:
    found = {}
    for (source, target), size in TASKS.items():
        task, folder = (
            lay_out(data, work, source, target, 0, IMAGES),
            work / "criteria" / f"{source}-to-{target}",
        )
        for number, (name, settings) in enumerate(RUNS.items()):
            lender = {"schedule.warmup_from": folder / next(iter(RUNS))} if number else {}
            found[f"{folder.name}, {name}"] = _trace(
                task, folder / name, settings | lender | {"data.image_size": size}
            )
    return found


def _chosen(scores: Any) -> int:
    """A tie goes to the later."""
    return len(scores) - 1 - int(np.argmax(scores[::-1]))


def _delivered(trace: Trace) -> dict[str, float]:
    right = np.array([candidate["right"] for candidate in trace])
    accuracy, random = 100 * right.mean(1), np.random.default_rng(0)
    drawn = (random.choice(right.shape[1], VALIDATION_IMAGES, replace=False) for _ in range(VALIDATION_DRAWS))
    by_validation = np.mean([accuracy[_chosen(right[:, rows].sum(1))] for rows in drawn])
    chosen = {name: accuracy[_chosen([candidate[name] for candidate in trace])] for name in COMPARED}
    stages = {
        "warm-up": accuracy[0],
        "head start": accuracy[1],
        "last": accuracy[-1],
        "oracle": accuracy.max(),
    }
    return stages | chosen | {f"{VALIDATION_IMAGES} labels": by_validation}


def _verdicts(found: dict[str, Trace]) -> dict[str, Any]:
    """For every later candidate against its supervised warm-up. Runs of one task share their distillation."""
    pairs = {
        (
            later[WITHOUT_LABELS] - trace[0][WITHOUT_LABELS],
            100 * (np.mean(later["right"]) - np.mean(trace[0]["right"])),
        )
        for trace in found.values()
        for later in trace[1:]
    }
    right = sum(abs(gain) <= MARGIN if abs(rise) < NO_CHANGE else rise * gain > 0 for rise, gain in pairs)
    return {"verdicts": len(pairs), "right": int(right)}


def tables(found: dict[str, Trace]) -> list[list[dict[str, Any]]]:
    rows = {name: _delivered(trace) for name, trace in found.items()}
    columns = next(iter(rows.values()))
    summary = {"mean": {column: float(np.mean([row[column] for row in rows.values()])) for column in columns}}
    for stage in ("warm-up", "head start"):
        worst = {column: min(row[column] - row[stage] for row in rows.values()) for column in columns}
        summary[f"worst against its {stage}"] = worst
    return [[{"run": name} | row for name, row in (rows | summary).items()], [_verdicts(found)]]
