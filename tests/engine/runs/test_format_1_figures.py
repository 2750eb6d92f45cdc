"""A format-1 figure is told from today's, and a run that goes on has only today's."""

import shutil
from pathlib import Path

import pytest

from fastecb.engine.config.loading import load_config
from fastecb.engine.inference import assessing
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training.run import train
from tests.engine.runs.test_format_1 import RECORD, assert_reached, project  # noqa: F401
from tests.runs import Listener


def test_a_stored_figure_is_marked_and_its_split_outlasts_a_new_photo():
    folder = RunFolder("runs/finished")
    result = folder.result()
    assert result["tested_on"] == "whole_list" and "digests" not in result["data"]
    assert result["selected"]["whole_test"]["cnn"] == result["selected"]["cnn"]
    photo = Path("images/street/mug/0.png")
    photo.with_stem("new").write_bytes(photo.read_bytes() + b"another file")
    scores = assessing.evaluate(folder.path, None, {}, Listener())
    assert (scores["accuracy"], scores["images"]) == (result["selected"]["cnn"], 21)


def test_a_resumed_runs_warmup_is_scored_again():
    folder = RunFolder("runs/in_adaptation")
    stored = folder.checkpoints.newest(pytest.fail).progress.ended["warmup"]
    result = train(load_config(folder.config_file))
    assert (result["tested_on"], result["data"]["test"], result["data"]["whole_test"]) == ("held_out", 9, 18)
    for branch in ("cnn", "vit"):
        assert result["warmup"]["whole_test"][branch] == stored[branch]
        assert result["warmup"][branch] == pytest.approx(2 * stored[branch] - stored["validation"][branch])


def test_files_that_only_today_are_images_leave_a_stored_run_its_weights():
    shutil.copy("images/studio/mug/0.png", "images/studio/pen/new.hif")
    assert train(load_config("runs/in_warmup/config.yaml"))["data"]["source"] == 21
    assert_reached("runs/in_warmup", RECORD["runs"]["in_warmup"])
    assert train(load_config("runs/in_warmup/config.yaml"))["data"]["began_in_format"] == 1
