"""One run through the commands, from training to ONNX. `make test-oldest` takes it on the oldest versions."""

import csv
import json

import pytest
from timm.models._hub import has_hf_hub

from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests import toy
from tests.engine.commands import fastecb
from tests.runs import Listener

pytestmark = pytest.mark.slow


def test_timm_can_use_the_installed_hub_library():
    """The toy run downloads no weights, and timm hides a failed import until one does."""
    assert has_hf_hub()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_train_resume_predict_export_and_report(device, toy_config, toy_images, tmp_path, capsys):
    def command(*arguments):
        status, out, err = fastecb(capsys, *arguments)
        assert status == 0, err
        return out

    short = {"schedule.warmup_steps": 1, "schedule.adapt_steps": 2, "schedule.batch_size": 2}
    config, run = (
        toy_config(short | {"runtime.device": device, "runtime.precision": "auto"}),
        tmp_path / "run",
    )
    with pytest.raises(Interrupted):
        train(config, Listener(("adapt", 1)))
    command("train", "--config", toy.write_config(config, tmp_path / "toy.yaml"))
    result = json.loads((run / "result.json").read_text())
    if device == "cuda":
        assert not result["warnings"] and result["fast_paths"]["cuda_graph"]["adapt"]
        assert result["step_check"]["adapt"]["outcome"] == "agrees"

    _, *rows = csv.reader(command("predict", run, toy_images / "street", "--device", device).splitlines())
    assert len(rows) == toy.CLASSES * toy.PER_CLASS
    assert {row[1] for row in rows} <= {folder.name for folder in (toy_images / "street").iterdir()}
    assert "ONNX Runtime's probabilities" in " ".join(command("export", run).split())
    if device == "cpu":
        command("report", run, "--out", tmp_path / "report", "--device", device)
        assert (tmp_path / "report" / "report.html").stat().st_size
