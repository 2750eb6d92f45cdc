"""How accurate `fastecb adapt` is: python -m benchmarks.adaptation --data FOLDER [PART ...]

FOLDER holds office31/ and pacs/. The same command again goes on where it stopped, and prints what is done.
The parts with a budget need an idle machine. Each run is denied a fifth of its target, which is scored apart.
Each finished row is a JSON file in --work. Copy those to another machine, and only the rest is run there.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

import fastecb
from benchmarks import adaptation_criteria as criteria
from benchmarks import adaptation_teacher as teacher
from benchmarks.adaptation_tasks import Task, accuracy, lay_out, unknown_auroc
from fastecb.data_pipeline.atomic import write_text
from fastecb.engine.adapting import budget, costs
from fastecb.engine.adapting.planning import plan_run, work_of
from fastecb.engine.config.schema import with_values
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.task import load_task

Row = dict[str, Any]
Tables = list[list[Row]]
MINUTES, LONG_MINUTES = 10, 90
COMPARED_TASKS = (("webcam", "amazon", 3), ("photo", "sketch", 3), ("printed", "handwritten", 1))
# The share of the steps' time that goes to distillation.
SHARES = {"head start alone": 1.0, "ECB alone": 0.0, "both": 0.5}
# Without distillation, ECB has the optimiser that it was tuned with.
SGD = {
    "rule": "sgd",
    "schedule": "paper",
    "weight_decay": 5e-4,
    "vit_lr": 1e-4,
    "cnn_lr": 1e-3,
    "head_lr": 3e-3,
}
SGD |= {"adapt_lr_scale": 0.3}
DEMO_SEEDS = (11, 12, 13, 14)


def _remembered(file: Path, compute: Callable[[], Any]) -> Any:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, json.dumps(compute(), indent=1))
    return json.loads(file.read_text())


def _plan_with_share(task: Task, folder: RunFolder, minutes: float, share: float) -> None:
    """`adapt`'s own teacher and image size, with the time divided otherwise."""
    config = plan_run(task.source, task.target, {"output": folder.path}, Observer(), minutes=minutes)
    splits, rung = load_task(config), budget.Rung(str(config.model.vit), config.data.image_size)
    trial = with_values(config, budget.Plan(rung, 1, int(bool(share)), 1).settings())
    first = costs.of_stage(trial, splits, "distillation" if share else "warmup")
    found, work = budget.Costs(costs.of_reading(trial) * bool(share), first), work_of(trial, splits)
    left = found.time_for_steps(work, 60 * minutes / budget.OVERHEAD)
    before = share or budget.SUPERVISED_SHARE
    steps = int(before * left / first.step)
    supervised = round(budget.SUPERVISED_SHARE * steps) if share else steps
    adapt_steps = int((1 - before) * left / costs.of_stage(trial, splits, "adapt").step)
    plan = budget.Plan(rung, supervised, steps - supervised, adapt_steps)
    optimizer = {} if share else {f"optimizer.{name}": value for name, value in SGD.items()}
    folder.write_config(with_values(config, plan.settings() | optimizer))


def _timed(
    data: Path, work: Path, source: str, target: str, shots: int, minutes: float, way: str = "adapt"
) -> Row:
    name = f"{source}-to-{target}-{shots}-shots-{minutes}-minutes-{way.replace(' ', '-')}"
    folder = RunFolder(work.absolute() / name)

    def compute() -> Row:
        task = lay_out(data, work, source, target, shots)
        settings = {
            "data.cache_dir": str(folder.path / "cache"),  # so that every run pays for its features
            "augmentation.flip": target != "handwritten",  # as the manual advises for digits
        }
        if way == "adapt":
            run = fastecb.adapt(task.source, task.target, settings, out=folder.path, minutes=minutes)
        else:
            if not folder.has_work():
                _plan_with_share(task, folder, minutes, SHARES[way])
            run = fastecb.train(folder.config_file, settings)
        schedule = folder.config().schedule
        return {
            "task": f"{source} to {target}, {shots} shots",
            "way": way,
            "unlabelled": accuracy(run, task.unlabeled),
            "kept out": accuracy(run, task.kept_out),
            "steps": f"{schedule.warmup_steps} + {schedule.head_start_steps} + {schedule.adapt_steps}",
            "selected": run.result["selected_stage"],
            "precision": run.result["fast_paths"]["precision"],
            "minutes": run.result["timings"]["total_seconds"] / 60,
        }

    return _remembered(work / f"{name}.json", compute)


