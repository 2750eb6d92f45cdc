"""On one rank the update kernels read each gradient where backward left it."""

import pytest
import torch
from torch import nn

from fastecb.engine.distributed.world import World
from fastecb.engine.optim import flat
from fastecb.kernels.launch import plain_references
from tests.engine.optim import update_checks as checks

every_rule = pytest.mark.parametrize("rule", checks.RULES)


@every_rule
def test_they_take_torchs_steps_by_turns_with_the_plain_references(rule, kernel_device):
    world, net = World(kernel_device), checks.network(kernel_device)
    updater = checks.updater_for(net, rule, world, None)
    checks.take_steps(net, updater, world, [0, 1])
    assert not updater.grads.any()
    with plain_references():
        checks.take_steps(net, updater, world, [2])
    checks.take_steps(net, updater, world, [3])
    checks.assert_torchs_state(updater, rule, 4)


@every_rule
def test_bf16_and_float32_gradients_of_any_size_layout_and_alignment(rule, kernel_device):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(5, 101, 3), nn.LayerNorm(2048), nn.Linear(3, 1)).to(kernel_device)
    plain = [p.detach().double().cpu().requires_grad_() for p in net.parameters()]
    if rule == "sgd":
        optimizer = torch.optim.SGD(plain, 0.1, momentum=0.9, weight_decay=0.05, nesterov=True)
    else:
        optimizer = torch.optim.AdamW(plain, 0.1, betas=(0.9, 0.9), weight_decay=0.05)
    updater = flat.FlatUpdater(net, checks.settings(rule), torch.bfloat16, World(kernel_device))
    updater.set_learning_rate(0.1)
    assert {p.dtype for p in net.parameters()} == {torch.bfloat16, torch.float32}
    for misalignment in (0, 1):
        for ours, theirs in zip(net.parameters(), plain, strict=True):
            values = torch.randn(ours.numel() + misalignment).to(ours)
            ours.grad = values[misalignment:].view(ours.shape)
            theirs.grad = ours.grad.double().cpu()
        updater.collect()
        updater.apply()
        optimizer.step()
    assert not updater.grads.any() and all(p.grad is None for p in net.parameters())
    for ours, theirs in zip(updater.weights().values(), plain, strict=True):
        torch.testing.assert_close(ours.double().cpu(), theirs.detach(), rtol=0, atol=1e-6)


def test_more_parameters_than_a_kernel_takes_are_copied(kernel_device, monkeypatch):
    monkeypatch.setattr(flat, "MOST_SCATTERED", 2)
    world, net = World(kernel_device), checks.network(kernel_device)
    updater = checks.updater_for(net, "sgd", world, None)
    checks.take_steps(net, updater, world, [0, 1])
    assert updater.grads.any()
    checks.assert_torchs_state(updater, "sgd", 2)
