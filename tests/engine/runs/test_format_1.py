"""What commit f331a90 stored still opens whole. `make_format_1.py` wrote the fixtures, with that commit."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastecb import load
from fastecb.engine.runs.folder import RunFolder
from tests.engine.commands import fastecb
from tests.engine.sweep.sweeps import plan, run_jobs_here
from tests.runs import files

FIXTURES = Path(__file__).parent / "format_1"
RECORD = json.loads((FIXTURES / "reached" / "record.json").read_text())
SWEEP = Path("runs/sweep/studio-to-street")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The user's folder, as the working directory."""
    folder = shutil.copytree(FIXTURES / "project", tmp_path / "project")
    for path in folder.rglob("*.yaml"):
        path.write_text(path.read_text().replace("/project/", f"{folder}/"))
    monkeypatch.chdir(folder)
    return folder


def succeed(capsys, *arguments):
    outcome = fastecb(capsys, *arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def assert_predicts(model, expected):
    _, labels, confidences = zip(*load(model, "cpu").predict(["images/street"]), strict=True)
    assert list(labels) == [label for label, _ in expected]
    assert confidences == pytest.approx([confidence for _, confidence in expected], abs=1e-4)  # in float32


def assert_reached(path, expected):
    folder = RunFolder(path)
    state = folder.checkpoints.newest(pytest.fail).state
    weights = load_file(FIXTURES / "reached" / f"{folder.path.name}.safetensors")
    torch.testing.assert_close({name: state[name] for name in weights}, weights, rtol=0, atol=1e-8)
    result = folder.result()
    for stage, scores in expected["scores"].items():
        found = result[stage] | result[stage].get("whole_test", {})  # the release scored the whole list
        assert all(found[key] == scores[key] for key in ("step", "cnn", "vit"))
    assert [row["step"] for row in folder.metrics()] == [1, 2, 3, 4, *range(1, 6)]
    assert_predicts(path, expected["predictions"])


@pytest.mark.parametrize("name", RECORD["runs"])
@pytest.mark.parametrize("by", ["the same command", pytest.param("its own config", marks=pytest.mark.slow)])
def test_a_run_goes_on_to_the_weights_that_the_release_reaches(name, by, capsys):
    run = RECORD["runs"][name]
    command = (
        run["command"] if by == "the same command" else ["train", "--config", f"runs/{name}/config.yaml"]
    )
    assert "Resuming from" in succeed(capsys, *command, *run["more"]).err
    assert_reached(f"runs/{name}", run)


def test_a_sweep_finds_its_runs_under_their_old_names(monkeypatch, capsys):
    started, before = run_jobs_here(monkeypatch), files(SWEEP)
    assert "Runs: 3. Shared warm-ups: 1." in succeed(capsys, *RECORD["sweep_command"]).out
    assert started == list(RECORD["sweep"])  # neither the warm-up, nor MME under either of its names
    for name, expected in RECORD["sweep"].items():
        assert_reached(SWEEP / name, expected)
    untouched = {path: content for path, content in before.items() if "name=ecb" not in str(path)}
    assert untouched.items() <= files(SWEEP).items()

    succeed(capsys, *RECORD["sweep_command"])
    assert started == list(RECORD["sweep"])


def test_a_sweeps_planned_runs_keep_the_releases_faster_classifier():
    shutil.rmtree(SWEEP)
    (planned := SWEEP / "name=ecb").mkdir(parents=True)
    shutil.copy("runs/classifier/config.yaml", planned)
    sweep = plan("densenet121.yaml", {"output": "runs/sweep", "data.shots": 1}, ["method.name=mme,ecb"])
    scales = {job.folder.path.name: job.config.optimizer.classifier_lr_scale for job in sweep.jobs()}
    assert scales == {"warmup": 10, "name=mme": None, "name=ecb": 10}  # and MME takes its warm-up's


@pytest.mark.slow
def test_a_sweeps_run_goes_on_from_its_own_config(capsys):
    for name, expected in RECORD["sweep"].items():
        succeed(capsys, "train", "--config", SWEEP / name / "config.yaml")
        assert_reached(SWEEP / name, expected)


def test_a_moved_run_goes_on_where_it_is(capsys):
    Path("kept").mkdir()
    moved = Path("runs/in_warmup").rename("kept/in_warmup")
    (moved / "metrics.jsonl").unlink()
    assert "Resuming from warmup step 2" in succeed(capsys, "train", "--config", moved / "config.yaml").err
    assert RunFolder(moved).result() and not Path("runs/in_warmup").exists()


def test_a_finished_run_is_left_as_it_is(capsys):
    before = files(Path("runs/finished"))
    assert "has finished" in succeed(capsys, *RECORD["runs"]["finished"]["command"]).err
    assert "33.33% of 21" in succeed(capsys, "eval", "runs/finished").out
    assert files(Path("runs/finished")) == before


def test_a_model_predicts_without_its_run():
    model = Path("runs/finished/model.safetensors").rename("shipped.safetensors")
    shutil.rmtree("runs")
    assert_predicts(model, RECORD["model"])


def test_stored_runs_are_reported_as_they_are(capsys):
    out = succeed(capsys, "report", "runs", "--out", "out", "--inspect", 0).out
    assert "| ecb" in out and "| mme" in out and "33.3" in out and "damaged" not in out
    assert "in_adaptation has not finished" in out and "tested_on=whole_list" in out
    assert len(list(Path("out/figures").glob("*-curves.svg"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD["runs"])
def test_a_run_exports_and_is_inspected(name, capsys):
    pytest.importorskip("onnxruntime")
    succeed(capsys, *RECORD["runs"][name]["command"])  # which changes nothing of the finished one
    succeed(capsys, "export", f"runs/{name}")
    assert Path("runs", name, "model.onnx").stat().st_size
    assert "missing" not in succeed(capsys, "report", f"runs/{name}", "--out", "out").err
    figures = {path.stem.removeprefix("run-1-") for path in Path("out/figures").iterdir()}
    assert figures == {"curves", "classes", "confusion", "mistakes", "tsne", "grad-cam"}
