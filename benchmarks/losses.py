"""Times the fused losses, forward plus backward, against eager PyTorch, torch.compile and Liger.

`python -m benchmarks.losses` prints the results as JSON.
"""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import triton

from benchmarks.loss_cases import SEGMENTATION, Case, contenders, make_step
from benchmarks.loss_counts import count_on_meta

Step = Callable[[], tuple[torch.Tensor, ...]]

CASES = [
    *(
        Case("pseudo_label_loss", *size)
        for size in [(32, 31), (32, 126), (96, 345), (4096, 1000), (4096, 50_000)]
    ),
    *(Case("head_pseudo_label_loss", *size) for size in [(32, 31), (32, 126), (96, 345), (4096, 1000)]),
    *(Case("cross_entropy", *size) for size in [(64, 126), (4096, 1000), (4096, 50_000)]),
    Case("discrepancy", 64, 126),
    Case("entropy", 32, 126),
    *(Case(loss, 64, 126) for loss in ("smoothed_cross_entropy", "soft_pseudo_label_loss", "masked_kl")),
    *SEGMENTATION,
]
_ALWAYS_AT_HAND = ("eager", "fastecb")
_ROUNDS = 7
_ROUND_SECONDS = 0.01
_STEPS_IN_A_GRAPH = 20


def measure(device: torch.device, toy: bool) -> dict[str, Any]:
    """Every case and contender. Off a GPU, small cases run once and nothing is timed."""
    if device.type != "cuda":
        cases = [case for case in CASES if case.rows <= 64 and not case.pixels]
        return {"timed": False, "cases": [_measure_case(case, device) for case in cases]}
    with torch.cuda.device(device):
        if not toy:
            _compile_side_by_side(device)
        results = [_measure_case(case, device) for case in (CASES[:1] if toy else CASES)]
    versions = {"torch": str(torch.__version__), "triton": triton.__version__}
    return {"timed": True, "device": torch.cuda.get_device_name(device), **versions, "cases": results}


def time_on_gpu(step: Step) -> dict[str, Any]:
    """Microseconds a step, eagerly and in a CUDA graph, and the most memory that it adds."""
    for _ in range(3):
        step()
    eager = _microseconds(step)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    peak = torch.cuda.max_memory_allocated() - before
    graphed = {} if _synchronises(step) else _time_in_a_graph(step, _STEPS_IN_A_GRAPH if eager < 1000 else 1)
    return {"eager_us": eager, **graphed, "peak_bytes": peak}


def _measure_case(case: Case, device: torch.device) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for contender in contenders(case, device):
        try:
            step = make_step(case, contender, case.inputs(device))
            result: dict[str, Any] = {"value": step()[0].item()}
        except Exception as error:
            if contender in _ALWAYS_AT_HAND:
                raise
            results[contender] = {"error": repr(error)}
            continue
        if contender in _ALWAYS_AT_HAND:
            result |= count_on_meta(case, contender)
        results[contender] = result | (time_on_gpu(step) if device.type == "cuda" else {})
    return {**case._asdict(), "contenders": results}


def _microseconds(work: Callable[[], Any]) -> float:
    """The median over rounds of the wall time a call, with the GPU drained at both ends of a round."""

    def seconds(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    calls = max(int(_ROUND_SECONDS / seconds(3)), 3)
    return round(1e6 * statistics.median(seconds(calls) for _ in range(_ROUNDS)), 2)


def _time_in_a_graph(step: Step, steps: int) -> dict[str, float]:
    """Several steps share a graph, or the cost of starting a replay would hide theirs."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph(keep_graph=True)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(steps):
            step()
    nodes = ctypes.c_size_t()
    ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(
        ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(nodes)
    )
    graph.replay()  # the first replay also builds it
    return {"graph_us": round(_microseconds(graph.replay) / steps, 2), "graph_launches": nodes.value // steps}


def _synchronises(step: Step) -> bool:
    """A step that reads a value back, as Liger's does, cannot be captured."""
    step()  # so that any other fault is raised here
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _compile_side_by_side(device: torch.device) -> None:
    """Fill the compilers' disk caches from a process a case. Whatever one fails to do happens later."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    spare_cores = len(os.sched_getaffinity(0)) - 1
    commands = [
        [sys.executable, "-m", "benchmarks.losses", str(device), str(index)] for index in range(1, len(CASES))
    ]
    workers = [
        subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        for command in commands[:spare_cores]
    ]
    try:
        _run_once(CASES[0], device)
    finally:
        for worker in workers:
            worker.wait()


def _run_once(case: Case, device: torch.device) -> None:
    for contender in contenders(case, device):
        with suppress(Exception):  # measuring meets it again, and reports it
            make_step(case, contender, case.inputs(device))()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        _run_once(CASES[int(sys.argv[2])], torch.device(sys.argv[1]))
    else:
        print(
            json.dumps(
                measure(torch.device("cuda" if torch.cuda.is_available() else "cpu"), toy=False), indent=1
            )
        )
