"""Whole runs and each method's step on the GPU's default path, against the CPU's in float64."""

from dataclasses import replace

import pytest
import torch

from fastecb.engine.bench.workload import Workload, refuse_fallback
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.made_up import made_up_batch
from fastecb.engine.execution.stepper import Stepper
from fastecb.engine.methods import METHODS
from fastecb.engine.methods.base import Copy
from fastecb.engine.methods.registry import choose
from fastecb.engine.methods.source_only import SourceOnly
from fastecb.engine.runs.storage import within
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from fastecb.kernels import cross_entropy
from tests import toy
from tests.runs import Listener, assert_same_weights

pytestmark = pytest.mark.gpu
TOY, CPU, GPU = Workload(toy=True), World(torch.device("cpu")), World(torch.device("cuda", 0))
EVERY_METHOD = {name: {"method.name": name} for name in METHODS} | toy.OUTSIDE_METHODS | toy.PAPERS_METHODS


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_a_method_is_captured_and_gives_the_cpus_weights(name):
    settings = {key.removeprefix("method."): value for key, value in EVERY_METHOD[name].items()}
    config = replace(TOY.config(precision="fp64"), method=choose(settings["name"], settings))
    config = replace(config, schedule=replace(config.schedule, adapt_steps=4))
    plain, fast = (Learner(config, TOY.modules(), world) for world in (CPU, GPU))
    batch = made_up_batch(plain, "adapt")
    for learner in (plain, fast):  # so that the chosen rows count
        if "labels" in learner.networks.state:
            learner.networks.state["labels"].fill_(1)
    for learner in (plain, fast):
        on_device = batch.map(lambda tensor, device=learner.world.device: tensor.to(device))
        stepper = Stepper(learner, "adapt", on_device, warn=refuse_fallback)
        stepper(0), stepper(2)
    assert stepper.captured == (name not in ("decota", "bnm"))
    torch.testing.assert_close(fast.state(), plain.state(), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    ("backend", "method"),
    [
        ("cache", "flexmatch"),
        ("pillow", "pairs"),
        ("cache", "star"),
        pytest.param("pillow", "gsde", marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_goes_on_to_the_cpus_weights(toy_config, backend, method):
    settings = EVERY_METHOD[method] | {
        "data.backend": backend,
        "model.vit": None,
        "runtime.precision": "fp64",
        "schedule.warmup_steps": 1,
        "schedule.batch_size": 2,
    }
    plain, fast = toy_config(settings, "plain"), toy_config(settings | {"runtime.device": "cuda"}, "fast")
    expected = train(plain)
    with pytest.raises(Interrupted):
        train(fast, Listener(("adapt", 2)))
    result = train(fast)
    assert not result["warnings"] and result["fast_paths"]["cuda_graph"] == {"adapt": True}
    assert {check["outcome"] for check in result["step_check"].values()} == {"agrees"}
    assert result["selected"] == expected["selected"]
    assert_same_weights(plain, fast, 1e-8)


def test_two_cnns_side_by_side_share_no_stream_with_each_other_or_the_capture(monkeypatch):
    """If they did, one's gradients could be overwritten before its update had read them."""

    class Twins(SourceOnly):
        def extra_branches(self):
            return {"twin": Copy("cnn", learns=True)}

        def adapt(self, step, batch):
            def supervise(name):
                branch = step.branches[name]
                step.update(name, cross_entropy(branch(batch.labeled), batch.labels), *branch)

            step.independently(lambda: supervise("twin"), lambda: supervise("cnn"))

    monkeypatch.setitem(METHODS, "twins", Twins)
    learner = Learner(replace(TOY.config(precision="fp64"), method=choose("twins", {})), TOY.modules(), GPU)
    streams, used = learner.streams, set()
    start = streams.start_weight_gradient

    def noting(*arguments):
        start(*arguments)
        if torch.cuda.is_current_stream_capturing():
            used.update((torch.cuda.current_stream(), *streams._in_use))

    monkeypatch.setattr(streams, "start_weight_gradient", noting)
    stepper = Stepper(learner, "adapt", TOY.batch(GPU, torch.float64), warn=refuse_fallback)
    stepper(0), stepper(1)
    assert len(used) == 4 and streams.capture in used
    torch.testing.assert_close(*(within(learner.state(), f"{name}.") for name in ("twin", "cnn")))


def test_float32_keeps_torchs_tf32_convolutions():
    before = torch.backends.cudnn.allow_tf32
    Learner(TOY.config(precision="fp32"), TOY.modules(), GPU)
    assert torch.backends.cudnn.allow_tf32 == before
