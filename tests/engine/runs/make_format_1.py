"""Writes `format_1/`: what commit f331a90 left in a user's folder, and what it would have gone on to reach.

Run it with that commit's fastecb first on the path:

    git worktree add ../released f331a90 && make -C ../released tree
    PYTHONPATH=../released/build/tree python tests/engine/runs/make_format_1.py
"""

import contextlib
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import yaml
from PIL import Image
from safetensors.torch import save_file

from fastecb import load
from fastecb.engine.config.loading import load_config, parse_overrides
from fastecb.engine.interrupts import Interrupted
from fastecb.engine.observer import Observer
from fastecb.engine.run import train
from fastecb.engine.run_folder import RunFolder
from fastecb.engine.sweep.grid import load_grid, parse_axes
from fastecb.engine.sweep.plan import plan_sweep

FIXTURES = Path(__file__).resolve().parent / "format_1"
# Stands for the user's folder in the absolute paths that runs store.
PROJECT = "/project"
CLASSES, PER_CLASS = ("bike", "mug", "pen"), 7

# Heads are 512 wide whatever the encoders, so only two features keep the files small.
COMMON = {
    "data": {"root": "images", "source": "studio", "target": "street", "image_size": 16, "workers": 0},
    "model": {
        "vit": "vit_tiny_patch16_224",
        "vit_kwargs": {"patch_size": 4, "embed_dim": 4, "depth": 1, "num_heads": 2, "num_classes": 2},
        "pretrained": False,
    },
    "method": {"tau_vit": 0.42, "tau_cnn": 0.5},
    "schedule": {"warmup_steps": 4, "adapt_steps": 5, "batch_size": 4, "eval_every": 2, "log_every": 1},
    "runtime": {"device": "cpu", "precision": "fp64"},
}
CNNS = {
    "resnet18": {"layers": [1, 1, 1, 1], "channels": [2, 2, 2, 4], "stem_type": "deep", "stem_width": 2},
    "densenet121": {"growth_rate": 2, "block_config": [1, 1]},
}
# Each run's config, its overrides, and where it was stopped.
RUNS = {
    "in_warmup": ("resnet18", ["data.shots=1"], ("warmup", 2)),
    "in_adaptation": ("resnet18", ["data.shots=1", "data.lists=lists", "schedule.oracle=true"], ("adapt", 3)),
    "finished": ("resnet18", ["data.shots=0", "schedule.adapt_steps=2"], None),
    "extra_modules": ("resnet18", ["data.shots=0", "data.lists=lists", "method.name=mcd"], ("adapt", 3)),
    "classifier": ("densenet121", ["data.shots=1"], ("warmup", 2)),
}
EXTENSION = "schedule.adapt_steps=5"
SWEEP_OVERRIDES = ["data.shots=1", "output=runs/sweep"]
SWEEP_AXES = ["method.name=ecb,mme", "method.tau_vit=4e-1,1"]
# Its other two runs had not started.
SWEEP_STOPS = {"warmup": None, "name=ecb,tau_vit=0.4": ("adapt", 3), "name=mme,tau_vit=1.0": None}


class Stopper(Observer):
    def __init__(self, at):
        self.at = at

    def phase_started(self, phase, step, steps):
        self.phase = phase

    def stepped(self, step):
        if (self.phase, step) == self.at:
            os.kill(os.getpid(), signal.SIGTERM)


def train_until(config, stop):
    with contextlib.suppress(Interrupted):
        train(config, Stopper(stop))


