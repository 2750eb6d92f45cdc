"""Each rule in each layout, on one rank. `ranks/on_each_rank.py` makes the same checks on two."""

import gc
import weakref
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fastecb.engine.distributed.world import World
from fastecb.engine.optim.layouts import make_updater
from fastecb.kernels.launch import record_launches
from tests.engine.optim import update_checks as checks
from tests.engine.optim.update_checks import RULES, STAGES

pytestmark = pytest.mark.nccl

CPU = World(torch.device("cpu"))


@pytest.fixture(autouse=True)
def deepspeed_where_needed(request):
    if {"stage", "sharded"} & set(request.fixturenames):
        pytest.importorskip("deepspeed")


@pytest.mark.parametrize("rule", RULES)
def test_a_lone_process_takes_torchs_steps(rule, kernel_device):
    net, world = checks.network(kernel_device), World(kernel_device)
    updater = checks.updater_for(net, rule, world, None)
    checks.take_steps(net, updater, world, range(3))
    checks.assert_torchs_state(updater, rule, 3)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("rule", RULES)
def test_a_layout_takes_torchs_steps_and_gives_its_state_back(one_rank, rule, stage):
    checks.check_steps_and_state(one_rank, rule, stage)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("rule", RULES)
def test_an_update_is_one_launch(one_rank, rule, stage, monkeypatch):
    if one_rank.device.type == "cpu":
        monkeypatch.setattr(f"fastecb.kernels.network.{rule}.uses_kernels", lambda _: True)
        monkeypatch.setattr(f"fastecb.kernels.network.{rule}.launch", launch := Mock())
    net = checks.network(one_rank.device)
    updater = checks.updater_for(net, rule, one_rank, stage)
    with record_launches() as launches:
        checks.take_steps(net, updater, one_rank, [0])
    assert (len(launches) or launch.call_count) == 1


@pytest.mark.parametrize("stage", STAGES)
def test_a_discarded_update_leaves_no_trace(one_rank, stage):
    checks.check_discarding(one_rank, stage)


def test_discarding_waits_for_the_collectives_under_way():
    world, waits = World(torch.device("cpu"), distributed=True), []
    world.start_mean = lambda _: waits.append(Mock()) or waits[-1]
    net = checks.network()
    updater = checks.updater_for(net, "sgd", world, None)
    checks.backward(net, updater, checks.images(0))
    updater.discard()
    assert waits and all(wait.call_count == 1 for wait in waits)


@pytest.mark.gpu
@pytest.mark.parametrize("one_rank", ["cuda"], indirect=True)
@pytest.mark.parametrize("rule", RULES)
def test_a_captured_update_follows_the_rate_and_the_count(one_rank, rule):
    net = checks.network(one_rank.device)
    updater = checks.updater_for(net, rule, one_rank, None)
    initial, rows = checks.network().state_dict(), checks.images(0).cuda()
    checks.take_steps(net, updater, one_rank, [0])
    abandoned, graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(abandoned, capture_error_mode="thread_local"):
        checks.backward(net, updater, rows)
        updater.discard()
    del abandoned
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        checks.backward(net, updater, rows)
        updater.collect()
        updater.apply()
    replay = one_rank.watched(graph)
    updater.load(initial, {})
    for step in range(3):
        updater.set_learning_rate(0.1 / (1 + step))
        rows.copy_(checks.images(step))
        replay()
    checks.assert_torchs_state(updater, rule, 3)


@pytest.mark.parametrize("stage", STAGES)
def test_a_dropped_updater_frees_its_buffers_and_then_the_modules(one_rank, stage):
    net = checks.network(one_rank.device)
    updater = checks.updater_for(net, "adamw", one_rank, stage)
    checks.take_steps(net, updater, one_rank, [0])
    parts = [weakref.ref(part) for part in (updater, getattr(updater, "engine", updater), updater.rule)]
    weights = StorageWeakRef(net[4].weight.untyped_storage())
    del updater
    gc.collect()
    assert not any(part() for part in parts)
    net(checks.own_rows(0, net, one_rank)).sum().backward()
    assert net[4].weight.grad is not None
    del net
    gc.collect()
    assert weights.expired()


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.__name__.startswith("empty"):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("sharded", [1, 2])
def test_zero_allocates_no_more_in_an_update_than_the_module_has_weights(one_rank, sharded):
    net = checks.network(one_rank.device)
    updater = make_updater(net, checks.settings("sgd"), torch.float64, one_rank, sharded)
    with Allocations() as allocations:
        checks.take_steps(net, updater, one_rank, [0])
    assert 0 < allocations.largest <= sum(parameter.numel() for parameter in net.parameters())


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_deepspeed_uses_our_group_and_makes_none(one_rank, stage):
    groups, net = dist.get_pg_count(), checks.network(one_rank.device)
    updater = checks.updater_for(net, "sgd", one_rank, stage)
    checks.take_steps(net, updater, one_rank, [0])
    assert updater.engine.data_parallel_group is dist.group.WORLD and dist.get_pg_count() == groups


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("zero_stage", [None, 2])
def test_a_wholly_frozen_module_has_weights_and_no_state(rule, zero_stage):
    net = checks.network(dtype=torch.float32).requires_grad_(False)
    updater = make_updater(net, checks.settings(rule), torch.bfloat16, CPU, zero_stage)
    updater.set_learning_rate(1)
    updater.collect()
    updater.apply()
    torch.testing.assert_close(updater.weights(), checks.network().float().state_dict(), rtol=0, atol=0)
    assert not updater.parameters and set(updater.momentum()) <= {"updates"}
    updater.load({"2.weight": torch.ones(9, 12)}, {})
    assert torch.equal(net[2].weight, torch.ones(9, 12, dtype=torch.bfloat16))
