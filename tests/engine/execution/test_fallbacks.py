"""What a step gives up where the machine fails it, and what it must not give up."""

import itertools

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World, join_world
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.stepper import Stepper, release_memory
from fastecb.engine.inference import assessing
from fastecb.engine.training.run import train
from fastecb.kernels.launch import CompileError, uses_kernels
from tests.runs import Listener

TOY, GPU = Workload(toy=True), World(torch.device("cuda", 0))


def two_steps(world=GPU, plant=lambda learner: None, **runtime):
    learner, messages = Learner(TOY.config(precision="fp64", **runtime), TOY.modules(), world), []
    plant(learner)
    stepper = Stepper(learner, "warmup", TOY.batch(world, torch.float64), warn=messages.append)
    stepper(0), stepper(1)
    return learner.state(), messages, stepper


def assert_right(state):
    expected = two_steps(World(torch.device("cpu")))[0]
    torch.testing.assert_close(state, expected, rtol=1e-8, atol=1e-11)


def failing_in_backward(error, when=torch.cuda.is_current_stream_capturing):
    """At the CNN's first layer, when all the other gradients are on their way."""

    def plant(learner):
        def fail(_):
            if when():
                raise type(error)(*error.args)  # a fresh one, as its traceback holds the step's graph

        learner.modules["cnn"].conv1.weight.register_hook(fail)

    return plant


@pytest.fixture
def no_compiler(monkeypatch):
    def fail(*_, **__):
        raise CompileError("RuntimeError: Failed to find C compiler")

    monkeypatch.setattr("fastecb.kernels.launch._enabled", True)  # so that it is put back
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", fail)


@pytest.fixture
def one_rank():
    with join_world(TOY.config(device="cuda", force_distributed=True).runtime) as world:
        yield world


def broken_compiler(monkeypatch, error):
    def compiled(*_):
        raise error

    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled)


def test_a_compiler_that_was_asked_for_by_name_and_fails_stops_the_run(toy_config, monkeypatch):
    broken_compiler(monkeypatch, BackendCompilerFailed(print, OSError("no compiler"), None))
    with pytest.raises(
        InputError, match=r"runtime.fusion=compile cannot be compiled here \(OSError: no compiler"
    ):
        train(toy_config({"runtime.fusion": "compile"}))


def test_an_ordinary_error_is_no_reason_to_fall_back(toy_config, monkeypatch):
    broken_compiler(monkeypatch, IndexError("a bug"))
    with pytest.raises(IndexError, match="a bug"):
        train(toy_config({"runtime.fusion": "compile"}))


def test_fused_kernels_asked_for_by_name_must_serve_both_networks(toy_config, kernel_device):
    settings = {"runtime.fusion": "triton", "model.cnn": "resnet18d", "runtime.device": kernel_device.type}
    with pytest.raises(InputError, match=r"runtime.fusion=triton cannot serve model.cnn"):
        train(toy_config(settings))


def test_fused_kernels_are_refused_on_a_cpu(toy_config):
    with pytest.raises(InputError, match="needs a GPU"):
        train(toy_config({"runtime.fusion": "triton"}))


@pytest.mark.gpu
def test_without_a_compiler_a_run_warns_once_and_ends_right(no_compiler, toy_config):
    short = {"schedule.warmup_steps": 1, "schedule.adapt_steps": 1, "runtime.precision": "fp64"}
    result = train(toy_config(short | {"runtime.device": "cuda"}))
    (warning,) = result["warnings"]
    assert "Failed to find C compiler" in warning and not result["fast_paths"]["triton_kernels"]
    assert_right(two_steps()[0])


@pytest.mark.gpu
def test_without_a_compiler_fused_kernels_asked_for_by_name_stop_the_run(no_compiler):
    with pytest.raises(InputError, match=r"fusion=triton cannot be compiled here .*C compiler"):
        two_steps(fusion="triton")
    assert uses_kernels(torch.ones(1, device="cuda"))


@pytest.mark.gpu
def test_without_a_compiler_eval_gives_the_same_figure(no_compiler, toy_config):
    short = {"schedule.warmup_steps": 2, "schedule.adapt_steps": 0}
    result, listener = train(toy_config(short)), Listener()
    assert (
        assessing.evaluate(toy_config().output, None, {"runtime.device": "cuda"}, listener)["accuracy"]
        == result["selected"]["cnn"]
    )
    assert sum("C compiler" in message for message in listener.messages) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("good_steps", [0, 1], ids=["eager", "captured"])
@pytest.mark.parametrize("error", [IndexError("a bug"), RuntimeError("a bug in CUDA capture")], ids=repr)
def test_a_bug_is_not_taken_for_the_machines_doing(error, good_steps):
    steps = itertools.count()
    with pytest.raises(type(error), match="a bug"):
        two_steps(plant=failing_in_backward(error, lambda: next(steps) >= good_steps))


@pytest.mark.gpu
def test_a_planted_fault_in_a_capture_is_named_by_its_first_cause():
    def plant(learner):
        learner.modules["cnn_head"].register_forward_hook(lambda _, __, x: x + 0 * x.sum().item())

    state, (message,), stepper = two_steps(plant=plant)
    assert not stepper.captured and "previous error" not in message and "without the CUDA graph" in message
    assert_right(state)
    assert torch.rand(1, device="cuda").item() < 1  # the generator has left capture mode


@pytest.mark.gpu
def test_a_capture_with_a_planted_fault_hands_back_its_memory():
    size = 2**28

    def reads_a_value(*_):
        torch.empty(size, dtype=torch.uint8, device="cuda")
        torch.ones(1, device="cuda").item()

    def held():
        release_memory()
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    before = held()
    (message,) = two_steps(plant=lambda it: it.modules["cnn_head"].register_forward_hook(reads_a_value))[1]
    assert "without the CUDA graph" in message and held() < before + size / 2


@pytest.mark.gpu
@pytest.mark.parametrize("distributed", [False, pytest.param(True, marks=pytest.mark.nccl)])
def test_the_gradient_is_right_after_a_capture_fails_in_backward(distributed, request, monkeypatch):
    monkeypatch.setattr("fastecb.engine.optim.flat.BUCKET_ELEMENTS", 2**10)
    world = request.getfixturevalue("one_rank") if distributed else GPU
    plant = failing_in_backward(torch.OutOfMemoryError("planted"))
    state, (message,), stepper = two_steps(world, plant, batch_norm="per_rank")
    assert not stepper.captured and "without streams and the CUDA graph" in message
    assert_right(state)


@pytest.mark.gpu
@pytest.mark.nccl
def test_the_gradient_is_right_where_nccl_cannot_be_captured(one_rank, monkeypatch):
    start_mean = one_rank.start_mean

    def refusing(tensor):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("planted")
        return start_mean(tensor)

    monkeypatch.setattr(one_rank, "start_mean", refusing)
    state, (message,), stepper = two_steps(one_rank)
    assert not stepper.captured and "planted" in message
    assert_right(state)


@pytest.mark.gpu
def test_short_memory_costs_the_streams_before_the_graph():
    def plant(learner):
        failing_in_backward(torch.OutOfMemoryError("planted"), lambda: learner.streams.enabled)(learner)

    state, (message,), stepper = two_steps(plant=plant)
    assert stepper.captured and message.endswith("without streams.")
    assert_right(state)


@pytest.mark.gpu
def test_a_step_that_fits_in_no_way_fails():
    with pytest.raises(torch.OutOfMemoryError):
        two_steps(plant=failing_in_backward(torch.OutOfMemoryError("planted"), lambda: True))
