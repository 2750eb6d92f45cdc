"""What a step costs whatever the hardware: FLOPs and collectives, counted on the meta device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from fastecb.engine.bench.workload import Workload
from fastecb.engine.config.schema import Phase
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.models.building import build_modules

META = torch.device("meta")


@dataclass
class CountingWorld(World):
    """Notes the bytes of each collective in place of running it."""

    statistics: list[int] = field(default_factory=list)
    gradients: list[int] = field(default_factory=list)

    def sum_(self, tensor: torch.Tensor) -> None:
        self.statistics.append(tensor.nbytes)

    def start_mean(self, tensor: torch.Tensor) -> Callable[[], None]:
        self.gradients.append(tensor.nbytes)
        return lambda: None


def meta_step(workload: Workload, phase: Phase, world: World, **runtime: Any) -> Callable[[], object]:
    """A meta tensor has no values, so this fails if the step reads one back."""
    config = workload.config(precision="fp32", **runtime)
    with META:
        modules = build_modules(config.model, config.data.image_size, workload.classes)
    learner = Learner(config, modules, world)
    batch = workload.batch(world, learner.dtype)
    return lambda: learner.step(phase, batch)


def step_flops(workload: Workload, phase: Phase, **runtime: Any) -> int:
    step = meta_step(workload, phase, World(META), **runtime)
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def step_collectives(workload: Workload, phase: Phase, batch_norm: str) -> dict[str, int]:
    world = CountingWorld(META, size=2, distributed=True)
    meta_step(workload, phase, world, batch_norm=batch_norm)()
    return {
        "batch_norm_collectives": len(world.statistics),
        "batch_norm_bytes": sum(world.statistics),
        "gradient_collectives": len(world.gradients),
        "gradient_bytes": sum(world.gradients),
    }
