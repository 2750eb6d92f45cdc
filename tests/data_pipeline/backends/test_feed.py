"""Further views, augmentation settings and restarts, in every backend."""

import threading

import numpy as np
import pytest
import torch

from fastecb.data_pipeline.backends import decoder
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.augment import distort, flip_and_crop
from fastecb.data_pipeline.images.reading import evaluation_view, open_image, resize_to_square
from fastecb.data_pipeline.plan import Planner
from fastecb.data_pipeline.preview import to_pixels
from fastecb.data_pipeline.views import Augmentation, is_plain, is_strong
from tests.data_pipeline.feeds import (
    MANY_VIEWS,
    WARMUP,
    assert_same,
    backend_for,
    batches,
    evaluation_views,
    every_backend,
    needs_dali,
    snapshot,
)


def expected_view(path, plan, view, row, size):
    image = open_image(path)
    if is_plain(view):
        return evaluation_view(image, size)
    if is_strong(view):
        image = distort(image, *(part[row] for part in plan.distortions[view]))
    return flip_and_crop(resize_to_square(image, size), plan.crops[view][row], size)


@pytest.mark.parametrize(
    ("name", "weak_apart", "strong_apart"),
    [("pillow", 0, 0), ("cache", 0, 4), pytest.param("dali", 0.5, 0.5, marks=needs_dali)],
)
def test_every_view_is_its_own_draws_applied_to_its_own_image(splits, name, weak_apart, strong_apart):
    planner = Planner(splits, 1, 4, 42)
    (batch,) = batches(backend_for(name, splits, 42), planner, 3, 4, views=MANY_VIEWS)
    plan = planner.plan(3, MANY_VIEWS)
    for view in MANY_VIEWS:
        paths = [splits.paths[number] for number in plan.images(view)]
        expected = np.array([expected_view(path, plan, view, row, 42) for row, path in enumerate(paths)], int)
        apart = np.abs(to_pixels(batch[view]) - expected).mean()
        assert apart <= (strong_apart if is_strong(view) else weak_apart), view
    for field in ("labels", "labeled_indices", "unlabeled_indices"):
        assert batch[field].tolist() == getattr(plan, field).tolist()


def test_an_image_is_decoded_once_for_all_of_its_views(splits, monkeypatch):
    opened = []
    monkeypatch.setattr(decoder, "open_image", lambda path, depth: opened.append(path) or open_image(path))
    batches(backend_for("pillow", splits), Planner(splits, 1, 4, 28), 0, 1, views=MANY_VIEWS)
    assert len(opened) == 3 * 4


def test_warm_up_has_the_labelled_views_alone_and_an_unknown_view_is_refused(splits):
    backend, planner = backend_for("pillow", splits), Planner(splits, 1, 4, 28, **WARMUP)
    (batch,) = batches(backend, planner, 0, 1, ("labeled_strong", "strong2"))
    assert set(batch) == {"labeled", "labeled_strong", "labels", "labeled_indices"}
    with pytest.raises(InputError, match="no view 'stong'"):
        batches(backend, planner, 0, 1, ("stong",))


@every_backend
def test_with_everything_switched_off_every_view_is_the_evaluation_view(splits, name):
    nothing = Augmentation(flip=False, crop=False, operations=[], cutout=0)
    backend = backend_for(name, splits)
    (batch,) = batches(backend, Planner(splits, 1, 8, 28, augmentation=nothing), 0, 1)
    expected = evaluation_views(backend, splits.unlabeled, 8)[batch["unlabeled_indices"]]
    assert_same((batch["weak"], batch["strong"]), (expected, expected))


@pytest.mark.parametrize(
    ("views", "draws"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)]
)
def test_a_batch_has_its_draws_and_tells_the_sets_apart(splits, views, draws):
    planner = Planner(splits, 1, 4, 28, rank=1, world_size=2, draws=3)
    with backend_for("cache", splits, dtype=views).feed(planner, 7, 8) as feed:
        feed.load()
    batch = feed.batch
    assert (batch.draws.shape, batch.draws.dtype) == ((2, 3), draws)
    assert batch.draws.tolist() == planner.plan(7).draws.tolist()
    assert (batch.source_rows, batch.target_rows) == (slice(0, 2), slice(2, 4))


@every_backend
def test_a_restart_gives_the_new_planners_steps_in_the_same_buffers(splits, name):
    backend, threads = backend_for(name, splits), set(threading.enumerate())
    first = Planner(splits, 1, 4, 28, draws=2)
    second = Planner(splits, 1, 4, 28, draws=2, weights={"unlabeled": np.arange(15), "source": np.ones(27)})
    expected, test_views = batches(backend, second, 1, 4), evaluation_views(backend, splits.test)
    with backend.feed(first, 0, 100) as feed:
        addresses = [tensor.data_ptr() for tensor in feed.batch.tensors().values()]
        feed.load()
        for step in (1, 2, 3):
            feed.restart(first, step, 100)
            assert set(threading.enumerate()) <= threads
            assert_same(evaluation_views(backend, splits.test), test_views)
            feed.restart(second, step, 4)
            feed.load()
            feed.render()
            assert_same(snapshot(feed.batch), expected[step - 1])
        assert [tensor.data_ptr() for tensor in feed.batch.tensors().values()] == addresses
        with pytest.raises(IndexError):
            feed.load()
        with pytest.raises(ValueError, match="same rows"):
            feed.restart(Planner(splits, 1, 4, 28), 0, 1)


@needs_dali
def test_a_restart_builds_no_new_dali_pipeline(splits, monkeypatch):
    planner = Planner(splits, 1, 4, 28)
    with backend_for("dali", splits).feed(planner, 0, 100, ("weak",)) as feed:
        feed.load()
        feed.render()
        expected = snapshot(feed.batch)
        monkeypatch.setattr("fastecb.data_pipeline.backends.dali.squares_graph", None)
        feed.restart(planner, 0, 100)
        feed.load()
        feed.render()
    assert_same(snapshot(feed.batch), expected)