def write_inputs():
    random = np.random.default_rng(0)
    for domain, brightness in (("studio", 140), ("street", 90)):
        for label, name in enumerate(CLASSES):
            (folder := Path("images", domain, name)).mkdir(parents=True)
            for number in range(PER_CLASS):
                pixels = random.integers(0, 110, (14, 18, 3), dtype=np.uint8)
                pixels[..., label] += brightness
                Image.fromarray(pixels).save(folder / f"{number}.png")
    lists = {
        "labeled_source_images_studio": ("studio", range(PER_CLASS)),
        "labeled_target_images_street_1": ("street", range(1)),
        "validation_target_images_street_3": ("street", range(1, 4)),
        "unlabeled_target_images_street_1": ("street", range(1, PER_CLASS)),  # as the field's: with those
        "street": ("street", range(PER_CLASS)),
    }
    Path("lists").mkdir()
    for name, (domain, numbers) in lists.items():
        lines = (f"{domain}/{c}/{n}.png {label}\n" for label, c in enumerate(CLASSES) for n in numbers)
        Path("lists", f"{name}.txt").write_text("".join(lines))
    for cnn, kwargs in CNNS.items():
        model = COMMON["model"] | {"cnn": cnn, "cnn_kwargs": kwargs | {"num_classes": 2}}
        Path(f"{cnn}.yaml").write_text(yaml.safe_dump(COMMON | {"model": model}, sort_keys=False))


def run_config(name, *more):
    cnn, overrides, _ = RUNS[name]
    return load_config(f"{cnn}.yaml", parse_overrides([*overrides, f"output=runs/{name}", *more]))


def sweep_jobs():
    grid = load_grid("resnet18.yaml", parse_overrides(SWEEP_OVERRIDES), parse_axes(SWEEP_AXES))
    return {job.folder.path.name: job for job in plan_sweep(grid).jobs()}


def leave_runs():
    for name, (_, _, stop) in RUNS.items():
        train_until(run_config(name), stop)
    for name, job in sweep_jobs().items():  # as the sweep's runner does, without its processes
        job.folder.path.mkdir(parents=True)
        job.folder.write_config(job.config)
        if name in SWEEP_STOPS:
            (job.folder.path / ".requested.yaml").write_text(yaml.safe_dump(job.config.to_dict()))
            (job.folder.path / "log.txt").write_text("Warm-up step 1.\n")
            train_until(job.config, SWEEP_STOPS[name])


def store_project():
    project = Path(shutil.copytree(Path.cwd(), FIXTURES / "project"))
    for folder in list(project.rglob("tensorboard")):  # whose files are named after the host
        shutil.rmtree(folder)
    for path in project.rglob("*.yaml"):
        path.write_text(path.read_text().replace(str(Path.cwd()), PROJECT))
    # For size, what a user short of space may delete.
    sweep = project / "runs/sweep/studio-to-street"
    shutil.rmtree(sweep / "name=mme,tau_vit=1.0/checkpoints")
    for run in (project / "runs/extra_modules", sweep / "name=ecb,tau_vit=0.4"):
        RunFolder(run).checkpoints.after_warmup.unlink()


def predictions(run):
    return [[label, confidence] for _, label, confidence in load(run, "cpu").predict(["images/street"])]


def store_outcome(name, config):
    result, folder = train(config), RunFolder(config.output)
    state = folder.checkpoints.newest(print).state
    weights = {key: value for key, value in state.items() if not key.startswith("momentum.")}
    save_file(weights, FIXTURES / "reached" / f"{name}.safetensors")
    scores = {key: result[key] for key in ("warmup", "last", "selected", "oracle") if key in result}
    return {"scores": scores, "predictions": predictions(folder.path)}


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    (FIXTURES / "reached").mkdir(parents=True)
    write_inputs()
    leave_runs()
    store_project()
    record = {"runs": {}, "sweep": {}, "model": predictions("runs/finished")}
    for name, (cnn, overrides, stop) in RUNS.items():
        more = [] if stop else [EXTENSION]
        command = ["train", "--config", f"{cnn}.yaml", *overrides, f"output=runs/{name}"]
        record["runs"][name] = {"command": command, "more": more} | store_outcome(
            name, run_config(name, *more)
        )
    for name in ("name=ecb,tau_vit=0.4", "name=ecb,tau_vit=1.0"):
        record["sweep"][name] = store_outcome(name, sweep_jobs()[name].config)
    axes = [word for axis in SWEEP_AXES for word in ("--grid", axis)]
    record["sweep_command"] = ["sweep", "--config", "resnet18.yaml", *SWEEP_OVERRIDES, *axes]
    (FIXTURES / "reached" / "record.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        Path(scratch, "project").mkdir()
        os.chdir(Path(scratch, "project"))
        main()
