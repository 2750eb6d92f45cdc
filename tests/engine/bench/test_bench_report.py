import re
import subprocess
import sys

import pytest
import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.bench import ladder
from fastecb.engine.bench.report import bench
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World

CPU = World(torch.device("cpu"))
TIMES = r"[\d.]+ \([\d.]+ to [\d.]+\)"


@pytest.fixture
def scripted(monkeypatch):
    """Rungs that do nothing, and a clock by which the nth timed step takes n ms."""
    clock = iter(range(1, 100))
    monkeypatch.setattr(ladder, "build_rung", lambda *_: lambda: None)
    monkeypatch.setattr(ladder, "milliseconds", lambda *_: next(clock))
    monkeypatch.setattr(ladder, "step_flops", lambda *_, **__: 10**12)


@pytest.mark.slow
@pytest.mark.parametrize("cnn", ["resnet34", "resnet50"])
def test_the_report_times_every_rung_and_names_the_machine(cnn):
    text, complete = bench(cnn, None, "cpu", toy=True)
    assert complete and f"torch {torch.__version__}" in text and f"cnn {cnn}" in text
    assert re.findall(rf"\| `(\w+)` +\| {TIMES} +\| {TIMES} +\|", text) == list(ladder.CPU_LADDER)


def test_rungs_take_turns_and_a_cpu_has_no_share_of_peak(scripted):
    result = ladder.measure(Workload(), CPU, ("authors", "fastecb"))
    assert result["warmup_step_ms"] == {"authors": 3, "fastecb": 4}
    assert result["adapt_spread_ms"] == {"authors": [7, 11], "fastecb": [8, 12]}
    assert not [key for key in result if "peak" in key]


def test_a_rung_that_fails_is_reported_and_the_rest_are_timed(scripted, monkeypatch):
    def build(name, workload, world, phase):
        if (name, phase) == ("authors", "adapt"):
            raise torch.OutOfMemoryError("out of\n`memory`")
        return lambda: None

    monkeypatch.setattr(ladder, "build_rung", build)
    text, complete = bench("resnet34", 2, "cpu")
    assert not complete and "batch_size 2" in text
    assert re.search(rf"`authors` +\| {TIMES} +\| failed", text)
    assert re.search(rf"`fastecb` +\| {TIMES} +\| {TIMES}", text)
    assert text.endswith("- `authors` in adapt failed: `OutOfMemoryError: out of 'memory'`")
    with pytest.raises(torch.OutOfMemoryError):
        ladder.measure(Workload(), CPU, ladder.CPU_LADDER)


@pytest.mark.parametrize(("cnn", "size"), [("vgg", 4), ("resnet34", 0), ("resnet34", 10**9)])
def test_a_bad_option_is_named(cnn, size):
    with pytest.raises(InputError, match="--cnn" if size == 4 else "--batch-size"):
        bench(cnn, size, "cpu")


def test_in_uda_only_the_source_is_labelled():
    batch = Workload(toy=True, uda=True).batch(CPU, torch.float32)
    assert {len(tensor) for tensor in batch.tensors().values()} == {batch.source_count}


@pytest.mark.slow
def test_it_needs_nothing_that_the_wheel_leaves_out(tmp_path):
    program = (
        "import sys; sys.modules.update(benchmarks=None, tests=None); import fastecb.engine.bench.report"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_the_command_keeps_progress_out_of_the_report(scripted, capsys):
    from fastecb.engine.cli import app

    app(["bench", "--device", "cpu", "--cnn", "resnet50"], standalone_mode=False)
    output = capsys.readouterr()
    assert output.out.startswith("- Hardware: ") and "turn 3 of 3" in output.err
    assert "cnn resnet50" in output.out and "turn 1" not in output.out
