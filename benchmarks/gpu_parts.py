"""The parts of the GPU check. Each returns its result, and raises if what it checks does not hold."""

import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.feeding_images import write_images
from benchmarks.precision import compare
from fastecb.data_pipeline.workers import usable_cores
from fastecb.engine.bench import rungs
from fastecb.engine.bench.workload import Workload
from fastecb.engine.config.schema import PHASES, Phase
from fastecb.engine.distributed.world import World, choose_device, join_world
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.training.run import train

Result = dict[str, Any]


def _pytest(*arguments: str, workers: int) -> Result:
    from benchmarks.skip_uninstalled import REASON

    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-n", str(min(workers, usable_cores() // 2)), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise AssertionError(process.stdout[-20_000:] + process.stderr[-2000:])
    return {
        "summary": process.stdout.splitlines()[-1],
        "skipped_for_want_of": sorted(set(re.findall(rf"{REASON}(\w+)", process.stdout))),
    }


def tests(world: World, toy: bool) -> Result:
    """At toy size it collects them all and runs a few."""
    elsewhere = [f"--ignore=tests/{name}.py" for name in ("test_parity", "test_gpu_check")]
    few = ["-k", "test_source_that_does_not_compile"] * toy
    return _pytest("tests", *elsewhere, "-p", "benchmarks.skip_uninstalled", "-m", "gpu", *few, workers=8)


def traces(world: World, toy: bool) -> Result:
    chosen = ["-m", "gpu"] if world.device.type == "cuda" else []
    few = ["-k", "warmup and " + ("fused_encoders" if chosen else "reference")] * toy
    return _pytest("tests/test_parity.py", *chosen, *few, workers=3)


def _losses(workload: Workload, world: World, phase: Phase, steps: int, **runtime: Any) -> torch.Tensor:
    """A row a step and a column an update, on a new batch each step."""
    stepper, learner, batch = workload.stepper(world, phase, **runtime)
    rows = []
    for step in range(steps):
        for name, tensor in workload.batch(world, learner.dtype, seed=step).tensors().items():
            getattr(batch, name).copy_(tensor)
        values = stepper(step)
        rows.append(values[[name.startswith("loss/") for name in stepper.names]])
    return torch.stack(rows).double().cpu()


def _compare(ours: torch.Tensor, reference: torch.Tensor, limit: float) -> Result:
    gap = ((ours - reference).norm() / reference.norm()).item()
    assert gap < limit, f"the losses differ by {gap:.2g} of their size:\n{ours}\n{reference}"
    return {"relative_gap": gap, "limit": limit}


def capture(world: World, toy: bool) -> Result:
    """The default step against the same kernels launched one by one on one stream, with no host sync."""
    workload = Workload(toy=toy)
    plain = {"cuda_graph": False, "streams": False}
    result: Result = {
        p: _compare(_losses(workload, world, p, 3), _losses(workload, world, p, 3, **plain), 0.01)
        for p in PHASES
    }
    if world.device.type == "cuda":
        stepper = workload.stepper(world, "adapt", cuda_graph=False)[0]
        torch.cuda.set_sync_debug_mode("error")
        stepper(0)
        torch.cuda.set_sync_debug_mode("default")
    return result


def precision(world: World, toy: bool) -> Result:
    return {
        phase: compare(Workload(batch_size=16, toy=toy), world, phase, 3 if toy else 9) for phase in PHASES
    }


def distributed(world: World, toy: bool) -> Result:
    """The collectives forced on at one rank, over NCCL and inside the graph, against the plain step."""
    small, paper = Workload(toy=True), Workload()
    # In float64, since tiny nets blow up any difference in rounding.
    exact = _losses(small, world, "adapt", 3, precision="fp64")
    with join_world(small.config(device=world.device.type, force_distributed=True).runtime) as group:
        result = {
            mode: _compare(_losses(small, group, "adapt", 3, precision="fp64", batch_norm=mode), exact, 1e-8)
            for mode in ("global", "per_rank")
        }
        if not toy:
            result["paper_size"] = _compare(
                _losses(paper, group, "adapt", 3), _losses(paper, world, "adapt", 3), 0.01
            )
    return result


def profile(world: World, toy: bool) -> Result:
    """The 20 costliest kernels of an adaptation step, on one stream so that none slows another."""
    stepper = Workload(toy=toy).stepper(world, "adapt", streams=False)[0]
    stepper(0)
    costs: dict[str, list[float]] = defaultdict(list)
    for name, microseconds in rungs.kernel_times(lambda: stepper(1), world.device):
        costs[name[:120]].append(microseconds)
    top = sorted(costs.items(), key=lambda item: -sum(item[1]))[:20]
    return {
        "total_ms": round(sum(map(sum, costs.values())) / 1e3, 2),
        "top": [
            {"kernel": name, "calls": len(times), "ms": round(sum(times) / 1e3, 3)} for name, times in top
        ],
    }


class _Stopwatch(Observer):
    def __init__(self) -> None:
        self.times: dict[tuple[str, int], float] = {}

    def logged(self, row: dict[str, Any]) -> None:
        self.times[row["phase"], row["step"]] = time.perf_counter()


def training(world: World, toy: bool) -> Result:
    """A real run from JPEGs. Each phase is timed over one validation interval, with a checkpoint in it."""
    workload, stopwatch = Workload(toy=toy), _Stopwatch()
    lead, interval = (1, 2) if toy else (50, 500)
    # Tiny nets blow up any difference in rounding.
    config = workload.config(device=world.device.type, precision="fp64" if toy else "auto")
    steps = lead + interval
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_images(root / "images", ["source", "target"], workload.classes, 8, 48 if toy else 256)
        data = replace(
            config.data,
            root=str(root / "images"),
            source="source",
            target="target",
            cache_dir=str(root / "cache"),
        )
        schedule = replace(
            config.schedule, warmup_steps=steps + lead, adapt_steps=steps + lead, log_every=lead,
            eval_every=interval, checkpoint_every=interval * 3 // 5 + toy,
        )  # fmt: skip
        run = train(replace(config, output=str(root / "run"), data=data, schedule=schedule), stopwatch)
    if world.device.type == "cuda":
        assert all(run["fast_paths"]["cuda_graph"].values()), run["warnings"]
        assert [run["step_check"][phase]["outcome"] for phase in PHASES] == ["agrees"] * 2, run["warnings"]
    wall = {p: (stopwatch.times[p, steps] - stopwatch.times[p, lead]) / interval for p in PHASES}
    return {key: run[key] for key in ("timings", "fast_paths", "step_check")} | {
        "wall_ms_a_step": {phase: round(seconds * 1e3, 2) for phase, seconds in wall.items()},
        "projected_minutes_100k_50k": round((100_000 * wall["warmup"] + 50_000 * wall["adapt"]) / 60, 1),
    }


def losses(world: World, toy: bool) -> Result:
    from benchmarks.losses import measure

    return measure(world.device, toy)


def feeding(world: World, toy: bool) -> Result:
    from benchmarks.feeding import measure

    return measure(world.device, toy)


def run(part: str, device: str, toy: bool) -> Iterator[Result]:
    yield globals()[part](World(choose_device(device)), toy)


def compile_ahead(cnn: str, role: str, rows: int) -> Iterator[None]:
    torch.backends.cudnn.benchmark = True  # as in the ladder, since the compiler's cache may turn on it
    trainer, batch = rungs.baseline("autocast_compile", Workload(cnn), World(choose_device("cuda")))
    trainer.compile_ahead(role, torch.cat([batch.labeled, batch.weak])[:rows].clone())
    yield
