"""Observers from Python, and the manual's two with the real libraries, offline."""

import json
import re

import pytest

import fastecb
from fastecb.engine.runs.folder import RunFolder
from tests import toy
from tests.engine.training import outside_stage

PAGE = (toy.REPOSITORY / "docs" / "observers.md").read_text(encoding="utf-8")


def documented(name):
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if f"class {name}" in block]
    scope = {}
    exec(code, scope)
    return scope[name]()


def curve(run):
    return [
        row["loss/supervised_cnn"] for row in RunFolder(run.path).metrics() if "loss/supervised_cnn" in row
    ]


def test_each_observer_hears_the_whole_run(toy_config):
    class Greedy(fastecb.Observer):
        def __init__(self):
            self.heard = []

        def started(self, config):
            self.heard.append(config["method"]["name"])

        def logged(self, row):
            self.heard.append(row.pop("step"))

        def finished(self, result):
            self.heard.append(result)

    observers = Greedy(), Greedy()
    run = fastecb.train(toy_config().to_dict(), {"method.name": "ent"}, observers=observers, progress=False)
    assert observers[0].heard == observers[1].heard == ["ent", 1, 2, 3, 4, 1, 2, 3, 4, run.result]


def test_a_dict_needs_an_output(toy_config):
    with pytest.raises(fastecb.InputError, match="name the run folder"):
        fastecb.train(toy_config().to_dict() | {"output": ""})


@pytest.mark.slow
def test_weights_and_biases_gets_the_curves_and_the_result(toy_config, tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    observer, seen = documented("WeightsAndBiases"), []

    class Reader(fastecb.Observer):
        def logged(self, row):
            seen.append((observer.run.summary["overall_step"], observer.run.summary["loss/supervised_cnn"]))

    try:
        run = fastecb.train(toy_config().to_dict(), observers=[observer, Reader()], progress=False)
    finally:
        wandb.teardown()
    assert seen == list(enumerate(curve(run), 1))
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert run.result["model_checksum"].encode() in stored.read_bytes()


@pytest.mark.slow
def test_mlflow_gets_the_curves_and_the_result(toy_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    stage = {"name": f"{outside_stage.__file__}:Sharpen", "steps": 3}
    run = fastecb.train(
        toy_config().to_dict(), {"schedule.extra_stages": [stage]}, observers=[documented("MLflow")]
    )
    history = mlflow.MlflowClient().get_metric_history(
        mlflow.last_active_run().info.run_id, "loss/supervised_cnn"
    )
    assert [(point.step, point.value) for point in history] == list(
        zip([1, 2, 3, 4, 8, 9, 10, 11], curve(run), strict=True)
    )
    (stored,) = (tmp_path / "mlruns").rglob("result.json")
    assert json.loads(stored.read_text())["selected"] == run.result["selected"]
