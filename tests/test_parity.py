"""The method is the paper's: every trace of the authors' trainer is reproduced to 1e-8 in float64."""

import pytest
import torch

from fastecb.engine.bench.authors import LiteralTrainer
from fastecb.engine.distributed.world import World
from fastecb.kernels.launch import record_launches
from tests.traces import FOLDER, TRACES, Trace

CPU = World(torch.device("cpu"))
every_trace = pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
slow_in_the_interpreter = (lambda test: test) if torch.cuda.is_available() else pytest.mark.slow


def world_on(device):
    return World(torch.device("cuda", 0)) if device.type == "cuda" else CPU


def test_the_folder_has_traces():
    assert TRACES, f"no *.safetensors in {FOLDER}"


@every_trace
@pytest.mark.parametrize("lean", [True, False], ids=["lean", "literal"])
def test_with_the_reference_losses(path, lean, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with record_launches() as launches:
        Trace.open(path).replay(CPU, lean=lean)
    assert not launches


@slow_in_the_interpreter
@every_trace
def test_through_the_triton_losses_and_optimiser(path, kernel_device):
    with record_launches() as launches:
        Trace.open(path).replay(world_on(kernel_device), fusion="none", cuda_graph=False, streams=False)
    assert any("network" not in launch.kernel.fn.__module__ for launch in launches)


@slow_in_the_interpreter
@every_trace
def test_through_the_fused_encoders(path, kernel_device, monkeypatch):
    """On a GPU this is the default path: fused, on several streams, in one graph."""
    if kernel_device.type == "cpu":  # the interpreter's time goes by the number of programs
        monkeypatch.setattr("fastecb.kernels.network.tiling.TILE_ELEMENTS", 2**15)
        monkeypatch.setattr("fastecb.kernels.network.stem_conv.BLOCK_SQUARES", 2**12)
        monkeypatch.setattr("fastecb.kernels.network.channel_tiling.TILE_BYTES_PER_WARP", 2**14)
    _, stepper = Trace.open(path).replay(world_on(kernel_device), fusion="triton")
    assert stepper.captured == (kernel_device.type == "cuda")


@every_trace
def test_the_benchmarks_baseline(path):
    trace = Trace.open(path)
    trainer = LiteralTrainer(trace.config(), trace.modules())
    losses, kept = [], []
    for step in range(trace.setup["iterations"]):
        losses.append(trainer.step(trace.setup["phase"], trace.batch(step, CPU), step))
        kept.append([int(rows) for rows in trainer.kept])
    trace.judge(trainer.modules.state_dict(), losses, kept)


@every_trace
@pytest.mark.parametrize("key", ["initial.cnn_head.fc2.weight", "final.vit_head.fc1.weight"])
def test_a_trace_with_one_weight_altered_fails(path, key):
    trace = Trace.open(path)
    trace.tensors[key].view(-1)[0] += 1e-4
    with pytest.raises(AssertionError, match="are off by"):
        trace.replay(CPU)
