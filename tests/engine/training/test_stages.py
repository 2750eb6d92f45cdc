"""A stage from outside the package takes its place in the list, with no change to the engine."""

import csv
import shutil
from pathlib import Path

import pytest
import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.evaluation.criteria import CRITERIA
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.monitoring.console import print_summary
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.reporting.inspection import InspectionOptions
from fastecb.engine.reporting.report import write_report
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests.runs import Listener, assert_same_weights, logged_steps

FILE = Path(__file__).with_name("outside_stage.py")
SHORT = {"schedule.warmup_steps": 2, "schedule.adapt_steps": 2, "method.name": "ent", "data.shots": 0}


def with_stage(file=FILE, **changes):
    stage = {"name": f"{file}:Sharpen", "steps": 3, "settings": {"weight": 2}}
    return SHORT | {"schedule.extra_stages": [stage | changes]}


def test_it_is_resumed_from_any_step(toy_config):
    settings = with_stage() | {"schedule.head_start_steps": 1}
    whole, stopped = toy_config(settings), toy_config(settings, "stopped")
    expected = train(whole)
    for step in (2, 3, 4, 6):
        with pytest.raises(Interrupted):
            train(stopped, Listener(("warmup", step)))
    result = train(stopped)
    assert_same_weights(whole, stopped)
    assert logged_steps(whole) == logged_steps(stopped)
    assert result["stages"] == expected["stages"] and result["warmup"] == result["stages"][0]["scores"]
    listed = [(stage["name"], stage["steps"]) for stage in result["stages"]]
    assert listed == [("warmup", 2), ("head_start", 1), ("Sharpen", 3), ("adaptation", 2)]
    assert result["stages"][2]["details"] == {"images": result["data"]["unlabeled"]}
    with pytest.raises(InputError, match=r"schedule\.extra_stages was"):
        train(toy_config(settings | with_stage(settings={"weight": 1})))


def test_it_is_selected_from_and_reported_without_its_code(toy_config, tmp_path, monkeypatch, capsys):
    scores = iter([1, 3, 2])
    monkeypatch.setitem(CRITERIA, "information", lambda candidate: next(scores))
    file = Path(shutil.copy(FILE, tmp_path))
    config = toy_config(with_stage(file) | {"schedule.selection": "information"})
    result = train(config)
    file.unlink()
    own = result["stages"][1]["scores"]
    assert (result["selected_stage"], result["selected"]) == ("Sharpen", own)
    its_end = Checkpoint.read(RunFolder(config.output).checkpoints.after_warmup).state
    assert all(torch.equal(v, its_end[k]) for k, v in DeployedModel(config.output).state_dict().items())

    print_summary(result, config.output)
    printed = capsys.readouterr().out
    assert "After sharpening" in printed and "the sharpening weights stay selected" in printed
    write_report([Path(config.output)], tmp_path / "out", InspectionOptions(0), Observer())
    assert "After sharpening" in (tmp_path / "out/report.html").read_text()
    lines = csv.reader((tmp_path / "out/table.csv").read_text().splitlines())
    rows = {line[1]: float(line[3]) for line in lines if line[1] in ("warm-up", "sharpening")}
    assert rows["sharpening"] == pytest.approx(own["cnn"], abs=0.06)
    assert rows["warm-up"] == pytest.approx(result["warmup"]["cnn"], abs=0.06)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "Sharpen"}, "must be file.py:Class"),
        ({"name": "absent.py:Sharpen"}, "there is no file"),
        ({"name": "fastecb.engine.stages.warmup:WarmUp", "settings": {}}, "'warmup' is taken"),
        ({"steps": 0}, "at least one"),
        ({"step": 3}, "Extra inputs"),
        ({"settings": {"wait": 1}}, "no setting 'wait'. It has: weight"),
        ({"settings": {"weight": "heavy"}}, "Sharpen's weight"),
    ],
)
def test_a_wrong_entry_is_named(toy_config, changes, message):
    with pytest.raises(InputError, match=message):
        train(toy_config(with_stage(**changes)))
