"""`predict` and the Python API."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fastecb as api
from fastecb.engine.inference.predict import Predictor
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.task import load_task
from tests import toy
from tests.data_pipeline.datasets.layouts import find_images
from tests.engine.commands import fastecb


def test_predictions_score_what_the_run_reported(trained):
    test = load_task(RunFolder(trained.path).config()).test
    predictions = api.load(trained).predict(test.paths)
    assert [p.image for p in predictions] == list(test.paths)
    assert len({p.label for p in predictions}) > 1
    accuracy = 100 * np.mean([p.label == p.image.parent.name for p in predictions])
    assert accuracy == pytest.approx(trained.result["selected"]["cnn"])


def test_an_image_gets_one_answer_however_it_is_given(trained, images, tmp_path):
    upright = Image.open(find_images(images)[1])
    upright.save(tmp_path / "plain.png")
    upright.convert("RGBA").save(tmp_path / "alpha.JPG", "PNG")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    (tmp_path / "._plain.png").write_bytes(b"junk")
    turned = Image.open(tmp_path / "turned.png")
    predictions = api.load(trained.path / "model.safetensors").predict([str(tmp_path), upright, turned])
    assert [p.confidence for p in predictions] == pytest.approx([predictions[0].confidence] * 5)
    assert turned.size == upright.size[::-1], "the caller's image was changed"


def test_unreadable_images_are_named_and_the_rest_predicted(trained, images, tmp_path, capsys):
    good = find_images(images)[0]
    (tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:700])
    (tmp_path / "empty").mkdir()
    bad = [tmp_path / name for name in ("cut.jpg", "absent.png", "empty")]
    status, out, err = fastecb(capsys, "predict", trained.path, bad[0], good, *bad[1:], "--format", "json")
    assert status == 3
    assert [row["image"] for row in json.loads(out)] == [str(good)]
    assert all(f"Skipped {path}" in err for path in bad)
    with pytest.raises(api.InputError, match=r"cut\.jpg"):
        api.load(trained).predict(bad[0])


def test_all_that_a_folder_holds_is_predicted_or_named(trained, images, tmp_path, capsys, caplog):
    shutil.copy(find_images(images)[0], tmp_path / "good.jpg")
    (tmp_path / "empty").mkdir()
    for name in ("notes.txt", "photo.cr2", ".DS_Store"):
        (tmp_path / name).write_text("no image")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert len(api.load(trained).predict(tmp_path)) == 1
    assert "(2): notes.txt, photo.cr2" in caplog.text and ".DS_Store" not in caplog.text
    assert "(1): empty" in caplog.text and "(1): loop" in caplog.text
    assert fastecb(capsys, "predict", trained.path, tmp_path).status == 0

    for name in ("gone.jpg", "unmounted"):
        (tmp_path / name).symlink_to("nowhere")
    status, out, err = fastecb(capsys, "predict", trained.path, tmp_path, "--format", "json")
    assert status == 3 and len(json.loads(out)) == 1
    assert all(f"Skipped {tmp_path / name}" in err for name in ("gone.jpg", "unmounted"))


def test_names_stay_text_in_csv_and_exact_in_json(trained, images, capsys):
    status, out, _ = fastecb(capsys, "predict", trained.path, images)
    exact = json.loads(fastecb(capsys, "predict", trained.path, images, "--format", "json").out)
    rows = list(csv.DictReader(io.StringIO(out)))
    assert status == 0 and len(rows) == 2 * toy.CLASSES * toy.PER_CLASS
    assert {row["class"] for row in exact} == {folder.name for folder in (images / "studio").iterdir()}
    assert [row["class"] for row in rows] == [row["class"].replace("=", "'=") for row in exact]
    assert [row["image"] for row in rows] == [row["image"] for row in exact]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "The GPU .*--device cpu"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "The GPU .*--device cpu"),
        (MemoryError(), "This machine ran out of memory"),
    ],
    ids=["torch", "cuBLAS", "host"],
)
@pytest.mark.parametrize("place", ["CropClassifier.normalized", "DeployedModel.load_state_dict"])
def test_lack_of_memory_is_one_message(place, error, message, trained, images, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(f"fastecb.engine.inference.deployed.{place}", fail)
    with pytest.raises(api.InputError, match=message):
        api.load(trained).predict(images)


def test_a_real_failed_allocation_is_told_from_a_files_name(trained, images, monkeypatch, capsys):
    with pytest.raises(api.InputError, match=r"^out of memory\.png"):
        api.load(trained).predict("out of memory.png")
    monkeypatch.setattr("fastecb.engine.inference.deployed.Head.classify", lambda *_: torch.empty(2**50))
    status, out, err = fastecb(capsys, "predict", trained.path, images)
    assert (status, out) == (1, "") and err.startswith("Error: This machine ran out of memory")


def test_deep_images_take_the_bit_depth_that_is_given(trained, images, tmp_path):
    grey = Image.open(find_images(images)[0]).convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) << 2).save(tmp_path / "ten.png")
    expected, *deep = Predictor(trained, bit_depth=10).predict(
        [grey, tmp_path, Image.open(tmp_path / "ten.png")]
    )
    assert [p.confidence for p in deep] == pytest.approx([expected.confidence] * 2)
    with pytest.raises(api.InputError, match="from 8 to 16"):
        Predictor(trained, bit_depth=4)


@pytest.mark.slow
def test_importing_the_package_loads_nothing():
    code = "import sys, fastecb; sys.exit(any(m == 'torch' or m.startswith('fastecb.') for m in sys.modules))"
    subprocess.run([sys.executable, "-c", code], check=True)
