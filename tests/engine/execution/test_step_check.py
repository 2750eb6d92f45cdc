"""The check before each phase passes right steps, and catches planted wrong ones."""

import pytest
import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.rounding import ALLOWED_RATIO, nudged, outcome, worst_ratio
from fastecb.engine.execution.step_check import checked_stepper, first_rows
from fastecb.kernels.network import gelu

TOY, CPU, GPU = Workload(toy=True), World(torch.device("cpu")), World(torch.device("cuda", 0))


def check(world=GPU, phase="warmup", plant=lambda learner: None, **runtime):
    learner, messages = Learner(TOY.config(**runtime), TOY.modules(), world), []
    plant(learner)
    before, batch = learner.state(), TOY.batch(world, learner.dtype)
    stepper, record = checked_stepper(learner, phase, 0, batch, lambda: None, messages.append)
    torch.testing.assert_close(learner.state(), before, rtol=0, atol=0)
    return stepper, record, messages, learner


@pytest.fixture
def wrong_gelu(monkeypatch):
    """The backward kernel's partial sums, from which a bias gets its gradient, come out a third short."""
    total = gelu.total
    monkeypatch.setattr(gelu, "total", lambda partials: total(partials) * (2 / 3))


@pytest.mark.parametrize("seed", range(5))
def test_a_gap_counts_by_the_rounding_of_its_own_part(seed):
    generator = torch.Generator().manual_seed(seed)
    before = {
        f"blocks.{n}.{kind}": torch.ones(size) for n in (0, 1) for kind, size in (("w", 10**5), ("b", 64))
    }
    move = {name: torch.randn(tensor.shape, generator=generator) for name, tensor in before.items()}

    def step(bias_scale=1.0):
        after = {
            name: 1 + change * (bias_scale if name.endswith("b") else 1)
            + 0.01 * torch.randn(change.shape, generator=generator)
            for name, change in move.items()
        }  # fmt: skip
        return outcome(before, after, torch.ones(1))

    plain, others = step(), [step(), step()]
    assert worst_ratio(step(), plain, others, torch.bfloat16)[0] < 1.3
    for wrong in (0.9, torch.nan):
        ratio, where = worst_ratio(step(wrong), plain, others, torch.bfloat16)
        assert ratio > ALLOWED_RATIO and where == "blocks.b"


def test_a_nudge_is_smaller_than_bf16s_rounding_and_spares_a_methods_tables():
    state = {"cnn.w": torch.randn(10_000), "cnn.count": torch.tensor(5), "state.table": torch.ones(4)}
    moved = nudged(state, torch.bfloat16, 1)
    assert 0.02 < (moved["cnn.w"].bfloat16() != state["cnn.w"].bfloat16()).float().mean() < 0.1
    assert moved["cnn.count"] == 5 and moved["state.table"].eq(1).all()


def test_fewer_rows_are_taken_from_each_set():
    batch = TOY.batch(CPU, torch.float32)
    cut = first_rows(batch, 3)
    assert torch.equal(cut.labeled[cut.target_rows], batch.labeled[batch.target_rows][:3])
    assert torch.equal(cut.labels, batch.labels[[0, 1, 2, 4, 5, 6]]) and torch.equal(cut.weak, batch.weak[:3])


@pytest.mark.parametrize("scale", [1.0, 1.1])
def test_a_compiled_step_is_checked_on_a_cpu_too(monkeypatch, scale):
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda x: function(x) * scale)
    if scale == 1:
        assert check(CPU, precision="fp32", fusion="compile")[1]["gap_over_rounding"] == 0
    else:
        with pytest.raises(InputError, match="With the fused layers, the step differs"):
            check(CPU, precision="fp32", fusion="compile")


@pytest.mark.gpu
@pytest.mark.parametrize(("phase", "precision"), [("warmup", "bf16"), ("adapt", "bf16"), ("warmup", "fp32")])
def test_the_default_step_agrees(phase, precision):
    stepper, record, messages, _ = check(phase=phase, precision=precision)
    assert stepper.captured and not messages
    assert record["outcome"] == "agrees" and 0 < record["gap_over_rounding"] < ALLOWED_RATIO / 2


@pytest.mark.gpu
def test_a_wrong_layer_is_caught_in_bf16_and_given_up_in_both_phases(wrong_gelu):
    stepper, record, (message,), learner = check(precision="bf16")
    assert (record["outcome"], record["given_up"]) == ("differs", "the fused layers")
    assert "vit.blocks.mlp.fc1.bias" in message
    assert stepper.captured and set(learner.fusion.values()) == {"none"} == {learner.paths["adapt"].fusion}


@pytest.mark.gpu
def test_a_wrong_layer_that_was_asked_for_by_name_stops_the_run(wrong_gelu):
    with pytest.raises(InputError, match=r"With runtime.fusion=auto"):
        check(precision="bf16", fusion="triton", streams=False, cuda_graph=False)


@pytest.mark.gpu
def test_a_wrong_loss_kernel_costs_all_the_kernels(monkeypatch):
    from fastecb.kernels.network import head_losses

    fused = head_losses._fused
    monkeypatch.setattr("fastecb.kernels.launch._enabled", True)  # so that it is put back
    monkeypatch.setattr(head_losses, "_fused", lambda y, scale, *head: fused(y, scale / 2, *head))
    _, record, _, learner = check(precision="bf16", fusion="none", streams=False)
    assert "Triton's kernels" in record["given_up"] and not learner.fast_paths()["triton_kernels"]


@pytest.mark.gpu
def test_a_graph_that_freezes_a_host_value_is_given_up():
    def plant(learner):
        def scale(_, __, logits):
            return logits * (0.5 if torch.cuda.is_current_stream_capturing() else 1)

        learner.modules["cnn_head"].register_forward_hook(scale)

    stepper, record, _, _ = check(plant=plant, precision="bf16", fusion="none", streams=False)
    assert record["given_up"] == "the CUDA graph" and not stepper.captured


@pytest.mark.gpu
def test_where_the_plain_step_does_not_fit_fewer_rows_are_compared():
    def plant(learner):
        def exhaust(_, inputs):  # the fused pass does not call the module
            if len(inputs[0]) > 4:
                raise torch.OutOfMemoryError("planted")

        learner.modules["cnn"].register_forward_pre_hook(exhaust)

    stepper, record, messages, _ = check(plant=plant, precision="fp64")
    assert (record["outcome"], record["rows"], messages) == ("agrees", 2, [])
    assert stepper.captured and stepper.path.fusion == "auto"