def development(data: Path, work: Path) -> Tables:
    return [[_timed(data, work, "dslr", "amazon", 3, MINUTES)]]


def ten_minutes(data: Path, work: Path) -> Tables:
    return [[_timed(data, work, "webcam", "amazon", shots, MINUTES) for shots in (3, 0)]]


def ninety_minutes(data: Path, work: Path) -> Tables:
    return [[_timed(data, work, "webcam", "amazon", 3, LONG_MINUTES)]]


def ways(data: Path, work: Path) -> Tables:
    rows = []
    for task in COMPARED_TASKS:
        own = _timed(data, work, *task, MINUTES)
        # A plan with no ECB step is distillation alone, and another run of it would only show the noise.
        same = {"head start alone": own} if own["steps"].endswith("+ 0") else {}
        rows += [(same.get(way) or _timed(data, work, *task, MINUTES, way)) | {"way": way} for way in SHARES]
        rows.append(own)
    return [rows]


def none_of_these(data: Path, work: Path) -> Tables:
    def compute() -> Row:
        task = lay_out(data, work, "webcam", "amazon", 0, unknown=teacher.UNKNOWN_CLASSES)
        folder = work / "none-of-these"
        settings = {"data.cache_dir": str(folder / "cache"), "runtime.precision": "fp32"}
        run = fastecb.adapt(task.source, task.target, settings, out=folder, minutes=MINUTES)
        return {
            "AUROC on the unlabelled, %": unknown_auroc(run, task.unlabeled),
            "AUROC on those kept out, %": unknown_auroc(run, task.kept_out),
        }

    return [[_remembered(work / "none-of-these.json", compute)]]


def teacher_alone(data: Path, work: Path) -> Tables:
    def compute() -> Tables:
        domains = teacher.domains(data, "webcam", "amazon")
        parts = (teacher.uneven_targets, teacher.suggested_labels, teacher.unknown_classes)
        photos = teacher.domains(data, "sketch", "photo")[1]
        return [*(part(*domains) for part in parts), teacher.foreign_photos(*domains, photos)]

    return _remembered(work / "teacher.json", compute)


def selection(data: Path, work: Path) -> Tables:
    return criteria.tables(criteria.traces(data, work))


def demo(data: Path, work: Path) -> Tables:
    def compute(seed: int) -> Row:
        result = fastecb.train(
            "demo", {"runtime.precision": "fp32"}, seed=seed, output=work / f"demo-{seed}"
        ).result
        before, after = result["warmup"]["cnn"], result["selected"]["cnn"]
        assert before is not None and after is not None
        minutes = result["timings"]["total_seconds"] / 60
        return {
            "seed": seed,
            "warm-up": before,
            "selected": after,
            "gain": after - before,
            "minutes": minutes,
        }

    return [[_remembered(work / f"demo-{seed}.json", partial(compute, seed)) for seed in DEMO_SEEDS]]


PARTS = {
    "teacher": teacher_alone,
    "selection": selection,
    "development": development,
    "ten-minutes": ten_minutes,
    "ways": ways,
    "none-of-these": none_of_these,
    "demo": demo,
    "ninety-minutes": ninety_minutes,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default, all: {', '.join(PARTS)}")
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("runs/adaptation"))
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}: choose from {', '.join(PARTS)}")
    for name in options.parts or PARTS:
        for table in PARTS[name](options.data, options.work):
            print(f"\n{name}\n\n{tabulate(table, 'keys', 'github', floatfmt='.1f')}", flush=True)


if __name__ == "__main__":
    main()
