"""Checks of an updater against torch.optim, which hold in any world."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn

from fastecb.engine.config.schema import OptimizerConfig
from fastecb.engine.optim import flat
from fastecb.engine.optim.layouts import make_updater

RULES = ("sgd", "adamw")
STAGES = (None, 0, 1, 2)
SCALES = {"0.bias": 0.5, "4.weight": 3.0, "4.bias": 0.0}


def network(device="cpu", dtype=torch.float64):
    """With groups, a frozen weight, an unused one, and one that is larger than a bucket."""
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 15), nn.Linear(15, 2)
    )
    net.unused = nn.Parameter(torch.ones(3))
    net[2].weight.requires_grad_(False)
    net.rate_scales = {"4.bias": 0.0, "4.": 3.0, "0.bias": 0.5}
    return net.to(device, dtype)


def images(seed, dtype=torch.float64):
    return torch.randn((4, 2, 3, 3), dtype=dtype, generator=torch.Generator().manual_seed(seed))


def settings(rule):
    return OptimizerConfig(rule=rule, weight_decay=0.05, beta2=0.9)


def updater_for(net, rule, world, stage):
    with patch.object(flat, "BUCKET_ELEMENTS", 40):
        return make_updater(net, settings(rule), net.unused.dtype, world, stage)


def backward(net, updater, rows):
    net(rows).square().mean().backward(inputs=updater.parameters)


def own_rows(step, net, world):
    return images(step).chunk(world.size)[world.rank].to(net.unused)


def take_steps(net, updater, world, steps):
    for step in steps:
        updater.set_learning_rate(0.1 / (1 + step))
        backward(net, updater, own_rows(step, net, world))
        updater.collect()
        updater.apply()


def assert_torchs_state(updater, rule, steps, tolerance=1e-12):
    net = network()
    trained = {name: parameter for name, parameter in net.named_parameters() if parameter.requires_grad}
    groups = [{"params": [parameter]} for parameter in trained.values()]
    if rule == "sgd":
        plain = torch.optim.SGD(groups, momentum=0.9, weight_decay=0.05, nesterov=True)
    else:
        plain = torch.optim.AdamW(groups, betas=(0.9, 0.9), weight_decay=0.05)
    for step in range(steps):
        for group, (name, parameter) in zip(plain.param_groups, trained.items(), strict=True):
            group["lr"], parameter.grad = 0.1 / (1 + step) * SCALES.get(name, 1), torch.zeros_like(parameter)
        net(images(step)).square().mean().backward()
        plain.step()
    kinds = {"": "momentum_buffer"} if rule == "sgd" else {"mean/": "exp_avg", "square/": "exp_avg_sq"}
    state = {kind + name: plain.state[p][key] for kind, key in kinds.items() for name, p in trained.items()}
    state |= {"updates": torch.tensor(steps)} if rule == "adamw" else {}
    torch.testing.assert_close(
        (updater.weights(), updater.momentum()), (net.state_dict(), state),
        rtol=0, atol=tolerance, check_device=False, check_dtype=False,
    )  # fmt: skip
    assert torch.equal(updater.weights()["2.weight"].cpu().float(), network()[2].weight.float())


def check_steps_and_state(world, rule, stage):
    """Trial steps are undone, with no state and with some, and the state moves to another layout."""
    net = network(world.device)
    updater = updater_for(net, rule, world, stage)
    initial = copy.deepcopy(updater.weights())
    take_steps(net, updater, world, [7])
    updater.load(initial, {})
    take_steps(net, updater, world, [0, 1])
    saved = copy.deepcopy((updater.weights(), updater.momentum()))
    take_steps(net, updater, world, [8])
    updater.load(*saved)
    take_steps(net, updater, world, [2])
    assert_torchs_state(updater, rule, 3)

    net[2].weight.detach().zero_()
    replacement = updater_for(net, rule, world, STAGES[STAGES.index(stage) - 1])
    replacement.load(*saved)
    take_steps(net, replacement, world, [2, 3])
    assert_torchs_state(replacement, rule, 4)


def check_float32(world, rule, stage):
    """Only here does DeepSpeed run as it comes, scattering its sums."""
    net = network(world.device, torch.float32)
    updater = updater_for(net, rule, world, stage)
    take_steps(net, updater, world, range(3))
    assert_torchs_state(updater, rule, 3, tolerance=1e-4 if world.device.type == "cuda" else 1e-5)


def check_discarding(world, stage):
    def fail(_):
        raise IndexError("planted")

    net = network(world.device)
    updater = updater_for(net, "sgd", world, stage)
    for step, place in enumerate((net[4].bias, net[2].bias, net[0].weight, "collect", "apply")):
        if isinstance(place, str):
            backward(net, updater, own_rows(9, net, world))
            if place == "apply":
                updater.collect()
        else:
            with place.register_hook(fail), pytest.raises(IndexError):
                backward(net, updater, own_rows(9, net, world))
        updater.discard()
        take_steps(net, updater, world, [step])
    assert_torchs_state(updater, "sgd", 5)
