"""Large images are decoded once, small ones as they always were."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from benchmarks.feeding_images import write_images
from fastecb.data_pipeline.datasets.checking import check_images
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images import inspection, reading, reduced
from fastecb.data_pipeline.plan import Planner
from tests.data_pipeline.feeds import (
    assert_same,
    backend_for,
    batches,
    evaluation_views,
    every_backend,
    grey_levels_apart,
)
from tests.data_pipeline.tasks import load_splits


@pytest.fixture
def photos(tmp_path):
    """A large source, with a PNG and a photo on its side, and a small target."""
    write_images(tmp_path, ("a",), classes=2, per_class=2, side=1200)
    write_images(tmp_path, ("b",), classes=2, per_class=2, side=300)
    first, second = sorted(tmp_path.glob("a/*/00001.jpg"))
    Image.open(first).copy().save(first, "PNG", compress_level=0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(second).copy().save(second, exif=exif)
    return load_splits(tmp_path, None, "a", "b", 0, 1)


@pytest.fixture
def decoded(monkeypatch):
    counts, decode = Counter(), reading.decode
    for module in (inspection, reading, reduced):
        monkeypatch.setattr(module, "decode", lambda *given: counts.update([given[2]]) or decode(*given))
    return counts


def surveyed(splits):
    return replace(splits, survey=check_images(splits, reduced_for=224))


def seen(name, splits):
    backend = backend_for(name, splits, 56)
    steps = batches(backend, Planner(splits, 1, 4, 56), 0, 2, ("labeled_strong", "weak", "strong"))
    return steps[1] | {"scored": evaluation_views(backend, splits.source)}


@every_backend
def test_large_images_are_decoded_once_and_look_the_same(photos, decoded, name):
    photos = surveyed(photos)
    ours = seen(f"{name}-reduced", photos)
    assert [decoded[path] for path in photos.source.paths] == [1] * 4
    theirs = seen(name, photos)
    assert_same(*({view: views[view] for view in ("weak", "strong")} for views in (ours, theirs)))
    for view, most in (("labeled", 0.5), ("scored", 0.5), ("labeled_strong", 3)):
        assert 0 < grey_levels_apart(ours[view], theirs[view]) < most


def test_a_task_of_small_images_has_no_copies(splits, tmp_path):
    assert backend_for("pillow-reduced", surveyed(splits)).name == "pillow"
    assert not list(tmp_path.rglob("*.ppm"))


def test_copies_that_are_lost_or_cannot_be_written_give_the_same_pixels(
    photos, tmp_path, monkeypatch, caplog
):
    photos = surveyed(photos)
    expected, files = seen("pillow-reduced", photos), sorted(tmp_path.rglob("*.ppm"))
    whole = [file.read_bytes() for file in files]
    files[0].unlink()
    files[1].write_bytes(whole[1][:5000])
    assert_same(seen("pillow-reduced", photos), expected)
    assert [file.read_bytes() for file in files] == whole

    files[0].unlink()
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    assert_same(seen("pillow-reduced", photos), expected)
    assert "decoded each time" in caplog.text


def test_an_image_that_changed_leaves_no_copy_under_its_old_name(photos, tmp_path):
    photos = surveyed(photos)
    shutil.rmtree(next(tmp_path.rglob("reduced-*")))
    Image.fromarray(np.zeros((1200, 1200, 3), np.uint8)).save(photos.source.paths[0])
    with pytest.raises(InputError, match="has changed"):
        seen("pillow-reduced", photos)
