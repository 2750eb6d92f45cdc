"""What commit 76963b5 stored still opens whole. `make_format_2.py` wrote the fixtures, with that commit."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fastecb
from fastecb.engine.runs.folder import RunFolder
from tests.engine.runs.make_format_2 import EARLIER, EXTENSION, FIXTURES, RUNS, train
from tests.engine.runs.test_format_1 import assert_predicts, succeed
from tests.runs import Listener, files

RECORD = json.loads((FIXTURES / "reached" / "record.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The user's folder, as the working directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EARLIER / "images", "images")
    shutil.copy(EARLIER / "resnet18.yaml", ".")
    for path in Path(shutil.copytree(FIXTURES / "runs", "runs")).rglob("*.yaml"):
        path.write_text(path.read_text().replace("/project/", f"{tmp_path}/"))


def assert_reached(run, name):
    expected, weights = RECORD[name], load_file(FIXTURES / "reached" / f"{name}.safetensors")
    state = RunFolder(run.path).checkpoints.newest(pytest.fail).state
    torch.testing.assert_close({key: state[key] for key in weights}, weights, rtol=0, atol=1e-8)
    ends = [expected[key] for key in ("supervised", "warmup", "last")]
    assert [stage["scores"] for stage in run.result["stages"]] == ends
    assert all(run.result[key] == expected[key] for key in ("selected", "selected_stage"))
    assert run.result["head_start"]["variant"] == expected["head_start"]["variant"]
    assert_predicts(run.path, expected["predictions"])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_to_the_weights_that_the_release_reaches(name):
    listener = Listener()
    run = fastecb.train(f"runs/{name}/config.yaml", EXTENSION, progress=False, observers=[listener])
    phase, step = RUNS[name][1] or ("adapt", 0)
    assert f"Resuming from {phase} step {step}." in listener.messages
    assert_reached(run, name)


@pytest.mark.parametrize("name", ["in_warmup", "in_head_start"])
def test_the_same_settings_give_the_releases_weights_from_the_start(name):
    shutil.rmtree("runs")
    assert_reached(train(name), name)


def test_a_finished_runs_warmup_is_its_supervised_one_and_the_run_is_left_as_it_is(capsys):
    stored = json.loads((path := Path("runs/finished/result.json")).read_text())
    stored["supervised"]["cnn"] -= 1  # so few steps leave the stages level
    path.write_text(json.dumps(stored))
    before, result = files(Path("runs")), train("finished").result
    assert [(stage["title"], stage["steps"], stage["scores"]) for stage in result["stages"]] == [
        ("warm-up", 2, stored["supervised"]),
        ("distillation", 3, stored["warmup"]),
        ("adaptation", 0, stored["last"]),
    ]
    assert result["warmup"] == stored["supervised"] != stored["warmup"]
    assert "| distillation" in succeed(capsys, "report", "runs", "--out", "out", "--inspect", 0).out
    assert files(Path("runs")) == before
