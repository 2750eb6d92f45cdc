"""No step may take more launches than it does now. `make census` shows them by name."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastecb.engine.bench.counting import META, meta_step
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World
from fastecb.kernels.launch import record_launches


class Work(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.count += not (func.is_view or "empty" in name or name == "_unsafe_view")
        return func(*args, **(kwargs or {}))


def launches_of(step):
    """Our kernels, and each of torch's operators that is neither a view nor an allocation."""
    with Work() as work, record_launches() as kernels:
        step()
    return work.count + len(kernels)


@pytest.mark.parametrize(
    ("workload", "phase", "most"),
    [
        pytest.param(Workload(), "adapt", 3255, id="ssda"),
        pytest.param(Workload("resnet50", uda=True), "adapt", 4105, id="uda", marks=pytest.mark.slow),
        pytest.param(Workload(), "warmup", 814, id="warmup"),
    ],
)
def test_at_the_papers_size(workload, phase, most):
    """More than on a GPU, since the meta device takes attention apart."""
    assert launches_of(meta_step(workload, phase, World(META))) <= most


@pytest.mark.gpu
def test_with_the_casts_that_only_bf16_has():
    stepper, _, _ = Workload(toy=True).stepper(
        World(torch.device("cuda", 0)), "warmup", precision="bf16", cuda_graph=False
    )
    assert launches_of(stepper.run_prepared) <= 195
