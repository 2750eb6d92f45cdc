import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional

from benchmarks.feeding_images import write_images
from fastecb.data_pipeline import backends
from fastecb.data_pipeline.backends.geometry import cutout_boxes
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.augment import distort
from fastecb.data_pipeline.images.reading import open_image
from fastecb.data_pipeline.plan import Planner
from fastecb.data_pipeline.views import PAPER_VIEWS, Augmentation
from fastecb.kernels.augment.operations import Operation
from tests.data_pipeline.feeds import (
    CPU,
    WARMUP,
    OneOperation,
    assert_same,
    backend_for,
    batches,
    evaluation_views,
    every_backend,
    grey_levels_apart,
    needs_dali,
    snapshot,
)
from tests.data_pipeline.tasks import load_splits


@pytest.fixture
def planner(splits):
    return Planner(splits, 1, 4, 28)


def test_pillows_views_are_torchvisions_in_float64(splits, planner):
    (batch,) = batches(backend_for("pillow", splits, dtype=torch.float64), planner, 5, 6)
    plan = planner.plan(5)
    assert batch["labels"].tolist() == plan.labels.tolist()
    for view in PAPER_VIEWS:
        for row, (flip, top, left) in enumerate(plan.crops[view].tolist()):
            image = open_image(splits.paths[plan.images(view)[row]])
            if view == "strong":
                image = distort(image, *(part[row] for part in plan.distortions[view]))
            for size in ([image.height, 32], [32, 32]):  # the order that Pillow had for the paper
                image = functional.resize(image, size, functional.InterpolationMode.BICUBIC)
            image = functional.crop(functional.hflip(image) if flip else image, top, left, 28, 28)
            levels = functional.pil_to_tensor(image).double() / 255
            expected = functional.normalize(levels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
            torch.testing.assert_close(batch[view][row], expected, rtol=0, atol=1e-15)


def test_cutout_boxes_are_what_pillow_paints(splits):
    drawn = OneOperation(Operation.IDENTITY, splits, 1, 200, 28).plan(0).distortions["strong"]
    sizes = np.random.default_rng(0).integers(1, 90, size=(200, 2))
    for row, box in enumerate(cutout_boxes(drawn, sizes)):
        black = Image.new("RGB", tuple(sizes[row].tolist()))
        painted = distort(black, *(part[row] for part in drawn))
        assert painted.getbbox() == tuple(box)
        assert painted.getpixel(painted.getbbox()[:2]) == (125, 123, 114)


@every_backend
def test_a_resumed_feed_gives_the_unbroken_ones_batches(splits, planner, name):
    unbroken = batches(backend_for(name, splits), planner, 0, 9)
    assert_same(batches(backend_for(name, splits, workers=0), planner, 5, 9), unbroken[5:])
    assert not torch.equal(unbroken[0]["strong"], unbroken[1]["strong"])


@every_backend
def test_ranks_and_fewer_views_keep_the_same_draws(splits, planner, name):
    backend = backend_for(name, splits)
    (whole,) = batches(backend, planner, 2, 3)
    for views in (("labeled",), ("labeled", "weak"), ("labeled", "strong")):
        (fewer,) = batches(backend, planner, 2, 3, views=views)
        indices = ("labeled_indices", "unlabeled_indices")[: len(views)]
        assert_same(fewer, {key: whole[key] for key in ("labels", *indices, *views)})
    (second,) = batches(backend, Planner(splits, 1, 4, 28, rank=1, world_size=2), 2, 3)
    assert_same(second, {key: rows[[2, 3, 6, 7][: len(rows) // 2]] for key, rows in whole.items()})
    assert set(batches(backend, Planner(splits, 1, 4, 28, **WARMUP), 0, 1)[0]) == {
        "labeled",
        "labels",
        "labeled_indices",
    }


@every_backend
def test_a_batch_keeps_its_addresses_and_evaluation_does_not_disturb_it(root, name):
    splits = load_splits(root, None, "a", "b", shots=0, seed=1)
    backend, planner = backend_for(name, splits, dtype=torch.bfloat16), Planner(splits, 1, 4, 28)
    random_state, threads = torch.get_rng_state(), set(threading.enumerate())
    expected, test_views = batches(backend, planner, 0, 2), evaluation_views(backend, splits.test)
    with backend.feed(planner, 0, 100, PAPER_VIEWS) as feed:
        addresses = [tensor.data_ptr() for tensor in feed.batch.tensors().values()]
        for step in range(2):
            feed.load()
            feed.render()
            next(backend.evaluation(splits.source, range(27), 4))
            for rows in (range(3, 13), range(1, 27, 4), range(1), range(0)):
                parts = list(backend.evaluation(splits.test, rows, 4))
                assert_same(parts, list(test_views[list(rows)].split(4)) if rows else [])
            feed.render()
            assert_same(snapshot(feed.batch), expected[step])
        assert [tensor.data_ptr() for tensor in feed.batch.tensors().values()] == addresses
    assert (feed.batch.labeled.shape, feed.batch.strong.dtype) == ((4, 3, 28, 28), torch.bfloat16)
    assert feed.batch.strong.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("name", ["pillow", pytest.param("dali", marks=needs_dali)])
def test_a_file_that_vanishes_during_a_run_is_named(splits, planner, name):
    backend = backend_for(name, splits)
    splits.labeled_target.paths[0].unlink()
    with pytest.raises(InputError, match=str(splits.labeled_target.paths[0])):
        batches(backend, planner, 0, 1)


@needs_dali
@pytest.mark.parametrize("strong_views", [0, 1, 2])
def test_dalis_gpu_graph_builds_and_serialises(strong_views):
    from fastecb.data_pipeline.backends.dali_graph import squares_graph

    graph = squares_graph(lambda: None, 256, True, strong_views, batch_size=32, num_threads=4, device_id=None)
    serialised = graph.serialize()
    assert b"mixed" in serialised
    assert (b"WarpAffine" in serialised) == (strong_views > 0)


@pytest.mark.parametrize(
    ("spare", "has_dali", "name", "reason"),
    [(10**9, True, "cache", "fit in"), (10, True, "dali", "streamed"), (10, False, "cache", "paged")],
)
def test_auto_prefers_the_cache_then_dali_then_paging(splits, monkeypatch, spare, has_dali, name, reason):
    monkeypatch.setattr(backends, "spare_bytes", lambda device, reserved_bytes: spare)
    monkeypatch.setattr(backends, "has_dali", lambda: has_dali)
    chosen, why = backends.choose_backend(splits, ViewFormat(224, torch.device("cuda"), torch.bfloat16), 0)
    assert chosen == name
    assert reason in why
    assert backends.choose_backend(splits, ViewFormat(224, CPU, torch.float32), 0)[0] == "pillow"


def test_dali_without_dali_says_how_to_install_it(splits, monkeypatch):
    monkeypatch.setattr(backends, "has_dali", lambda: False)
    with pytest.raises(InputError, match=r"\.\[dali\]"):
        backend_for("dali", splits)


@needs_dali
@pytest.mark.parametrize("damage", ["stray bytes", "emptied"])
def test_a_file_that_stops_dali_during_a_run_is_named(splits, planner, damage):
    backend, path = backend_for("dali", splits), splits.labeled_target.paths[0]
    path.write_bytes(path.read_bytes().replace(b"\xff\xdb", b"\0\xff\xdb", 1) if damage != "emptied" else b"")
    cause = "the file is empty" if damage == "emptied" else "DALI cannot decode it.*data.backend=cache"
    with pytest.raises(InputError, match=f"{path}: {cause}"):
        batches(backend, Planner(splits, 1, 4, 28, **WARMUP), 0, 1)


@needs_dali
def test_dali_gets_large_images_shrunk_with_their_geometry_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("fastecb.data_pipeline.backends.dali.MOST_DECODED_PIXELS", 200**2)
    monkeypatch.setattr("fastecb.data_pipeline.backends.dali.MOST_BITMAP_PIXELS", 200**2)
    write_images(tmp_path, ("a", "b"), classes=2, per_class=3, side=400)
    splits = load_splits(tmp_path, None, "a", "b", shots=0, seed=1)
    planner = Planner(splits, 1, 6, 28, augmentation=Augmentation(operations=["rotate", "translate_x"]))
    (ours,), (theirs,) = (batches(backend_for(name, splits), planner, 0, 1) for name in ("dali", "pillow"))
    assert grey_levels_apart(ours["weak"], theirs["weak"]) <= 0.5
    assert grey_levels_apart(ours["strong"], theirs["strong"]) <= 2
