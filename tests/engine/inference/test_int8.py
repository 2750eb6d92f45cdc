"""`export --int8`, whose agreement is counted again here from the file that it wrote."""

import json
import shutil

import numpy as np
import pytest

import fastecb as api
from fastecb.data_pipeline.images.reading import evaluation_view, open_image
from fastecb.engine.inference import export
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.inference.int8 import draw_samples
from tests.data_pipeline.datasets.layouts import find_images
from tests.engine.commands import fastecb
from tests.engine.inference.documented import documented_classifier

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def by_crop(folder):
    return {evaluation_view(open_image(path), 32).tobytes(): path for path in find_images(folder)}


def samples(run, *images, on_note=pytest.fail):
    return draw_samples(run, DeployedModel(run), images, on_note)


def test_it_is_fitted_to_some_of_the_target_and_judged_on_the_rest(trained, images):
    calibrating, judging = samples(trained.path)
    assert len(calibrating) == 16
    assert sorted(crop.tobytes() for crop in (*calibrating, *judging)) == sorted(by_crop(images / "street"))


def test_copies_count_once_and_unreadable_images_are_told_of(trained, images, tmp_path):
    for copy in "ab":
        shutil.copytree(images / "studio", tmp_path / copy)
    (tmp_path / "cut.jpg").write_bytes(b"")
    notes = []
    drawn = np.concatenate(samples(trained.path / "model.safetensors", tmp_path, on_note=notes.append))
    assert sorted(crop.tobytes() for crop in drawn) == sorted(by_crop(images / "studio"))
    assert len(notes) == 1 and "cut.jpg" in notes[0]


def test_without_real_images_it_asks_for_them(trained, images, capsys):
    model, few = trained.path / "model.safetensors", next((images / "street").iterdir())
    for options, cause in [((), "not a run folder"), (("--images", few), "at least 20")]:
        status, _, err = fastecb(capsys, "export", model, "--int8", *options)
        assert status == 1 and cause in err and "--images" in err
    assert fastecb(capsys, "export", model, "--images", images).status == 2
    assert not list(trained.path.glob("*.onnx"))


@pytest.mark.slow
def test_the_agreement_that_it_reports_is_the_files(trained, images, tmp_path, capsys, monkeypatch):
    run = shutil.copytree(trained.path, tmp_path / "run")
    status, out, err = fastecb(capsys, "export", run, "--int8")
    assert (status, err) == (0, "")
    file, paths = run / "model.int8.onnx", by_crop(images / "street")
    judged = api.load(run).predict([paths[crop.tobytes()] for crop in samples(run).judging])
    classify = documented_classifier(file)
    same = sum(classify(p.image)[0] == p.label for p in judged)
    assert f"on {same} of {len(judged)} images" in " ".join(out.split())

    proto = onnx.load(file)
    stored = json.loads(next(e.value for e in proto.metadata_props if e.key == "int8_agreement"))
    kept = [abs(classify(p.image)[1] - p.confidence) for p in judged if classify(p.image)[0] == p.label]
    assert stored["same_class"] == same and 0 < max(kept) <= stored["largest_difference"] + 1e-5
    assert {t.data_type for t in proto.graph.initializer if len(t.dims) == 4} == {onnx.TensorProto.INT8}
    assert b"site-packages" not in file.read_bytes() and b"fastecb-int8" not in file.read_bytes()

    # Fitted to the wrong images it agrees too seldom, and the earlier export stays.
    before, quantised = file.read_bytes(), export.quantised
    monkeypatch.setattr(export, "quantised", lambda proto, crops: quantised(proto, np.full_like(crops, 115)))
    with pytest.raises(api.InputError, match="keeps its class on only"):
        export.export_int8(run, file)
    assert file.read_bytes() == before
