"""`export`, and the recipe that the docs give for its file."""

import shutil
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import fastecb as api
from fastecb.engine.inference.export import export_onnx
from fastecb.engine.runs.storage import read_tensors, write_tensors
from tests import toy
from tests.engine.commands import fastecb
from tests.engine.inference.documented import documented_classifier

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    """From the model file alone."""
    folder = tmp_path_factory.mktemp("exported")
    export_onnx(shutil.copy(trained.path / "model.safetensors", folder), folder / "model.onnx")
    return folder / "model.onnx"


def assert_same_answers(classify, predictions):
    labels, confidences = zip(*(classify(p.image) for p in predictions), strict=True)
    assert list(labels) == [p.label for p in predictions]
    assert confidences == pytest.approx([p.confidence for p in predictions], abs=1e-5)


@pytest.mark.slow
def test_the_documented_recipe_gives_predicts_answers(trained, exported, images, tmp_path):
    photo = Image.open(next(images.rglob("*.jpg"))).resize((90, 41))
    cut_out = photo.convert("RGBA")
    cut_out.putalpha(Image.radial_gradient("L").resize(photo.size).point(lambda level: 255 - 2 * level))
    cut_out.save(tmp_path / "alpha.png")
    cut_out.save(tmp_path / "alpha.webp")
    cut_out.convert("LA").save(tmp_path / "grey-alpha.png")
    photo.quantize(4).save(tmp_path / "palette.gif", transparency=0)
    photo.quantize(4).save(tmp_path / "palette.png", transparency=bytes([0, 90, 180, 255]))
    photo.point(lambda level: level & 128).save(tmp_path / "keyed.png", transparency=(0, 0, 0))
    photo.convert("CMYK").save(tmp_path / "cmyk.jpg")
    photo.convert("1").save(tmp_path / "bits.bmp")
    deep = Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for suffix in ("png", "tif"):
        deep.save(tmp_path / f"deep.{suffix}")
    for suffix in ("jpg", "png", "webp", "tif"):
        photo.save(tmp_path / f"turned.{suffix}", exif=exif)
    cut_out.save(tmp_path / "turned-alpha.tif", exif=exif)
    Image.new("I;16", photo.size, 9000).save(tmp_path / "deep-keyed.png", transparency=9000)
    photo.save(tmp_path / "turned.avif", exif=exif)
    predictions = api.load(trained).predict([tmp_path, images])
    assert len(predictions) == 17 + 2 * toy.CLASSES * toy.PER_CLASS
    assert_same_answers(documented_classifier(exported), predictions)


@pytest.mark.slow
def test_the_recipe_takes_the_runs_bit_depth_and_does_not_guess_one(trained, exported, images, tmp_path):
    grey = np.asarray(Image.open(next(images.rglob("*.jpg"))).convert("L"))
    Image.fromarray(grey.astype(np.uint16) << 2).save(tmp_path / "ten.png")
    with pytest.raises(ValueError, match="bit_depth"):
        documented_classifier(exported)(tmp_path / "ten.png")
    state, description = read_tensors(trained.path / "model.safetensors")
    description["preprocessing"]["bit_depth"] = 10
    write_tensors(tmp_path / "model.safetensors", state, description)
    export_onnx(tmp_path, tmp_path / "model.onnx")
    predictions = api.load(tmp_path).predict(tmp_path / "ten.png")
    assert predictions[0].confidence == api.load(trained).predict(Image.fromarray(grey))[0].confidence
    assert_same_answers(documented_classifier(tmp_path / "model.onnx"), predictions)


@pytest.mark.slow
def test_the_file_takes_any_batch_and_names_no_folder(exported):
    assert b"site-packages" not in exported.read_bytes()
    session = onnxruntime.InferenceSession(exported)
    crops = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
    together, alone = (session.run(None, {"images": part})[0] for part in (crops, crops[:1]))
    assert together.shape == (5, toy.CLASSES) and together[0] == pytest.approx(alone[0], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("checksum", [True, False], ids=["now", "0.1.0"])
def test_an_earlier_export_is_replaced(checksum, trained, exported, tmp_path, capsys):
    earlier = onnx.load(exported)
    if not checksum:
        del earlier.metadata_props[-1]
    onnx.save(earlier, tmp_path / "model.onnx")
    before = (tmp_path / "model.onnx").stat().st_ino
    shutil.copy(trained.path / "model.safetensors", tmp_path)
    assert fastecb(capsys, "export", tmp_path).status == 0
    assert (tmp_path / "model.onnx").stat().st_ino != before


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.graph.output[0], "name", "scores"),
        lambda model: model.metadata_props.add(key="approved by", value="legal"),
        lambda model: model.ClearField("metadata_props"),
    ],
    ids=["graph", "metadata", "another model"],
)
def test_an_edited_export_is_kept(edit, trained, exported, tmp_path):
    edit(model := onnx.load(exported))
    onnx.save(model, out := tmp_path / "model.onnx")
    with pytest.raises(api.InputError, match="choose another --out"):
        export_onnx(trained.path, out)
    assert onnx.load(out) == model


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("my notes"),
        lambda path: path.touch(),
        lambda path: path.mkdir(),
        lambda path: path.symlink_to("unmounted/model.onnx"),
    ],
    ids=["text", "empty", "folder", "dead link"],
)
def test_a_users_file_is_kept(make, trained, tmp_path, capsys):
    make(out := tmp_path / "model.onnx")
    before = out.lstat()
    status, _, err = fastecb(capsys, "export", trained.path, "--out", out)
    assert status == 1 and "exists" in err
    assert (out.lstat().st_ino, out.lstat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.slow
def test_an_export_that_disagrees_leaves_the_old_file(trained, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: [np.zeros((3, 3), np.float32)])
    out = tmp_path / "model.onnx"
    shutil.copy(exported, out)
    before = out.stat().st_ino
    with pytest.raises(api.InputError, match="differs from PyTorch"):
        export_onnx(trained.path, out)
    assert out.stat().st_ino == before and out.read_bytes() == exported.read_bytes()


def test_export_never_writes_over_the_model(trained, capsys):
    status, _, err = fastecb(capsys, "export", trained.path, "--out", trained.path / "model.safetensors")
    assert status == 1 and "must end in .onnx" in err


def test_export_without_its_extra_says_what_to_install(trained, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, err = fastecb(capsys, "export", trained.path)
    assert status == 1 and "pip install onnx" in err
