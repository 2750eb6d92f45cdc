"""Writes `format_2/`: what commit 76963b5 left in a user's folder, and what it would have gone on to reach.

The images are those of `format_1/`. Run it with that commit's fastecb first on the path:

    git worktree add ../released 76963b5 && make -C ../released tree
    PYTHONPATH=../released/build/tree python tests/engine/runs/make_format_2.py
"""

import contextlib
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

import fastecb

FIXTURES = Path(__file__).resolve().parent / "format_2"
EARLIER = FIXTURES.with_name("format_1") / "project"
# Stands for the user's folder in the absolute paths that runs store.
PROJECT = "/project"

HEAD_START = {"schedule.warmup_steps": 2, "schedule.head_start_steps": 3, "schedule.adapt_steps": 3}
ADAMW = {"optimizer.rule": "adamw", "optimizer.schedule": "cosine", "optimizer.ramp": 0.3}
# Spelt out, since AdamW now has other defaults.
ADAMW |= {"optimizer.vit_lr": 1e-4, "optimizer.cnn_lr": 1e-3, "optimizer.head_lr": 1e-2}
ADAMW |= {"optimizer.weight_decay": 5e-4}
DROPOUT = {"model.cnn_kwargs.drop_rate": 0.2}
# Each run's overrides, and where it was stopped.
RUNS = {
    "in_warmup": (HEAD_START | DROPOUT | {"data.shots": 1}, ("warmup", 1)),
    "in_head_start": (HEAD_START | ADAMW | {"data.shots": 0}, ("warmup", 3)),
    "in_adaptation": (HEAD_START | {"data.shots": 1, "method.name": "mme"}, ("adapt", 1)),
    "finished": (HEAD_START | {"data.shots": 0, "schedule.adapt_steps": 0}, None),
}
EXTENSION = {"schedule.adapt_steps": 3}


class Stopper(fastecb.Observer):
    def __init__(self, at):
        self.at = at

    def phase_started(self, phase, step, steps):
        self.phase = phase

    def stepped(self, step):
        if (self.phase, step) == self.at:
            os.kill(os.getpid(), signal.SIGTERM)


def train(name, more=None, stop=None):
    overrides = RUNS[name][0] | (more or {}) | {"output": f"runs/{name}"}
    return fastecb.train("resnet18.yaml", overrides, progress=False, observers=[Stopper(stop)])


def store_runs():
    runs = Path(
        shutil.copytree("runs", FIXTURES / "runs", ignore=shutil.ignore_patterns("tensorboard", ".*"))
    )
    for path in runs.rglob("*.yaml"):
        path.write_text(path.read_text().replace(str(Path.cwd()), PROJECT))
    for run in runs.iterdir():  # for size, what a user short of space may delete
        shutil.rmtree(run / "lists")
        for path in sorted((run / "checkpoints").iterdir(), key=lambda path: path.stat().st_mtime_ns)[:-1]:
            path.unlink()


def store_outcome(name):
    run = train(name, EXTENSION)
    state = load_file(run.path / "checkpoints" / "adapt-000000003.safetensors")
    weights = {key: value for key, value in state.items() if key.startswith(("cnn", "vit"))}
    save_file(weights, FIXTURES / "reached" / f"{name}.safetensors")
    predictions = [found[1:3] for found in fastecb.load(run, "cpu").predict(["images/street"])]
    kept = ("supervised", "warmup", "last", "selected", "selected_stage", "head_start")
    return {key: run.result[key] for key in kept} | {"predictions": predictions}


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    (FIXTURES / "reached").mkdir(parents=True)
    shutil.copytree(EARLIER / "images", "images")
    shutil.copy(EARLIER / "resnet18.yaml", ".")
    for name, (_, stop) in RUNS.items():
        with contextlib.suppress(Exception) if stop else contextlib.nullcontext():
            train(name, stop=stop)
    store_runs()
    record = {name: store_outcome(name) for name in RUNS}
    (FIXTURES / "reached" / "record.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        Path(scratch, "project").mkdir()
        os.chdir(Path(scratch, "project"))
        main()
