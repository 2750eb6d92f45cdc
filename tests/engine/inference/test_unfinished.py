"""A stopped run predicts as it would if it had been told to end there."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fastecb as api
from fastecb.engine.inference.predict import Predictor
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.storage import read_tensors, within
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests import toy
from tests.engine.commands import fastecb
from tests.runs import Listener, files, final_state

FORMAT_1 = toy.REPOSITORY / "tests/engine/runs/format_1/project"


def stop(config, at):
    with pytest.raises(Interrupted):
        train(config, Listener(at))
    return RunFolder(config.output)


def assert_uses(run, weights, branch, moment):
    notes = []
    model = Predictor(run, "cpu", on_note=notes.append).classifier.model
    for part in ("", "_head"):
        found, expected = getattr(model, f"cnn{part}").state_dict(), within(weights, f"{branch}{part}.")
        torch.testing.assert_close(dict(found), expected, rtol=0, atol=1e-6, check_dtype=False)
    assert moment in notes[-1]


def test_a_stopped_warm_up_predicts_and_is_left_as_it_was(toy_config, toy_images, capsys):
    folder = stop(config := toy_config(), ("warmup", 3))
    before = files(folder.path)
    assert_uses(folder.path, final_state(config), "cnn", "step 3 of the warm-up")
    status, out, err = fastecb(capsys, "predict", folder.path, toy_images / "street")
    assert status == 0 and len(out.splitlines()) == 1 + toy.CLASSES * toy.PER_CLASS
    assert "has not finished" in err
    assert api.load(folder.path).classes == tuple(sorted(p.name for p in (toy_images / "studio").iterdir()))
    with pytest.raises(api.InputError, match="Resume"):
        api.load(folder.path).predict([], none_of_these=True)
    assert files(folder.path) == before

    folder.checkpoints.paths()[-1].write_bytes(b"cut short")
    assert_uses(folder.path, Checkpoint.read(folder.checkpoints.paths()[0]).state, "cnn", "step 2")


def test_the_deployed_branch_is_found_without_its_method(toy_config, tmp_path):
    method = Path(shutil.copy(toy.REPOSITORY / "examples/mean_teacher.py", tmp_path / "stopped_method.py"))
    settings = toy.OUTSIDE_METHODS["mean_teacher"] | {"method.name": f"{method}:MeanTeacher"}
    folder = stop(config := toy_config(settings | {"schedule.selection": "last"}), ("adapt", 3))
    method.unlink()
    state = final_state(config)
    assert not torch.allclose(state["teacher.conv1.weight"], state["cnn.conv1.weight"], rtol=0, atol=1e-5)
    assert_uses(folder.path, state, "teacher", "step 3 of adaptation")

    # As when another method lent its warm-up, and then when that stayed the best.
    newest, warm = folder.checkpoints.newest(print), Checkpoint.read(folder.checkpoints.after_warmup)
    chosen = {key: value for key, value in warm.selected_weights.items() if not key.startswith("teacher")}
    progress = replace(newest.progress, selected={"step": 0, "score": 1.0})
    folder.checkpoints.save(Checkpoint(progress, newest.state, chosen))
    folder.checkpoints.wait()
    assert_uses(folder.path, chosen, "cnn", "the end of the warm-up")


def test_a_run_that_was_given_more_steps_uses_them(toy_config):
    settings = {"schedule.selection": "last", "schedule.warmup_steps": 1}
    train(toy_config(settings | {"schedule.adapt_steps": 1}))
    folder = stop(config := toy_config(settings), ("adapt", 3))
    assert_uses(folder.path, final_state(config), "cnn", "step 3 of adaptation")
    earlier = Predictor(folder.model_file, "cpu", on_note=pytest.fail).classifier.model.cnn
    assert torch.equal(earlier.conv1.weight, read_tensors(folder.model_file)[0]["cnn.conv1.weight"])


def test_a_stopped_format_1_run_finds_its_classes_in_its_data(tmp_path):
    shutil.copytree(FORMAT_1 / "images", tmp_path / "images")
    folder = RunFolder(shutil.copytree(FORMAT_1 / "runs/in_warmup", tmp_path / "run"))
    folder.config_file.write_text(folder.config_file.read_text().replace("/project/", f"{tmp_path}/"))
    assert_uses(folder.path, folder.checkpoints.newest(print).state, "cnn", "step 2 of the warm-up")
    assert api.load(folder.path).classes == ("bike", "mug", "pen")
    shutil.rmtree(tmp_path / "images")
    shutil.rmtree(folder.path / "lists")
    with pytest.raises(api.InputError, match="no record of its classes"):
        api.load(folder.path)
