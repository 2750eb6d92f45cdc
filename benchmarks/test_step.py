"""The ladder's rungs and the collectives. On a CPU the paper's nets get a batch of 2."""

import pytest
import torch

from fastecb.engine.bench import ladder, rungs
from fastecb.engine.bench.counting import step_collectives
from fastecb.engine.bench.workload import Workload
from fastecb.engine.config.schema import PHASES
from fastecb.engine.distributed.world import World, choose_device
from fastecb.engine.timing import seconds

ON_GPU = torch.cuda.is_available()
GPU_RUNGS = list(dict.fromkeys(name for _, heat in ladder.heats("cuda", True) for name in heat))


@pytest.mark.parametrize("rung", GPU_RUNGS if ON_GPU else ladder.HEADLINE)
@pytest.mark.parametrize("phase", PHASES)
def test_step(benchmark, phase, rung):
    workload, world = Workload(batch_size=32 if ON_GPU else 2), World(choose_device("auto"))
    step = rungs.build_rung(rung, workload, world, phase)
    benchmark.group = f"{phase} step"
    benchmark.extra_info["batch_size"] = workload.batch_size
    benchmark.pedantic(seconds, (step, world.device), rounds=10 if ON_GPU else 1, warmup_rounds=1)


@pytest.mark.parametrize("mode", ["global", "per_rank"])
@pytest.mark.parametrize("phase", PHASES)
def test_collectives(benchmark, phase, mode):
    benchmark.group = "collectives a step (the time is only that of counting them)"
    counts = benchmark.pedantic(step_collectives, (Workload(), phase, mode), rounds=1)
    benchmark.extra_info.update(counts)
    assert (counts["batch_norm_collectives"] > 0) == (mode == "global")
