"""The ladder's rungs, and the process that builds and measures them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

from fastecb.engine.bench.authors import LiteralTrainer
from fastecb.engine.bench.counting import step_flops
from fastecb.engine.bench.ladder import BASELINES, RUNGS, Job
from fastecb.engine.bench.workload import Workload, refuse_fallback
from fastecb.engine.config.schema import OptimizerConfig, Phase
from fastecb.engine.distributed.world import World, choose_device
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.stepper import Stepper, release_memory
from fastecb.engine.models.precision import resolve_precision
from fastecb.engine.timing import seconds

Step = Callable[[], object]

SECONDS_A_TURN = 0.5


def baseline(name: str, workload: Workload, world: World) -> tuple[LiteralTrainer, Any]:
    tuned = name == "autocast_compile"
    trainer = LiteralTrainer(workload.config(), workload.modules().to(world.device), tuned=tuned)
    return trainer, workload.batch(world, torch.float32, channels_last=tuned)


def build_rung(name: str, workload: Workload, world: World, phase: Phase) -> Step:
    steps = itertools.count()
    if name in BASELINES:
        trainer, batch = baseline(name, workload, world)
        return lambda: trainer.step(phase, batch, next(steps))
    config = workload.config(**RUNGS[name])
    if name == "fastecb_apex":
        config = replace(config, optimizer=OptimizerConfig(backend="apex"))
    learner = Learner(config, workload.modules(), world)
    stepper = Stepper(learner, phase, workload.batch(world, learner.dtype), warn=refuse_fallback)
    return lambda: stepper(next(steps))


def kernel_times(step: Step, device: torch.device) -> list[tuple[str, float]]:
    """The name and microseconds of each launch and copy on a GPU, or of each operator on a CPU.

    The CUDA profiler stays attached and slows every later launch, so time nothing after it.
    """
    kind = device.type.upper()
    with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
        seconds(step, device)
    events = [e for e in profiler.profiler.kineto_results.events() if e.device_type().name == kind]
    if not events:
        raise RuntimeError("the profiler saw no kernels")
    return [(event.name(), event.duration_ns() / 1e3) for event in events]


def matmul_peak_tflops(device: torch.device, toy: bool) -> float:
    """The best of several large bf16 products on random values."""
    side = 64 if toy else 8192
    a, b = torch.randn((2, side, side), device=device, dtype=torch.bfloat16)
    return 2 * side**3 / min(seconds(lambda: a @ b, device, 5) for _ in range(4)) / 1e12


def _reserved_bytes() -> int:
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


def _warmed(name: str, workload: Workload, world: World, phase: Phase) -> tuple[Step, dict[str, float]]:
    """The rung after its untimed steps, and the GPU memory that it takes."""
    on_gpu = world.device.type == "cuda"
    before = _reserved_bytes() if on_gpu else 0
    step = build_rung(name, workload, world, phase)
    step()
    if name == "autocast_compile" and not workload.toy and not counters["stats"]["unique_graphs"]:
        raise RuntimeError("torch.compile is switched off")
    if not on_gpu:
        return step, {}
    _reserved_bytes()  # leaves out what cuDNN's tuning took
    step()
    return step, {"peak_memory_gb": round((torch.cuda.max_memory_reserved() - before) / 1e9, 1)}


def _turn_ms(step: Step, device: torch.device, calls_for: float, has_company: bool) -> float:
    if device.type == "cpu":
        return 1e3 * seconds(step, device)
    calls = max(1, round(calls_for / seconds(step, device)))  # which also takes back the last rung's memory
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    taken = seconds(step, device, calls)
    if has_company and torch.cuda.memory_stats()["num_alloc_retries"] > retries:
        raise torch.OutOfMemoryError("the other rungs leave this one too little memory to run at full speed")
    return 1e3 * taken


def measure(settings: dict[str, Any], device: str, jobs: list[Job], keep: bool) -> Iterator[dict[str, Any]]:
    """What is measured, then each job's figures. With `keep`, a phase's rungs all stay built."""
    workload, world = Workload(**settings), World(choose_device(device))
    torch.backends.cudnn.benchmark = True  # for the baselines too
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or a compiled rung would go on eagerly
    # Toy networks check our code, and would spend most of their time in the compiler.
    torch.compiler.set_stance("force_eager" if workload.toy else "default")
    yield {"sizes": workload.sizes(), "precision": resolve_precision("auto", world.device)}
    built: dict[tuple[str, str], Step] = {}
    for kind, phase, name, _ in jobs:
        for other in [key for key in built if key[0] != phase or not (keep or key[1] == name)]:
            del built[other]
        found: dict[str, float] = {}
        if kind == "flops":
            built.clear()
            found["tflop"] = step_flops(workload, phase, fusion="none") / 1e12
            if device == "cuda":  # a CPU's BLAS can be slower than its convolutions, so it gives no ceiling
                found["matmul_peak_tflops"] = round(matmul_peak_tflops(world.device, workload.toy), 3)
        elif (phase, name) not in built:
            built[phase, name], found = _warmed(name, workload, world, phase)
        if kind == "time":
            calls_for = 0 if workload.toy else SECONDS_A_TURN
            found["ms"] = round(_turn_ms(built[phase, name], world.device, calls_for, len(built) > 1), 3)
        elif kind == "launches":
            found["launches"] = len(kernel_times(built[phase, name], world.device))
        yield found
