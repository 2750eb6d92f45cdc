"""A world of one rank that runs its collectives: how it begins and ends, and which groups it uses."""

import os
import signal
import threading
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.bench.workload import Workload
from fastecb.engine.config.schema import RuntimeConfig
from fastecb.engine.distributed import process_groups
from fastecb.engine.distributed.world import RankLost, join_world
from fastecb.engine.execution.learner import Learner
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests.runs import assert_same_weights

pytestmark = pytest.mark.nccl
TOY = Workload(toy=True)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv(process_groups.IMPLICIT_ORDER, "restored afterwards")
    monkeypatch.delenv(process_groups.IMPLICIT_ORDER)


def one_rank(device="cpu", **runtime):
    return join_world(RuntimeConfig(device=device, force_distributed=True, **runtime))


def state_after_a_step(world, **runtime):
    learner = Learner(TOY.config(precision="fp32", fusion="none", **runtime), TOY.modules(), world)
    learner.prepare("warmup", 0)
    learner.step("warmup", TOY.batch(world, torch.float32))
    return learner.state()


@pytest.mark.parametrize("zero_stage", [None, 1])
@pytest.mark.parametrize("device", DEVICES)
def test_a_process_runs_again_however_its_last_run_ended(device, zero_stage):
    if zero_stage:
        pytest.importorskip("deepspeed")
    states = []
    for ending in (None, IndexError(), Interrupted("", signal.SIGTERM), KeyboardInterrupt(), None):
        with pytest.raises(type(ending)) if ending else nullcontext(), one_rank(device) as world:
            states.append(state_after_a_step(world, zero_stage=zero_stage))
            if ending:
                raise ending
        assert not dist.is_initialized() and "LOCAL_RANK" not in os.environ
        assert "watchdog" not in [thread.name for thread in threading.enumerate()]
    for state in states[1:]:
        torch.testing.assert_close(state, states[0])


@pytest.mark.parametrize("device", DEVICES)
def test_batch_norm_and_gradients_each_keep_to_a_group_of_their_own(device, monkeypatch):
    with one_rank(device) as world:
        monkeypatch.setattr(dist, "all_reduce", all_reduce := Mock(wraps=dist.all_reduce))
        state_after_a_step(world)
        used = {(call.kwargs.get("group"), "async_op" in call.kwargs) for call in all_reduce.call_args_list}
        assert used == {(world.groups.batch_norm, False), (None, True)} and world.groups.batch_norm
        assert device == "cpu" or os.environ[process_groups.IMPLICIT_ORDER] == "1"


@pytest.mark.parametrize(
    ("setting", "version", "ordered"),
    [(None, (2, 26, 2), True), ("0", (2, 30, 7), False), (None, (2, 25, 1), False)],
)
def test_nccl_orders_groups_from_2_26_unless_told_not_to(setting, version, ordered, monkeypatch):
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: version)
    if setting:
        monkeypatch.setenv(process_groups.IMPLICIT_ORDER, setting)
    assert process_groups.nccl_orders_groups() == ordered


@pytest.mark.gpu
def test_with_no_order_between_groups_there_is_only_one(monkeypatch):
    monkeypatch.setattr(process_groups, "nccl_orders_groups", lambda: False)
    with one_rank("cuda") as world:
        assert world.peers is world


@pytest.mark.gpu
def test_a_graph_is_watched_and_is_reset_before_its_communicator_closes():
    with one_rank("cuda") as world:
        total, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            world.peers.sum_(total.add_(1))
        world.watchdog.watching = watching = Mock(wraps=world.watchdog.watching)
        world.watched(graph)()
        assert total.item() == 1 and watching.call_count == 1 and world.watchdog.stalled_seconds() == 0
        reset, still_open = graph.reset, []
        graph.reset = lambda: still_open.append(dist.is_initialized()) or reset()
    assert still_open == [True]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [None, 0, 2])
def test_an_adamw_run_over_nccl_gives_the_cpus_weights(toy_config, zero_stage):
    if zero_stage is not None:
        pytest.importorskip("deepspeed")
    settings = {"optimizer.rule": "adamw", "runtime.precision": "fp64", "data.backend": "pillow"}
    settings |= {"schedule.warmup_steps": 1, "schedule.adapt_steps": 1, "method.conquer_steps": 2}
    on_gpu = {"runtime.device": "cuda", "runtime.force_distributed": True, "runtime.zero_stage": zero_stage}
    expected, config = toy_config(settings, "cpu"), toy_config(settings | on_gpu | {"runtime.fusion": "none"})
    train(expected)
    paths = train(config)["fast_paths"]
    assert paths["cuda_graph"]["adapt"] == (zero_stage is None) and paths["zero_stage"] == zero_stage
    assert_same_weights(expected, config, 1e-8)


def test_only_a_collectives_error_is_blamed_on_another_rank():
    with pytest.raises(RankLost), one_rank():
        dist.broadcast(torch.zeros(1), group_src=1)
    with pytest.raises(RuntimeError, match="size of tensor"), one_rank():
        torch.zeros(2) + torch.zeros(3)


def test_a_process_group_of_the_callers_is_refused_and_left_alone():
    with one_rank():
        with pytest.raises(InputError, match="makes its own process group"), one_rank():
            pass
        assert dist.is_initialized()


def test_a_launch_with_no_address_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(InputError, match=r"Could not join the other ranks: .*MASTER_ADDR"), one_rank():
        pass
