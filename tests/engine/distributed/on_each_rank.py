"""Run by a launcher: checks that need two ranks, then each config named on the command line.

Starting Python and DeepSpeed costs far more than a toy run, so one process makes world after world.
"""

import sys

import pytest

from fastecb.engine.config.loading import load_config
from fastecb.engine.config.schema import RuntimeConfig
from fastecb.engine.distributed.world import RankLost, join_world
from fastecb.engine.training.run import train
from tests.engine.optim import update_checks as checks
from tests.traces import TRACES, Trace

CPU = RuntimeConfig(device="cpu")


def replay_the_traces(world):
    for stage in checks.STAGES:
        for path in TRACES:
            learner, _ = Trace.open(path).replay(world, zero_stage=stage)
            assert stage is None or learner.updaters["vit"].engine.zero_optimization_stage() == stage
            print(f"[{path.stem} passed on {world.size} ranks at stage {stage}]", flush=True)


def check_the_updaters(world):
    for stage in checks.STAGES:
        checks.check_discarding(world, stage)
        for rule in checks.RULES:
            checks.check_steps_and_state(world, rule, stage)
            checks.check_float32(world, rule, stage)
            print(f"[{rule} passed on {world.size} ranks at stage {stage}]", flush=True)


def fail_on_one_rank():
    with pytest.raises((IndexError, RankLost)) as caught, join_world(CPU) as world:
        world.barrier()
        if world.is_first:
            raise IndexError("planted")
        world.barrier()
    print(f"[rank {world.rank} left with {caught.typename}]", flush=True)


def fall_silent_under_zero():
    with (
        pytest.raises(RankLost) as caught,
        join_world(RuntimeConfig(device="cpu", timeout_seconds=5)) as world,
    ):
        net = checks.network()
        updater = checks.updater_for(net, "sgd", world, 2)
        checks.take_steps(net, updater, world, [0]) if world.is_first else world.barrier()
    print(f"[rank {world.rank}: {caught.value}]", flush=True)


with join_world(CPU) as world:
    check_the_updaters(world)
    replay_the_traces(world)
fail_on_one_rank()
fall_silent_under_zero()
for name in sys.argv[1:]:
    if not name.startswith("--local_rank"):
        train(load_config(name))
