"""What only a GPU shows: races, graph capture, syncs and the launcher's short cut."""

import pytest
import torch

from benchmarks.loss_cases import EAGER, Case, make_step
from fastecb import kernels
from fastecb.kernels.losses import last_program
from tests.kernels.losses.loss_checks import (
    HEAD,
    check_against_reference,
    inputs_for,
    outputs_of,
    remake,
)

pytestmark = pytest.mark.gpu
# At these sizes the head's products are slow to emulate.
every_loss = pytest.mark.parametrize(
    "loss", [pytest.param(loss, marks=[pytest.mark.slow] * (loss == HEAD)) for loss in EAGER]
)


def step_for(loss, seed=0):
    case = Case(loss, 96, 345)
    inputs = case.inputs("cuda", seed=seed)
    return make_step(case, "fastecb", inputs), inputs


def values(step):
    """Detached, since a live autograd graph ties its leaves to the stream that it ran on."""
    return [tensor.detach() for tensor in step()]


def capture(step, repeats=1):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [values(step) for _ in range(repeats)]
    return graph, outputs


def assert_all_equal(results, expected):
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, result, expected)) for result in results)


@every_loss
@pytest.mark.parametrize(
    ("rows", "classes"), [(32, 31), (96, 345), pytest.param(4096, 1000, marks=pytest.mark.slow)]
)
def test_real_sizes_agree_with_the_reference(loss, rows, classes):
    inputs = inputs_for(loss, "cuda", rows, classes, width=512)
    check_against_reference(loss, inputs, **({"p": 2} if loss == "discrepancy" else {}))


@every_loss
def test_repeats_are_identical_and_never_synchronise(loss):
    step, _ = step_for(loss)
    expected = values(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [values(step) for _ in range(50)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_equal(results, expected)


@every_loss
@pytest.mark.parametrize("warm", [True, False], ids=["warm", "no counters kept"])
def test_a_captured_graph_follows_its_inputs(loss, warm, monkeypatch):
    (step, inputs), (other_step, other_inputs) = step_for(loss), step_for(loss, seed=1)
    expected = values(other_step)
    if not warm:
        monkeypatch.setattr(last_program, "_reserves", {})
    graph, outputs = capture(step)
    graph.replay()
    for value, other in zip(inputs, other_inputs, strict=True):
        if torch.is_tensor(value):
            value.detach().copy_(other.detach())
    graph.replay()
    assert_all_equal(outputs, expected)


@every_loss
def test_two_streams_run_eagerly_and_replay_graphs_at_once(loss):
    steps = [step_for(loss, seed)[0] for seed in range(2)]
    expected = [values(step) for step in steps]
    graphs, results = zip(*(capture(step, repeats=30) for step in steps), strict=True)
    streams = [torch.cuda.Stream() for _ in steps]
    for _ in range(5):
        for stream, graph, step, result in zip(streams, graphs, steps, results, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                result.append(values(step))
    for result, own in zip(results, expected, strict=True):
        assert_all_equal(result, own)


def test_a_misaligned_tensor_and_a_changed_float_are_read_rightly():
    inputs = inputs_for("pseudo_label_loss", "cuda", rows=32, classes=128)
    shifted = [
        remake(value, lambda x: x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)) for value in inputs
    ]
    for tensors, threshold in [(inputs, 0.3), (inputs, 0.9), (shifted, 0.9), (shifted, 0.3)]:
        check_against_reference("pseudo_label_loss", [*tensors[:2], threshold])


@pytest.mark.slow
def test_compiles_with_cuda_graphs():
    _, inputs = step_for("pseudo_label_loss")
    compiled = torch.compile(kernels.pseudo_label_loss, fullgraph=True, mode="reduce-overhead")
    results = [[tensor.clone() for tensor in outputs_of(compiled, inputs)] for _ in range(4)]
    assert_all_equal(results, outputs_of(kernels.pseudo_label_loss, inputs))
