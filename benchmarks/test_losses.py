"""Forward plus backward of each loss. Without a GPU: counts and compiled resources, and no times."""

import pytest
import torch

from benchmarks.loss_cases import PAIRS, SEGMENTATION, Case, contenders, make_step
from benchmarks.loss_counts import count_on_meta, kernel_resources
from benchmarks.losses import time_on_gpu
from benchmarks.resources import SHARED_MEMORY_LIMIT

SIZES = [(32, 31), (32, 126), (96, 345), (1024, 1000), (4096, 1000), (4096, 50_000)]
GPU = torch.device("cuda")


def name_of(case):
    return f"{case.loss}-{'x'.join(map(str, (case.rows, case.classes, *case.pixels)))}"


def entries(device):
    cases = [*(Case(loss, *size) for loss in PAIRS for size in SIZES), *SEGMENTATION]
    return [
        pytest.param(case, contender, id=f"{name_of(case)}-{contender}")
        for case in cases
        for contender in contenders(case, device)
    ]


@pytest.mark.parametrize(("case", "contender"), entries(torch.device("meta")))
def test_counts(case, contender, record_property):
    counts = count_on_meta(case, contender)
    if contender == "fastecb":
        counts |= kernel_resources(case)
        assert counts["shared_bytes"] < SHARED_MEMORY_LIMIT
    for name, value in counts.items():
        record_property(name, value)


if torch.cuda.is_available():

    @pytest.mark.parametrize(("case", "contender"), entries(GPU))
    @pytest.mark.benchmark(max_time=0.1)
    def test_times(case, contender, benchmark):
        expected = make_step(case, "eager", case.inputs(GPU))()[0].detach()
        step = make_step(case, contender, case.inputs(GPU))
        torch.testing.assert_close(step()[0].detach(), expected, rtol=1e-4, atol=0)

        def synchronised_step():
            step()
            torch.cuda.synchronize()

        benchmark.group = name_of(case)
        benchmark.extra_info.update(time_on_gpu(step))
        if contender in ("eager", "fastecb"):
            benchmark.extra_info.update(count_on_meta(case, contender))
        benchmark(synchronised_step)
