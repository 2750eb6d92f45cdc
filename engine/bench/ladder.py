"""Step times from the authors' way up to ours, one optimisation at a time, interleaved in one process."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fastecb.engine.bench.authors import LiteralTrainer
from fastecb.engine.bench.counting import step_flops
from fastecb.engine.bench.workload import Workload, refuse_fallback
from fastecb.engine.config.schema import PHASES, OptimizerConfig, Phase
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.stepper import Stepper

Step = Callable[[], object]

_OFF = {"lean": False, "fusion": "none", "cuda_graph": False, "streams": False}
# Each rung adds one thing to the one before. The first has flat SGD, the fused losses and, on a GPU, bf16.
RUNGS: dict[str, dict[str, Any]] = {
    "engine": _OFF,
    "+lean": _OFF | {"lean": True},
    "+fusion": {"cuda_graph": False, "streams": False},
    "+cuda_graph": {"streams": False},
    "fastecb": {},
    # Peers: the whole of fastecb with one part swapped.
    "fastecb_compile": {"fusion": "compile"},
    "fastecb_apex": {},
}
BASELINES = ("authors", "autocast_compile")
CPU_LADDER = ("authors", "engine", "fastecb")
GPU_LADDER = (*BASELINES, "engine", "+lean", "+fusion", "+cuda_graph", "fastecb")
# A CPU takes tens of seconds for a step, even of a small batch.
ROUNDS = {"cuda": 5, "cpu": 3}
CPU_BATCH = 4
LARGEST_BATCH = 1024
SECONDS_A_TURN = 0.2


def baseline(name: str, workload: Workload, world: World) -> tuple[LiteralTrainer, Any]:
    tuned = name == "autocast_compile"
    trainer = LiteralTrainer(workload.config(), workload.modules().to(world.device), tuned=tuned)
    return trainer, workload.batch(world, torch.float32, channels_last=tuned)


def build_rung(name: str, workload: Workload, world: World, phase: Phase) -> Step:
    steps = itertools.count()
    if name in BASELINES:
        trainer, batch = baseline(name, workload, world)
        return lambda: trainer.step(phase, batch, next(steps))
    config = workload.config(precision="auto" if world.device.type == "cuda" else "fp32", **RUNGS[name])
    if name == "fastecb_apex":
        config = replace(config, optimizer=OptimizerConfig(backend="apex"))
    learner = Learner(config, workload.modules(), world)
    stepper = Stepper(learner, phase, workload.batch(world, learner.dtype), warn=refuse_fallback)
    return lambda: stepper(next(steps))


def milliseconds(step: Step, device: torch.device, repeats: int = 1) -> float:
    """Wall time a call, from an idle device until it is idle again."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def kernel_times(step: Step, device: torch.device) -> list[tuple[str, float]]:
    """The name and microseconds of each launch and copy on a GPU, or of each operator on a CPU."""
    kind = device.type.upper()
    with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
        milliseconds(step, device)
    events = profiler.profiler.kineto_results.events()
    return [(e.name(), e.duration_ns() / 1e3) for e in events if e.device_type() == getattr(DeviceType, kind)]


def matmul_peak_tflops(device: torch.device, toy: bool) -> float:
    """The best of several large bf16 products on random values."""
    side = 64 if toy else 8192
    a, b = torch.randn((2, side, side), device=device, dtype=torch.bfloat16)
    return 2 * side**3 / min(milliseconds(lambda: a @ b, device, 5) for _ in range(4)) / 1e9


def _reserved_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


def _turn_on_gpu(build: Callable[[], Step], device: torch.device) -> dict[str, float]:
    """The rung is built for this turn alone: together the rungs would fill most cards."""
    before = _reserved_bytes()
    step = build()
    step()
    _reserved_bytes()  # leaves out what cuDNN's tuning took
    repeats = max(1, round(1e3 * SECONDS_A_TURN / milliseconds(step, device)))
    return {
        "peak_memory_gb": round((torch.cuda.max_memory_reserved() - before) / 1e9, 1),
        "ms": milliseconds(step, device, repeats),
        "launches": len(kernel_times(step, device)),
    }


def _turns(build: Callable[[], Step], device: torch.device) -> Iterator[dict[str, float]]:
    while device.type == "cuda":
        yield _turn_on_gpu(build, device)
    step = build()
    step()
    while True:
        yield {"ms": milliseconds(step, device)}


def _rounds(workload: Workload, world: World) -> int:
    return 1 if workload.toy else ROUNDS[world.device.type]


def _measure_phase(
    names: tuple[str, ...], workload: Workload, world: World, phase: Phase,
    failures: dict[str, str] | None = None, tell: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:  # fmt: skip
    rungs = {name: _turns(partial(build_rung, name, workload, world, phase), world.device) for name in names}
    taken: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    rounds = _rounds(workload, world)
    for number in range(1, rounds + 1):
        for name in list(taken):
            tell(f"{phase}, turn {number} of {rounds}: {name}")
            try:
                taken[name].append(next(rungs[name]))
            except Exception as error:
                if failures is None:
                    raise
                failures[f"`{name}` in {phase}"] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                del taken[name]
    times = {name: [turn["ms"] for turn in turns] for name, turns in taken.items()}
    result: dict[str, Any] = {
        "step_ms": {name: round(statistics.median(values), 2) for name, values in times.items()},
        "spread_ms": {name: [round(min(values), 2), round(max(values), 2)] for name, values in times.items()},
        "tflop": step_flops(workload, phase, fusion="none") / 1e12,
    }
    if world.device.type == "cuda":
        for key in ("peak_memory_gb", "launches"):
            result[key] = {name: turns[-1][key] for name, turns in taken.items()}
    return result


def measure(
    workload: Workload, world: World, names: tuple[str, ...], *,
    failures: dict[str, str] | None = None, tell: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:  # fmt: skip
    """A rung's error is raised, unless there is `failures` to note it in."""
    result: dict[str, Any] = {"sizes": workload.sizes(), "turns": _rounds(workload, world)}
    peak = None  # a CPU's BLAS can be slower than its convolutions, so it gives no ceiling
    if world.device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # for the baselines too
        names += ("fastecb_apex",) if find_spec("amp_C") else ()
        peak = matmul_peak_tflops(world.device, workload.toy)
        result["matmul_peak_tflops"] = round(peak, 3)
    for phase in PHASES:
        measured = _measure_phase(names, workload, world, phase, failures, tell)
        if peak and (ours := measured["step_ms"].get("fastecb")):
            measured["share_of_peak"] = round(measured["tflop"] / ours * 1e3 / peak, 3)
        result |= {f"{phase}_{key}": value for key, value in measured.items()}
    return result
