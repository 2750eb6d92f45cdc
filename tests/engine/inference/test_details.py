"""The top classes, embeddings and "none of these", against the model's plain pass."""

import csv
import io
import json
import pickle
import shutil
from operator import attrgetter

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms

import fastecb as api
from fastecb.data_pipeline.images.reading import MEAN, STD, evaluation_view
from fastecb.engine.inference.deployed import DeployedModel, write_model
from fastecb.engine.inference.open_set import as_references, distance_to_nearest
from fastecb.engine.runs.folder import RunFolder
from tests import toy
from tests.data_pipeline.datasets.layouts import find_images
from tests.engine.commands import fastecb


def views(paths):
    normalise = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    return torch.stack([normalise(evaluation_view(Image.open(path), 32)) for path in paths])


def plain_distances(features, references):
    def cosine(a, b):
        return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))

    return [1 - np.mean(sorted(cosine(a, b) for b in references.numpy())[-3:]) for a in features.numpy()]


def rewritten(trained, path, references):
    model = DeployedModel(trained.path)
    write_model(path, dict(model.state_dict()), RunFolder(trained.path).config(), model.classes, references)
    return path


@pytest.fixture(scope="module")
def references(trained, images):
    return DeployedModel(trained.path).cnn(views(find_images(images / "studio")))


@pytest.fixture(scope="module")
def model_file(trained, references, tmp_path_factory):
    """Alone in its folder."""
    return rewritten(trained, tmp_path_factory.mktemp("alone") / "model.safetensors", references)


def test_each_detail_is_the_plain_passes(model_file, references, images):
    paths, model = find_images(images / "street"), DeployedModel(model_file)
    predictions = api.load(model_file).predict(paths, top_k=2, embeddings=True, none_of_these=True)
    features = model.cnn(views(paths))
    for prediction, row in zip(predictions, model(views(paths)).softmax(1).tolist(), strict=True):
        expected = sorted(zip(row, model.classes, strict=True), reverse=True)[:2]
        assert list(prediction.top) == [(label, pytest.approx(p, abs=1e-5)) for p, label in expected]
        assert prediction.top[0] == prediction[1:]
    hidden = model.cnn_head.fc1(features).numpy()
    unit = hidden / np.linalg.norm(hidden, axis=1, keepdims=True)
    np.testing.assert_allclose([p.embedding for p in predictions], unit, atol=1e-5)
    expected = plain_distances(features, references)
    assert max(expected) > 0.01
    assert [p.none_of_these for p in predictions] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_fused_pass_gives_the_same_answers(model_file, images, kernel_device):
    paths = find_images(images / "street")[::16]
    expected = DeployedModel(model_file)(views(paths)).softmax(1).amax(1).tolist()
    predictor = api.load(model_file, kernel_device.type)
    predictor.classifier.model.cnn.forward = lambda _: pytest.fail("timm's pass was taken")
    predictions = predictor.predict(paths, embeddings=True, none_of_these=True)
    assert [p.confidence for p in predictions] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("count", [1, 2, 3, 50])
def test_the_distance_takes_any_number_of_references(count):
    features, references = (1e6 * torch.randn((60, 7), generator=torch.Generator().manual_seed(count))).split(
        [60 - count, count]
    )
    found = distance_to_nearest(features, as_references(references))
    assert found.tolist() == pytest.approx(plain_distances(features, references), abs=1e-3)


def test_a_prediction_stays_three_things(model_file, images):
    predictor, path = api.load(model_file), find_images(images)[0]
    (plain,), (full,) = predictor.predict(path), predictor.predict(path, top_k=99, none_of_these=True)
    assert plain == full == (path, plain.label, plain.confidence)
    assert (plain.top, plain.embedding, plain.none_of_these, full.embedding) == (None,) * 4
    assert sorted(label for label, _ in full.top) == sorted(predictor.classes)
    assert pickle.loads(pickle.dumps(full)).top == full.top


@pytest.mark.parametrize("top_k", [0, -1, 1.5, "2"])
def test_top_k_must_count_something(top_k, model_file):
    with pytest.raises(api.InputError, match="top_k"):
        api.load(model_file).predict([], top_k=top_k)


