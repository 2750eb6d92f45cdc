"""Run by a launcher under Triton's interpreter: a trace through the fused global batch norm."""

from fastecb.engine.config.schema import RuntimeConfig
from fastecb.engine.distributed.world import join_world
from tests.traces import TRACES, Trace

for _ in range(3):  # torchrun's store outlives each world
    with join_world(RuntimeConfig(device="cpu")) as world:
        assert world.any(world.is_first)

with join_world(RuntimeConfig(device="cpu")) as world:
    Trace.open(next(path for path in TRACES if "warmup" in path.stem)).replay(world, fusion="triton")
