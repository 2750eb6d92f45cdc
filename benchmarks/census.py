"""Captures the paper-size steps in turn, for a GPU emulator that counts each graph's launches and bytes."""

import torch

from fastecb.engine.bench.workload import Workload
from fastecb.engine.config.schema import Phase
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.stepper import release_memory

STEPS: dict[str, tuple[Workload, Phase]] = {
    "SSDA adaptation with ResNet-34": (Workload(), "adapt"),
    "UDA adaptation with ResNet-50": (Workload("resnet50", uda=True), "adapt"),
    "SSDA warm-up with ResNet-34": (Workload(), "warmup"),
}

if __name__ == "__main__":
    for number, (name, (workload, phase)) in enumerate(STEPS.items(), 1):
        workload.stepper(World(torch.device("cuda", 0)), phase)
        release_memory()
        print(f"Graph {number}: {name}", flush=True)
