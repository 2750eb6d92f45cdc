"""The cost of an exported model's decisions on solar cells, where a missed defect costs ten false alarms."""

import argparse
import csv
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import fastecb
from fastecb.engine.evaluation.metrics import mean_cost, miss_costs
from fastecb.engine.inference.exported import Exported
from fastecb.engine.text_formats import as_csv

COST, TO_LEARN, TO_AUDIT, DRAWS = {"defective_cell": 10}, 40, 100, (1, 2, 3)
# A plan of fixed steps, so that the figures do not depend on the machine's speed.
PLAN = {
    "model.vit": "vit_base_patch14_dinov2.lvd142m",
    "data.image_size": 112,
    "schedule.warmup_steps": 30,
    "schedule.head_start_steps": 170,
    "schedule.adapt_steps": 0,
    "runtime.precision": "fp32",
}
# `coverage` assumes an even mix of classes, and on these cells prefers the warm-up.
RETRAINING = PLAN | {"schedule.selection": "last"}


def labelled(
    run: Path, truth: dict[Path, str], count: int, seed: int, *, audit: bool
) -> tuple[Path, set[Path]]:
    """A sheet, filled in from the data set's own labels, and its images."""
    sheet = run / ("audit.csv" if audit else "to-label.csv")
    if not sheet.exists():
        fastecb.suggest(run, count=count, audit=audit, seed=seed)
    header, *rows = csv.reader(sheet.read_text("utf-8-sig").splitlines())
    sheet.write_text(as_csv(header, [(image, truth[Path(image)], last) for image, _, last in rows]))
    return sheet, {Path(row[0]) for row in rows}


def one_draw(source: Path, target: Path, truth: dict[Path, str], first: Path, seed: int) -> dict[str, Any]:
    start = first.with_name(f"first-{seed}")
    if not start.exists():
        shutil.copytree(first, start)
    sheet, learnt = labelled(start, truth, TO_LEARN, seed, audit=False)
    out = first.with_name(f"draw-{seed}")
    run = fastecb.adapt(source, target, RETRAINING, labels=sheet, from_run=start, out=out, seed=seed).path
    audit, audited = labelled(run, truth, TO_AUDIT, seed, audit=True)
    fastecb.calibrate(run, audit, cost=COST)

    others, predictor = sorted(truth.keys() - learnt - audited), fastecb.load(run)
    labels = np.array([predictor.classes.index(truth[path]) for path in others])
    costs, reading = miss_costs(predictor.classes, COST), predictor.read(others)
    assert predictor.rule
    predicted, exported = (
        predictor.rule.apply(*reading[1:])[1].numpy(),
        Exported(fastecb.export(run)).decisions(others),
    )
    return {
        "draw": seed,
        "reject all": mean_cost(labels, np.full_like(labels, costs.argmax()), costs),
        "likeliest class": mean_cost(labels, reading.logits.argmax(1).numpy(), costs),
        "export": mean_cost(labels, exported, costs),
        "if unknown is rejected": mean_cost(
            labels, np.where(exported == len(costs), costs.argmax(), exported), costs
        ),
        "defects found, %": 100 * (exported == labels)[labels == costs.argmax()].mean(),
        "unknown": int((exported == len(costs)).sum()),
        "differs from predict": int((exported != predicted).sum()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds solar/{mono,poly}/<class>/")
    parser.add_argument("--work", type=Path, default=Path("runs/service"))
    options = parser.parse_args()
    source, target, truth = options.data / "solar" / "mono", options.work.absolute() / "target", {}
    target.mkdir(parents=True, exist_ok=True)
    for path in (options.data / "solar" / "poly").glob("*/*"):
        truth[target / path.name] = path.parent.name
        if not (target / path.name).exists():
            shutil.copy(path, target)
    first = fastecb.adapt(source, target, PLAN, out=options.work / "first").path
    rows = []
    for seed in DRAWS:
        rows.append(one_draw(source, target, truth, first, seed))
        mean = {key: np.mean([row[key] for row in rows]) for key in rows[0]} | {"draw": "mean"}
        print(tabulate([*rows, mean], "keys", "github", floatfmt=".3f"), flush=True)


if __name__ == "__main__":
    main()
