import math
import struct

import numpy as np
import pytest
import torch

from benchmarks.resources import TARGETS, compile_in_subprocess
from fastecb.kernels.network.adamw import adamw_step, new_counts
from fastecb.kernels.network.learning_rates import LearningRates
from fastecb.kernels.network.sgd import nesterov_step

RATE, SIZE = 0.013, 5000
# The sizes and scales of neighbouring groups, whose ends fall inside the kernels' blocks.
GROUPS = {"one": [(SIZE, 1)], "several": [(70, 1), (2930, 10), (1, 0), (1500, 0.3), (499, 1)]}


def check_steps(rule, groups, device, dtype=torch.float64, beta2=0.999, tolerance=1e-14):
    torch.manual_seed(0)
    sizes, scales = zip(*GROUPS[groups], strict=True)
    weights = torch.randn(SIZE, dtype=dtype).to(device)
    first, second, counts = torch.zeros_like(weights), torch.zeros_like(weights), new_counts(weights)
    low = torch.zeros_like(weights, dtype=torch.float16)
    rates = LearningRates(weights, list(zip(np.cumsum(sizes)[:-1].tolist(), scales[1:], strict=True)))
    parts = [part.to("cpu", torch.float64, copy=True).requires_grad_() for part in weights.split(sizes)]
    plain_groups = [{"params": [part], "lr": RATE * scale} for part, scale in zip(parts, scales, strict=True)]
    if rule == "sgd":
        plain = torch.optim.SGD(plain_groups, momentum=0.9, weight_decay=0.05, nesterov=True)
    else:
        plain = torch.optim.AdamW(plain_groups, betas=(0.9, beta2), weight_decay=0.05)
    rates.base.fill_(RATE)
    for _ in range(3):
        grads = torch.randn(SIZE, dtype=dtype) * 10.0 ** -torch.randint(10, (SIZE,))  # down past epsilon
        grads[::7] = 0
        for part, grad in zip(parts, grads.double().clone().split(sizes), strict=True):
            part.grad = grad
        plain.step()
        grads = grads.to(device)
        if rule == "sgd":
            nesterov_step(weights, grads, first, low, rates, momentum=0.9, weight_decay=0.05)
        else:
            adamw_step(
                weights, grads, first, second, counts, low, rates, betas=(0.9, beta2), weight_decay=0.05
            )
    torch.testing.assert_close(weights.cpu().double(), torch.cat(parts).detach(), rtol=0, atol=tolerance)
    torch.testing.assert_close(low, weights.half())
    assert rule == "sgd" or counts[:3].tolist() == [3, 3, 3]


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("rule", ["sgd", "adamw"])
def test_a_kernel_takes_torchs_steps(rule, groups, kernel_device):
    check_steps(rule, groups, kernel_device)


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("rule", ["sgd", "adamw"])
def test_a_cpu_takes_torchs_steps(rule, groups):
    check_steps(rule, groups, torch.device("cpu"))


def test_adamws_first_steps_are_right_in_float32_at_the_largest_beta(kernel_device):
    for device in (kernel_device, torch.device("cpu")):
        check_steps("adamw", "one", device, torch.float32, beta2=0.999999, tolerance=1e-6)


@pytest.mark.slow
def test_the_kernels_compile_for_every_target_with_no_spills():
    found = compile_in_subprocess("tests.kernels.network.update_launches:launch_all")
    assert len(found) == 6 * len(TARGETS)
    assert not [entry[:5] for entry in found if entry.spill_bytes or entry.shared_bytes >= 99 * 1024]


@pytest.mark.slow
def test_in_float64_the_compiled_constants_are_float64_too():
    found = compile_in_subprocess("tests.kernels.network.update_launches:launch_all_in_float64", [86])
    code = "".join(entry.ptx for entry in found)
    for constant in (0.9, 5e-4, 0.8, 1 - 0.8, 0.999, 1 - 0.999, 0.05, 1e-8, math.log(0.999)):
        assert f"0d{struct.pack('>d', constant).hex().upper()}" in code
        assert f"0d{struct.pack('>d', float(np.float32(constant))).hex().upper()}" not in code
