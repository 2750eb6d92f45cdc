"""The parts of an update that need a GPU or apex, run on a CPU with stand-ins for those."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.bench.workload import Workload
from fastecb.engine.config.schema import OptimizerConfig
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.stepper import Stepper
from fastecb.engine.execution.streams import Streams
from fastecb.engine.optim import flat
from fastecb.engine.optim.layouts import make_updater
from tests.engine.optim import update_checks as checks

CPU = World(torch.device("cpu"))
TOY = Workload(toy=True)


@pytest.fixture
def stand_in_for_apex(monkeypatch):
    def fused_sgd(groups, *, set_grad_none, **settings):
        return torch.optim.SGD(groups, **settings)

    monkeypatch.setitem(sys.modules, "amp_C", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedSGD=fused_sgd))


def test_the_apex_backend_takes_the_same_steps(stand_in_for_apex):
    states = []
    for backend in ("fused", "apex"):
        config = TOY.config(precision="fp32")
        learner = Learner(
            replace(config, optimizer=replace(config.optimizer, backend=backend)), TOY.modules(), CPU
        )
        stepper = Stepper(learner, "warmup", TOY.batch(CPU, torch.float32))
        stepper(0)
        stepper(10_000)
        states.append(learner.state())
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-5)


def test_weight_gradients_made_beside_the_backward_chain_are_right(monkeypatch):
    main = Mock()
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: Mock())
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: main)
    streams = Streams(torch.device("cuda"))
    streams.enabled = True
    conv = nn.Conv2d(4, 4, 3, 2, 1, groups=2, bias=False, dtype=torch.float64)
    x = torch.randn((2, 4, 9, 9), dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(conv(conv(x)).square().sum(), (x, conv.weight))
    streams.convolve(conv, streams.convolve(conv, x)).square().sum().backward(inputs=[x, conv.weight])
    streams.join_gradients()
    main.wait_stream.assert_called_once()
    torch.testing.assert_close((x.grad, conv.weight.grad), expected)


def test_buckets_are_shared_while_backward_runs_and_cover_every_gradient(monkeypatch):
    monkeypatch.setattr(flat, "BUCKET_ELEMENTS", 200)
    world, shared = World(torch.device("cpu"), distributed=True), []
    world.start_mean = lambda bucket: shared.append(bucket.clone()) or (lambda: None)
    module = nn.Sequential(*(nn.Linear(12, 12) for _ in range(4)))
    module.unused = nn.Parameter(torch.ones(3))
    updater = flat.FlatUpdater(module, TOY.config().optimizer, torch.float32, world)
    module(torch.randn(5, 12)).square().sum().backward()
    assert len(shared) == 4
    updater.collect()
    assert len(shared) == 5 and torch.equal(torch.cat(shared[::-1]), updater.grads)
    assert updater.grads.count_nonzero() == 4 * (12 * 12 + 12)


def test_apex_is_refused_with_adamw():
    config = OptimizerConfig(backend="apex", rule="adamw")
    with pytest.raises(InputError, match=r"has only SGD: use optimizer\.backend=fused"):
        make_updater(nn.Linear(1, 1), config, torch.float32, CPU, None)


def test_apex_follows_groups_and_leaves_frozen_weights(stand_in_for_apex):
    net = checks.network(dtype=torch.float32)
    updater = make_updater(net, replace(checks.settings("sgd"), backend="apex"), torch.float32, CPU, None)
    checks.take_steps(net, updater, CPU, range(3))
    checks.assert_torchs_state(updater, "sgd", 3, tolerance=1e-5)
