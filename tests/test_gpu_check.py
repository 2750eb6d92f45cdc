"""The GPU check stays ready to run, and the docs show what it wrote."""

import json
import os
import re
import subprocess
import sys
import time

import pytest
import torch

from benchmarks import gpu_check, precision, tables
from benchmarks.gpu_check import PARTS, SIDE_BY_SIDE, Check, parse
from benchmarks.skip_uninstalled import REQUIRED
from fastecb.engine.bench import ladder
from fastecb.engine.bench.apart import Failed, OutOfTime
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World, choose_device
from fastecb.engine.execution.learner import Learner
from tests import bare_environment, toy
from tests.conftest import unvalidated_config

TOY = Workload(toy=True)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    python = bare_environment.create(tmp_path_factory.mktemp("bare"), REQUIRED)
    assert subprocess.run([python, "-c", "import pydantic"], capture_output=True).returncode
    return python


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--rehearse", pytest.param("--toy", marks=pytest.mark.gpu)])
def test_every_part_runs_with_only_the_documented_packages(flag, bare_python, tmp_path):
    # The CPU takes the parts that the emulator cannot pass.
    parts = PARTS if flag == "--toy" else ("headline", "profile", "resnet34")
    arguments = f"ARGS={flag} {' '.join(parts)} --minutes 60 --out {tmp_path}"
    command = ["make", "--silent", "gpu-check", f"PYTHON={bare_python}", arguments]
    process = subprocess.run(
        command, cwd=toy.REPOSITORY, env=toy.environment(), capture_output=True, text=True
    )
    print(process.stdout)
    assert process.stdout.startswith("adapt, turn 1 of 1: authors"), process.stderr
    report = json.loads((tmp_path / "rehearsal.json").read_text())
    # In order, but for those that run side by side.
    assert sorted(report["parts"]) == sorted(parts)
    assert all(
        ran == part for ran, part in zip(report["parts"], parts, strict=True) if part not in SIDE_BY_SIDE
    )
    errors = {part: status["error"] for part, status in report["parts"].items() if not status["passed"]}
    # The emulator's profiler sees no kernels, which must fail what rests on it and nothing else.
    empty = "RuntimeError: the profiler saw no kernels"
    unprofiled = {"profile": empty} | dict.fromkeys(("resnet34", "resnet50"), f"Counting launches: {empty}")
    assert errors == (unprofiled if flag == "--toy" and "DRYGPU_MODE" in os.environ else {}), process.stderr
    assert bool(process.returncode) == bool(errors)
    for phase, rungs in ladder.heats("cuda", bf16=True):
        assert set(rungs) <= set(report[f"{phase}_step_ms"])
    if flag == "--toy":
        assert "pydantic" in report["tests"]["skipped_for_want_of"] and "passed" in report["tests"]["summary"]


def test_the_same_command_goes_on_and_leaves_what_failed_or_hangs_for_last(monkeypatch, tmp_path):
    parts, faults, ran = ["traces", "profile", "training", "losses"], {}, []

    def scripted(_, part, *__, deadline):
        ran.append(part)
        if part in faults:
            check.deadline *= faults[part] is not OutOfTime
            raise faults[part]
        yield {"figure": 1}

    def command():
        nonlocal check
        check = Check(parse(["--cpu", "--out", str(tmp_path)]), torch.device("cpu"), time.monotonic() + 60)
        ran.clear()
        return check.run_all(parts), ran

    check = None
    monkeypatch.setattr(gpu_check, "run_apart", scripted)
    faults.update(traces=Failed("planted"), training=OutOfTime)
    assert command() == (False, ["traces", "profile", "training"])
    assert command() == (False, ["training"])
    assert command() == (False, ["losses", "traces", "training"])
    faults.clear()
    assert command() == (True, ["traces", "training"])
    assert json.loads(check.path.read_text())["profile"] == {"figure": 1}
    assert command() == (True, parts)


def test_the_docs_name_the_packages_that_the_check_is_tested_with():
    page = " ".join((toy.REPOSITORY / "docs" / "benchmarks.md").read_text().split())
    assert re.split(", | and ", re.search(r"It needs (.*?)\. ", page)[1]) == list(REQUIRED)


def test_only_the_want_of_an_undocumented_package_skips_a_test(tmp_path):
    child = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import absent_c'], check=True)"
    files = {
        "test_at_import.py": "import absent_a",
        "test_in_a_test.py": "def test_it(): import absent_b",
        "test_in_a_child.py": f"def test_it(): {child}",
        "folder/conftest.py": "import absent_d",
        "folder/test_beside_it.py": "def test_it(): pass",
        "test_our_module.py": "def test_it(): import benchmarks.absent",
        "test_required.py": "def test_it(): raise ImportError(\"No module named 'timm'\")",
        "test_wrong.py": "def test_it(): assert False",
    }
    (tmp_path / "folder").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-ra", "-p", "benchmarks.skip_uninstalled", tmp_path]
    environment = toy.environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    output = subprocess.run(
        command, cwd=toy.REPOSITORY, env=environment, capture_output=True, text=True
    ).stdout
    assert "3 failed, 4 skipped" in output
    assert set(re.findall(r"not installed: absent_(\w)", output)) == set("abcd")


@pytest.mark.parametrize(
    "overrides", [{}, {"method.name": "mme", "model.cnn_kwargs.num_classes": 5, "output": toy.REPOSITORY}]
)
def test_the_toy_config_is_the_same_without_pydantic(overrides):
    from fastecb.engine.config.loading import build_config

    layers = toy.SETTINGS, {"data.root": "images"}, overrides
    assert unvalidated_config(*layers) == build_config(*layers)


def check_precision(batches=3):
    return precision.compare(TOY, World(choose_device("auto")), "warmup", batches)


@pytest.mark.gpu
def test_rounding_alone_stays_well_inside_the_precision_limits():
    assert max(found["error"] / found["limit"] for found in check_precision(9).values()) < 0.75


@pytest.mark.parametrize(("module", "factor"), [("vit", 1.05), ("cnn", 1.25), ("cnn_head", 1.1)])
def test_the_precision_check_sees_a_gradient_that_is_slightly_off(module, factor, monkeypatch):
    build = Learner.__init__

    def build_wrong(learner, config, modules, world):
        build(learner, config, modules, world)
        for parameter in modules[module].parameters():
            parameter.register_hook(lambda gradient: gradient * factor)

    monkeypatch.setattr(Learner, "__init__", build_wrong)
    with pytest.raises(AssertionError, match=f"rounding explains: {{'{module}"):
        check_precision()


@pytest.mark.slow
def test_the_training_core_needs_no_library_of_the_edge():
    blocked = dict.fromkeys(["pydantic", "typer", "rich", "deepspeed", "nvidia.dali"])
    program = f"import sys; sys.modules.update({blocked}); import fastecb.engine.training.run"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_docs_tables_are_those_of_the_result_files():
    stale = [page.name for page in tables.PAGES if page.read_text(encoding="utf-8") != tables.rewritten(page)]
    assert not stale, "run `python -m benchmarks.tables`"