def test_a_model_without_examples_says_how_to_get_them(trained, images, tmp_path, capsys):
    bare = rewritten(trained, tmp_path / "model.safetensors", None)
    status, out, err = fastecb(capsys, "predict", bare, images, "--none-of-these")
    assert (status, out) == (1, "") and "does not hold" in err and "fastecb train" in err


def test_a_format_1_model_gains_examples_as_that_message_says(tmp_path, capsys, monkeypatch):
    project = toy.REPOSITORY / "tests/engine/runs/format_1/project"
    monkeypatch.chdir(tmp_path)
    for part in ("images", "runs/finished"):
        shutil.copytree(project / part, part)
    run = RunFolder("runs/finished")
    run.config_file.write_text(run.config_file.read_text().replace("/project/", f"{tmp_path}/"))
    with pytest.raises(api.InputError, match="move the file away"):
        api.load(run.path).predict("images", none_of_these=True)
    old = run.model_file.rename("old.safetensors")
    assert fastecb(capsys, "train", "--config", run.config_file).status == 0
    predictions = api.load(run.path).predict("images", none_of_these=True)
    assert predictions == api.load(old).predict("images")
    assert all(0 <= p.none_of_these <= 2 for p in predictions)


def test_the_command_adds_columns_after_its_own(model_file, images, capsys):
    path, options = find_images(images)[0], ("--top-k", 9, "--none-of-these", "--embeddings")
    (expected,) = api.load(model_file).predict(path, top_k=3, embeddings=True, none_of_these=True)
    plain = list(csv.reader(io.StringIO(fastecb(capsys, "predict", model_file, path).out)))
    names, cells = csv.reader(io.StringIO(fastecb(capsys, "predict", model_file, path, *options).out))
    assert plain == [["image", "class", "confidence"], cells[:3]]
    assert names[3:9] == [
        "class_2",
        "confidence_2",
        "class_3",
        "confidence_3",
        "none_of_these",
        "embedding_0",
    ]
    assert "'=1+1" in cells and len(names) == len(cells)
    numbers = [expected.none_of_these, *expected.embedding]
    assert list(map(float, cells[7:])) == pytest.approx(numbers, abs=1e-6)

    (row,) = json.loads(fastecb(capsys, "predict", model_file, path, *options, "--format", "json").out)
    assert list(row) == [*names[:8], "embedding"]
    assert (row["class_3"], row["confidence_3"]) == pytest.approx(expected.top[2], abs=1e-6)
    assert row["embedding"] == pytest.approx(expected.embedding, abs=1e-6)


def test_a_class_with_one_labelled_image_is_no_stranger(toy_config, toy_images, tmp_path):
    root = shutil.copytree(toy_images, tmp_path / "images")
    only, *others = sorted((root / "studio" / "class_000").iterdir())
    for path in others:
        path.unlink()
    config = toy_config({"data.root": root, "data.shots": 0, "schedule.adapt_steps": 0})
    (found,) = api.load(api.train(config.to_dict(), progress=False)).predict(only, none_of_these=True)
    references = DeployedModel(config.output).references.float()
    assert (references[0] == references[:3]).all() and found.none_of_these < 1e-5


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("part", ["cudnn.conv", "cuda.matmul", ""])
def test_a_programs_own_precision_settings_are_no_obstacle_and_are_kept(model_file, images, part, precision):
    backends, photo = torch.backends, find_images(images / "street")[0]
    expected, owner = api.load(model_file).predict(photo), attrgetter(part)(backends) if part else backends

    def settings():
        return [
            one.fp32_precision for one in (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv)
        ]

    original, at_first, owner.fp32_precision = owner.fp32_precision, settings(), precision
    try:
        chosen = settings()
        assert api.load(model_file).predict(photo) == expected and settings() == chosen
    finally:
        owner.fp32_precision = original
    assert settings() == at_first


@pytest.mark.parametrize(("name", "save"), [("own.pth", torch.save), ("own.safetensors", save_file)])
def test_another_programs_weights_are_not_called_damaged(tmp_path, name, save):
    save({"weight": torch.ones(2)}, tmp_path / name)
    with pytest.raises(api.InputError, match=r"not a model or a checkpoint as fastecb writes.*cnn_weights"):
        api.load(tmp_path / name)
