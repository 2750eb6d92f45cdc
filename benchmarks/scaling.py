"""`make bench-scaling`: adaptation steps per second at 1, 2, 4 and 8 ranks on this node.

With `--model` it prints an estimate for up to 64 GPUs instead, from counted FLOPs and collectives.
"""

import argparse
import json
import os
import subprocess
import sys

import torch
from tabulate import tabulate

from fastecb.data_pipeline.workers import usable_cores
from fastecb.engine.bench.counting import step_collectives, step_flops
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World, join_world
from fastecb.engine.timing import seconds

MODES = ("global", "per_rank")
GPUS_PER_NODE = 8
# All assumed. A link is an all-reduce's bus bandwidth in bytes per second, and the seconds of a tiny one.
NVLINK = (370e9, 15e-6)
INFINIBAND = (180e9, 40e-6)
FLOPS_PER_SECOND = 450e12
# Launches and the optimiser, which do not shrink with a GPU's share of the batch.
FIXED_SECONDS = 10e-3


def _steps_per_second(workload: Workload, world: World, mode: str) -> float:
    stepper = workload.stepper(world, "adapt", batch_norm=mode)[0]
    stepper(0)
    world.barrier()
    return 1 / seconds(lambda: stepper(1), world.device, 3 if workload.toy else 50)


def _time_this_rank(workload: Workload) -> None:
    with join_world(workload.config().runtime) as world:
        rates = {mode: _steps_per_second(workload, world, mode) for mode in MODES}
        if world.is_first:
            print(json.dumps(rates))


def measure() -> str:
    on_gpu = torch.cuda.is_available()
    available = torch.cuda.device_count() if on_gpu else min(4, usable_cores())
    rows = []
    for ranks in (count for count in (1, 2, 4, 8) if count <= available):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
        ]
        command = [*launcher, f"--nproc-per-node={ranks}", "-m", "benchmarks.scaling", "--rank"]
        output = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        rows.append(
            {"ranks": ranks} | json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        )
    what = (
        f"the paper's size on {torch.cuda.get_device_name()}"
        if on_gpu
        else "toy size on a CPU, which says nothing of GPUs"
    )
    table = tabulate(rows, "keys", "github", ".2f")
    return f"Adaptation steps per second by runtime.batch_norm, at {what}\n{table}"


def modelled_step_seconds(flops: float, traffic: dict[str, int], gpus: int) -> float:
    """`flops` is each GPU's. No collective is taken to overlap with compute."""
    compute = FIXED_SECONDS + flops / FLOPS_PER_SECOND
    if gpus == 1:
        return compute
    bandwidth, latency = NVLINK if gpus <= GPUS_PER_NODE else INFINIBAND
    collectives = traffic["batch_norm_collectives"] + traffic["gradient_collectives"]
    moved = (traffic["batch_norm_bytes"] + traffic["gradient_bytes"]) * 2 * (gpus - 1) / gpus
    return compute + collectives * latency + moved / bandwidth


def model() -> str:
    flops = step_flops(Workload(), "adapt", fusion="none")
    traffic = {mode: step_collectives(Workload(), "adapt", mode) for mode in MODES}
    one_gpu = modelled_step_seconds(flops, {}, 1)
    rows = []
    for gpus in (1, 2, 4, 8, 16, 32, 64):
        row: dict[str, object] = {"GPUs": gpus}
        for label, share in (("Batch 32", 1 / gpus), ("32 per GPU", 1.0)):
            for mode in MODES:
                seconds = modelled_step_seconds(flops * share, traffic[mode], gpus)
                gain = one_gpu / seconds * share * gpus
                row[f"{label}, `{mode}`"] = f"{gain:.1f}x" if share * 32 >= 1 else "-"
        rows.append(row)
    return tabulate(rows, "keys", "github")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="store_true")
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        _time_this_rank(Workload(toy=not torch.cuda.is_available()))
    else:
        print(model() if options.model else measure())
