"""What is scored, and whether a finished run still answers for the data."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torchvision.datasets import ImageFolder

import fastecb
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.loading import build_config, load_config
from fastecb.engine.config.schema import with_values
from fastecb.engine.inference import assessing
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.storage import read_tensors, write_tensors
from fastecb.engine.runs.task import list_task, load_task
from fastecb.engine.training.run import train
from fastecb.engine.training.start import finished_result
from tests import toy
from tests.runs import Listener, files

SHORT = toy.SETTINGS | {"schedule.warmup_steps": 2, "schedule.adapt_steps": 1}
TEST_LIST = "lists/unlabeled_target_images_street_2.txt"


def config_in(folder, run):
    lists = str(folder / "lists") if run == "listed" else None
    return build_config(SHORT, {"data.root": folder / "images", "data.lists": lists, "output": folder / run})


@pytest.fixture(scope="module")
def original(toy_images, tmp_path_factory):
    """A run on plain folders, and one on lists whose test list holds the validation images."""
    folder = tmp_path_factory.mktemp("original")
    shutil.copytree(toy_images, folder / "images")
    train(config_in(folder, "drawn"))
    shutil.copytree(folder / "drawn/lists", folder / "lists")
    with (folder / TEST_LIST).open("a") as test_list:
        test_list.write((folder / "lists/validation_target_images_street_3.txt").read_text())
    train(config_in(folder, "listed"))
    return folder


@pytest.fixture
def project(original, tmp_path):
    """A copy, as if the runs had been trained there."""
    folder = shutil.copytree(original, tmp_path / "project", copy_function=shutil.copy)
    for path in folder.glob("*/config.yaml"):
        path.write_text(path.read_text().replace(str(original), str(folder)))
    return folder


def evaluate(run, listener=None, **data):
    overrides = {f"data.{name}": str(value) for name, value in data.items()}
    return assessing.evaluate(run, None, overrides, listener or Listener())


def is_finished(config):
    return finished_result(RunFolder(config.output), config, load_task(config)) is not None


def repaint(path):
    path.write_bytes(path.read_bytes() + b"another file")


def rewrite(path, change):
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))


def test_both_figures_are_those_of_the_models_own_predictions(original):
    result, splits = RunFolder(original / "listed").result(), load_task(config_in(original, "listed"))
    model, selected = fastecb.load(original / "listed", "cpu"), result["selected"]
    for images, figure, count in (
        (splits.test, selected, 18),
        (splits.whole_test, selected["whole_test"], 27),
    ):
        right = [label == Path(path).parent.name for path, label, _ in model.predict(list(images.paths))]
        assert (figure["cnn"], len(right)) == (100 * sum(right) / count, count)
    assert (result["tested_on"], result["data"]["test"], result["data"]["whole_test"]) == ("held_out", 18, 27)
    found = evaluate(original / "listed")
    assert (found["accuracy"], found["images"], found["sample"]) == (selected["cnn"], 18, "test")
    assert found["whole_test"] == {"accuracy": selected["whole_test"]["cnn"], "images": 27}


def test_copies_of_what_trains_or_chooses_are_not_scored(project):
    config = config_in(project, "drawn")
    clean = load_task(config)
    tested, chosen = clean.test.paths, clean.validation.paths
    copies = {
        tested[0]: clean.source.paths[0],
        tested[1]: clean.labeled_target.paths[0],
        tested[2]: chosen[0],
        chosen[1]: clean.source.paths[1],
    }
    for copy, image in copies.items():
        shutil.copy(image, copy)
    splits = load_task(config)
    assert (splits.test.paths, splits.whole_test.paths) == (tested[3:], tested[2:])
    assert splits.validation.paths == (chosen[0], *chosen[2:])
    assert splits.unlabeled.paths == clean.unlabeled.paths
    assert all(str(copy) in " ".join(splits.notes) for copy in copies)


@pytest.mark.parametrize("run", ["drawn", "listed"])
def test_copying_or_touching_the_data_changes_nothing(project, run):
    before, config = files(project / run), config_in(project, run)
    moved = (project / "images").rename(project / "moved")
    for path in moved.rglob("*.jpg"):
        os.utime(path, (0, 0))
    config = replace(config, data=replace(config.data, root=str(moved)))
    assert is_finished(config) and train(config) == RunFolder(project / run).result()
    assert evaluate(project / run, root=moved)["sample"] == "test"
    assert files(project / run) == before


def rename_a_class(project):
    for domain in ("studio", "street"):
        (project / "images" / domain / "class_002").rename(project / "images" / domain / "mug")


IMAGE = "images/street/class_001/00004.jpg"
CHANGES = {
    "pixels": ("drawn", lambda p: repaint(p / IMAGE), r"other content \(1\): street/class_001/00004\.jpg"),
    "a lost image": (
        "drawn",
        lambda p: (p / IMAGE).unlink(),
        r"gone \(1\): street/class_001/00004\.jpg\nRes",
    ),
    "a class": ("drawn", rename_a_class, r"gone \(1\): class_002\n  new classes \(1\): mug"),
    "a test label": (
        "listed",
        lambda p: rewrite(p / TEST_LIST, lambda lines: [lines[0].replace(" 0", " 1"), *lines[1:]]),
        r"another test set.*\n  images with another label \(1\): street/class_000",
    ),
    "a test list": (
        "listed",
        lambda p: (p / "lists/test_target_images_street_2.txt").write_text(f"{IMAGE[7:]} 1"),
        "another test set",
    ),
    "an order": (
        "listed",
        lambda p: rewrite(p / "lists/labeled_source_images_studio.txt", reversed),
        "the source images are in another order",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_data_is_named_and_nothing_is_overwritten(project, change):
    run, make, message = CHANGES[change]
    config, before = config_in(project, run), files(project / run)
    make(project)
    longer = with_values(config, {"schedule.adapt_steps": 2})
    borrower = with_values(config, {"output": str(project / "new"), "schedule.warmup_from": config.output})
    for ask, asked in ((is_finished, config), (train, config), (train, longer), (train, borrower)):
        with pytest.raises(InputError, match=message):
            ask(asked)
    assert files(project / run) == before


@pytest.mark.parametrize(
    "loss", ["damaged", "missing", pytest.param("damaged, with no checkpoints", marks=pytest.mark.slow)]
)
def test_a_lost_model_is_made_again(project, loss):
    config, folder, listener = config_in(project, "drawn"), RunFolder(project / "drawn"), Listener()
    weights, content = load_file(folder.model_file), folder.model_file.read_bytes()
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    folder.model_file.unlink()
    if "damaged" in loss:
        folder.model_file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    if "no checkpoints" in loss:
        shutil.rmtree(folder.checkpoints.folder)
    assert not is_finished(config)
    train(config, listener)
    assert f"is {loss[:7]}. It is made again" in listener.messages[0]
    torch.testing.assert_close(load_file(folder.model_file), weights, rtol=0, atol=0)
    assert is_finished(config)


def test_another_model_in_its_place_is_named_and_kept(project):
    model = project / "drawn/model.safetensors"
    tensors, description = read_tensors(model)
    write_tensors(model, {name: tensor + 1 for name, tensor in tensors.items()}, description)
    before = model.read_bytes()
    with pytest.raises(InputError, match="not the model that this run wrote"):
        train(config_in(project, "drawn"))
    assert model.read_bytes() == before


def test_deleting_its_checkpoints_leaves_a_run_finished_but_not_extendable(project):
    config = config_in(project, "drawn")
    shutil.rmtree(project / "drawn/checkpoints")
    assert is_finished(config)
    with pytest.raises(InputError, match="no checkpoint to go on from"):
        train(with_values(config, {"schedule.adapt_steps": 2}))


@pytest.mark.parametrize("record", ["whole", "damaged"])
def test_eval_keeps_to_the_runs_own_split(project, record):
    before = evaluate(project / "drawn")
    if record == "damaged":
        os.truncate(project / "drawn/split.json.gz", 100)
    for folder in (project / "images/street").iterdir():
        repaint(Path(shutil.copy(folder / "00000.jpg", folder / "0.jpg")))
    assert evaluate(project / "drawn") == before and before["images"] == 18
    assert evaluate(project / "drawn", target="street")["images"] == 21


def test_eval_names_a_test_image_that_has_changed(project):
    path = list_task(config_in(project, "drawn")).test.paths[0]
    repaint(path)
    with pytest.raises(InputError, match=f"other content: street/class_000/{path.name}"):
        evaluate(project / "drawn")


def test_eval_scores_all_of_an_unseen_domain_and_nothing_seen(project):
    other = shutil.copytree(project / "images/street", project / "elsewhere/other")
    shutil.rmtree(other / "class_000")
    assert evaluate(project / "drawn", root=other.parent, target="other")["images"] == 12
    for path in other.rglob("*.jpg"):
        repaint(path)
    scores = evaluate(project / "drawn", root=other.parent, target="other")
    right = [
        label == Path(path).parent.name for path, label, _ in fastecb.load(project / "drawn").predict(other)
    ]
    assert (scores["images"], scores["accuracy"]) == (22, 100 * sum(right) / 22)
    with pytest.raises(InputError, match="every image of studio"):
        evaluate(project / "drawn", target="studio")


def test_eval_scores_all_of_an_unseen_domains_lists(project):
    for path in shutil.copytree(project / "images/street", project / "images/other").rglob("*.jpg"):
        repaint(path)
    for path in list((project / "lists").glob("*street*")):
        path.with_name(path.name.replace("street", "other")).write_text(
            path.read_text().replace("street", "other")
        )
    assert evaluate(project / "listed", target="other")["images"] == 33


def test_a_table_and_a_data_set_train_the_model_that_folders_do(project):
    images = project / "images"
    rows = (f"{path.relative_to(images)};{path.parent.name}\n" for path in images.glob("street/*/*"))
    (images / "street.csv").write_text("file;class\n" + "".join(rows))
    data = {"source": ImageFolder(images / "studio"), "target": "street.csv", "root": images}
    run = fastecb.train(SHORT, data=data, output=project / "new", progress=False)
    models = (load_file(folder / "model.safetensors") for folder in (run.path, project / "drawn"))
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert (
        fastecb.train(SHORT, data=data, output=run.path, progress=False).result["last"] == run.result["last"]
    )
    assert evaluate(run.path)["accuracy"] == run.result["selected"]["cnn"]


@pytest.mark.parametrize("use", ["finished", "stopped", "lender"])
def test_a_setting_edited_in_the_runs_own_config_is_named(project, use):
    folder = RunFolder(project / "drawn")
    folder.write_config(with_values(folder.config(), {"optimizer.cnn_lr": 0.5}))
    if use == "stopped":
        folder.result_file.unlink()
    borrowing = {"output": project / "new", "schedule.warmup_from": folder.path} if use == "lender" else {}
    before = files(folder.path)
    with pytest.raises(InputError, match=r"optimizer\.cnn_lr was 0\.001, now 0\.5"):
        train(load_config(folder.config_file, borrowing))
    assert files(folder.path) == before
