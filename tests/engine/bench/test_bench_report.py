import json
import re
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.bench import ladder, report, results, rungs
from fastecb.engine.bench.apart import Failed, OutOfTime, run_apart
from fastecb.engine.bench.ladder import HEADLINE, Ladder, heats
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World
from fastecb.engine.models.precision import has_bf16
from tests.engine.bench import scripted_rungs

CPU = torch.device("cpu")
TIMES = r"[\d.]+ \([\d.]+ to [\d.]+\)"
TOY = {"cnn": "resnet34", "batch_size": 4, "toy": True}
THREE = ("authors", "autocast_compile", "fastecb")
bench = partial(report.bench, toy=True)


@pytest.fixture(autouse=True)
def builds(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("BUILDS", str(tmp_path / "builds"))
    return lambda: (tmp_path / "builds").read_text().splitlines()


@pytest.fixture
def faults(monkeypatch):
    return lambda faults: monkeypatch.setenv("FAULTS", json.dumps(faults))


@pytest.fixture
def scripted(monkeypatch):
    """The worker runs in this process. Time is up after `scripted["jobs"]` jobs."""
    allowed = {"jobs": 1000}

    def here(target, *arguments, deadline):
        try:
            for number, item in enumerate(rungs.measure(*arguments)):
                if number > allowed["jobs"]:
                    raise OutOfTime
                yield item
        except MemoryError as error:
            cause = " ".join(str(error).split())
        else:
            return
        scripted_rungs.ALIVE.clear()
        raise Failed(cause)

    scripted_rungs.script(monkeypatch.setattr)
    scripted_rungs.ALIVE.clear()
    monkeypatch.setattr(ladder, "run_apart", here)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    with torch.compiler.set_stance("default"), torch._dynamo.config.patch(fail_on_recompile_limit_hit=False):
        yield allowed


def climbed(chosen, record=None, seconds=300):
    climber, lines = Ladder({} if record is None else record, TOY, "cpu", chosen, turns=3), []
    climber.climb(time.monotonic() + seconds, lines.append)
    return climber.record, lines


@pytest.mark.slow
@pytest.mark.parametrize("cnn", ["resnet34", "resnet50"])
def test_the_report_times_every_rung_and_names_the_machine(cnn):
    text, complete = bench(cnn, None, "cpu")
    assert complete and f"torch {torch.__version__}" in text and f"cnn {cnn}" in text
    timed = re.findall(rf"\| `(\w+)` +\| {TIMES} +\| {TIMES} +\|", text)
    assert set(timed) == {*HEADLINE, *(("fastecb_fp32", "autocast_compile") * has_bf16(CPU))}


def test_on_a_gpu_the_headline_comes_first_and_the_profiler_last():
    jobs = Ladder({}, TOY | {"toy": False}, "cuda", heats("cuda", True)).left()
    assert [job[:3] for job in jobs[:10]] == [("time", "adapt", name) for name in HEADLINE] * 5
    assert jobs[10].rung == "autocast_compile"
    kinds = [job.kind for job in jobs]
    assert kinds == sorted(kinds, key=["time", "flops", "launches"].index) and kinds[-1] == "launches"


def test_a_processor_without_bf16_times_none():
    assert heats("cpu", False) == [("adapt", HEADLINE), ("warmup", HEADLINE)]


def test_rungs_are_built_once_and_take_turns(scripted, builds):
    record, lines = climbed([("adapt", HEADLINE), ("adapt", ladder.PEER)])
    assert builds() == ["adapt authors", "adapt fastecb", "adapt autocast_compile"]
    assert [tuple(turn) for turn in record["adapt_turns_ms"]] == [HEADLINE] * 3 + [ladder.PEER] * 3
    assert record["adapt_speedup"] == {"fastecb": {"authors": 6, "autocast_compile": 2}}
    assert lines[1] == "adapt, turn 1 of 3: fastecb 10.0 ms, 6.00x as fast as authors"
    assert not [key for key in record if "peak" in key]


def test_a_ratio_compares_only_times_of_one_turn(scripted):
    slower_day = [{"authors": 600, "fastecb": 100}, {"authors": 700}, {"authors": 800}, {"authors": 900}]
    record, _ = climbed([("adapt", HEADLINE)], {"adapt_turns_ms": slower_day})
    assert len(record["adapt_turns_ms"]) == 6 and record["adapt_speedup"] == {"fastecb": {"authors": 6}}


def test_rungs_that_do_not_fit_together_are_built_for_each_turn(scripted, faults, builds):
    faults({"adapt fastecb": "needs room"})
    record, _ = climbed([("adapt", HEADLINE)])
    assert "failures" not in record and record["adapt_speedup"] == {"fastecb": {"authors": 6}}
    assert builds() == ["adapt authors", "adapt fastecb"] * 4


def test_a_rung_that_fails_is_reported_and_the_rest_are_timed(scripted, faults):
    faults({"adapt authors": "raises"})
    text, complete = bench("resnet34", 2, "cpu")
    assert not complete
    assert re.search(rf"`authors` +\| - +\| {TIMES}", text) and re.search(r"Rung +\| Adaptation", text)
    assert re.search(rf"`fastecb` +\| {TIMES} +\| {TIMES}", text)
    assert text.endswith("- `authors` in adapt failed: `out of 'memory'`")


@pytest.mark.parametrize("changed", [None, "hardware", "versions", "code"])
def test_a_stopped_ladder_goes_on_only_on_the_same_code_and_machine(changed, scripted, monkeypatch):
    run, lines = partial(bench, "resnet34", None, "cpu", rungs=HEADLINE), []
    scripted["jobs"] = 3
    text, complete = run()
    assert not complete and "Adaptation: `fastecb` is 6.00x" in text and "goes on from here" in text
    if changed:
        monkeypatch.setattr(report, "origin", lambda device: results.origin(device) | {changed: {"a": 1}})
    scripted["jobs"] = 1000
    assert run(tell=lines.append)[1] and lines[0].startswith("adapt" if changed else "warmup")
    lines.clear()
    assert run(tell=lines.append)[1] and lines[0].startswith("adapt")


def test_an_edit_changes_the_origin(tmp_path):
    before = results.origin(CPU, tmp_path)
    (tmp_path / "part.py").write_text("x = 1")
    assert results.origin(CPU, tmp_path)["code"] != before["code"]


@pytest.mark.slow
def test_a_rung_that_kills_its_process_loses_no_other(faults, monkeypatch):
    monkeypatch.setattr(ladder, "WORKER", f"{scripted_rungs.__name__}:measure")
    faults({"adapt autocast_compile": "killed"})
    record, _ = climbed([("adapt", THREE)])
    assert record["failures"] == {"`autocast_compile` in adapt": "The process ended: Killed"}
    assert record["adapt_speedup"] == {"fastecb": {"authors": 6}}


def test_work_apart_gives_its_items_and_its_error_and_is_ended_at_the_deadline():
    later = time.monotonic() + 60
    assert list(run_apart("builtins:range", 3, deadline=later)) == [0, 1, 2]
    with pytest.raises(Failed, match="ValueError: invalid literal") as caught:
        list(run_apart("builtins:map", int, ["1", "x"], deadline=later))
    assert "Traceback" in caught.value.log
    with pytest.raises(Failed, match="exit status 3"):
        list(run_apart("os:_exit", 3, deadline=later))
    with pytest.raises(OutOfTime):
        list(run_apart("time:sleep", 600, deadline=time.monotonic() + 0.5))


def test_an_empty_profile_is_a_failure():
    assert rungs.kernel_times(lambda: torch.ones(3), CPU)
    with pytest.raises(RuntimeError, match="saw no kernels"):
        rungs.kernel_times(lambda: None, CPU)


@pytest.mark.parametrize(
    ("option", "given"),
    [
        ("--cnn", {"cnn": "vgg"}),
        ("--batch-size", {"batch_size": 0}),
        ("--batch-size", {"batch_size": 10**9}),
        ("--rung", {"rungs": ["ours"]}),
        ("--phase", {"phases": ["test"]}),
        ("--minutes", {"minutes": float("nan")}),
    ],
)
def test_a_bad_option_is_named(option, given):
    with pytest.raises(InputError, match=option):
        bench(**{"cnn": "resnet34", "batch_size": 4, "device": "cpu"} | given)


def test_in_uda_only_the_source_is_labelled():
    batch = Workload(toy=True, uda=True).batch(World(CPU), torch.float32)
    assert {len(tensor) for tensor in batch.tensors().values()} == {batch.source_count}


@pytest.mark.slow
def test_it_needs_nothing_that_the_wheel_leaves_out(tmp_path):
    program = "import sys; sys.modules.update(benchmarks=None, tests=None); "
    program += "from fastecb.engine.bench import report, rungs"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_the_command_keeps_progress_out_of_the_report(scripted, capsys):
    from fastecb.engine.cli import app

    app(["bench", "--device", "cpu", "--cnn", "resnet50", "--toy"], standalone_mode=False)
    output = capsys.readouterr()
    assert output.out.startswith("- Hardware: ") and "turn 1 of 1" in output.err
    assert "cnn resnet50" in output.out and "turn 1" not in output.out
