"""A toy production line. An image's class is in its name, which only the tests read."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from tests.engine.adapting.test_adapt import TINY

PLAN = TINY | {
    "schedule.batch_size": 4,
    "schedule.warmup_steps": 20,
    "schedule.head_start_steps": 2,
    "schedule.adapt_steps": 0,
    "optimizer.cnn_lr": 0.003,
    "runtime.precision": "fp64",  # so that every processor reaches the same toy model
}
CLASSES = ("crack", "sound")


def write_plant(root):
    random = np.random.default_rng(0)
    for domain, count in (("lab", 40), ("week1", 190), ("week2", 60)):
        for number in range(count):
            name = CLASSES[number % 3 > 0]
            # The classes overlap in tint, so that there are mistakes to weigh.
            tint = random.normal(22 if name == "crack" else -22, 20)
            pixels = random.normal(128, 12, (36, 36, 3)) + np.array([tint, 0, -tint])
            folder = root / domain / name if domain == "lab" else root / domain
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{name}-{number}.png")


def class_of(image):
    return Path(image).name.partition("-")[0]


def rows_of(sheet):
    with Path(sheet).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(sheet, rows, columns=None):
    with Path(sheet).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns or rows[0], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return Path(sheet)


def fill(sheet, label=class_of):
    return write_rows(sheet, [row | {"label": label(row["image"])} for row in rows_of(sheet)])


def truth_of(folder):
    rows = [{"image": path.absolute(), "label": class_of(path)} for path in sorted(Path(folder).iterdir())]
    return write_rows(f"{folder}.csv", rows)
