"""The cache backend through the Triton kernels: on the GPU, or else under the interpreter."""

import numpy as np
import pytest
import torch

from benchmarks.feeding_images import write_images
from fastecb.data_pipeline import backends
from fastecb.data_pipeline.backends.cache import CacheBackend
from fastecb.data_pipeline.backends.decoder import Decoder
from fastecb.data_pipeline.backends.store import Store
from fastecb.data_pipeline.backends.upload import STEPS_AHEAD
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.plan import Planner
from fastecb.data_pipeline.views import PAPER_VIEWS
from fastecb.kernels.launch import record_launches
from tests.data_pipeline.feeds import (
    MANY_VIEWS,
    assert_same,
    backend_for,
    batches,
    evaluation_views,
    grey_levels_apart,
    needs_dali,
    snapshot,
)
from tests.data_pipeline.tasks import load_splits

GPU = torch.device("cuda")
ALL_MEMORY = 2**60


@pytest.mark.parametrize("resident", [True, False])
def test_the_kernels_give_the_references_batches(splits, resident, kernel_device, monkeypatch):
    monkeypatch.setattr("fastecb.data_pipeline.backends.cache.IMAGES_PER_UPLOAD", 20)
    planner = Planner(splits, 1, 4, 28)
    view_format = ViewFormat(28, kernel_device, torch.float32)
    backend = CacheBackend(Decoder(splits), view_format, 2, Store(Decoder(splits), 28, None), resident)

    def made(backend):
        further = batches(backend, planner, 0, 1, views=("labeled_strong", "plain", "strong2"))
        return batches(backend, planner, 0, 2), further, evaluation_views(backend, splits.validation)

    ours = made(backend)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert_same(ours, made(backend_for("cache", splits)))


@pytest.mark.parametrize(("views", "count"), [(PAPER_VIEWS, 9), (MANY_VIEWS, 14)])
def test_rendering_is_one_launch_per_view_and_six_for_all_strong_ones(splits, views, count):
    view_format = ViewFormat(28, torch.device("meta"), torch.bfloat16)
    backend = CacheBackend(Decoder(splits), view_format, 0, Store(Decoder(splits), 28, None), resident=False)
    planner = Planner(splits, 1, 4, 28, draws=2)
    with backend.feed(planner, 0, 1, views) as feed, record_launches() as launches:
        feed.render()
    assert len(launches) == count


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "exact"), [("cache", True), pytest.param("dali", False, marks=needs_dali)])
def test_views_on_a_gpu_are_pillows_at_the_papers_size(tmp_path, name, exact):
    write_images(tmp_path, ("a", "b"), classes=4, per_class=12, side=400)
    splits = load_splits(tmp_path, None, "a", "b", shots=1, seed=1)
    planner = Planner(splits, 1, 32, 224)
    both = [backend_for(which, splits, 224, GPU, torch.bfloat16) for which in (name, "pillow")]
    (ours,), (theirs,) = (batches(backend, planner, 0, 1) for backend in both)
    ours["test"], theirs["test"] = (evaluation_views(backend, splits.test) for backend in both)
    assert ours["strong"].is_contiguous(memory_format=torch.channels_last)
    assert grey_levels_apart(ours.pop("strong"), theirs.pop("strong")) <= 4
    for name in ("labels", "labeled_indices", "unlabeled_indices"):
        assert_same(ours.pop(name), theirs.pop(name))
    for view in ours:
        assert grey_levels_apart(ours[view], theirs[view]) <= (0 if exact else 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "reserved_bytes"),
    [
        ("cache", 0),
        ("cache", ALL_MEMORY),
        ("pillow", 0),
        # Only a real card runs DALI, and the emulator's selection leaves out what is slow.
        pytest.param("dali", 0, marks=[needs_dali, pytest.mark.slow]),
    ],
)
def test_a_graph_replays_each_step_while_the_host_runs_ahead(splits, name, reserved_bytes):
    planner, steps = Planner(splits, 1, 2, 28, draws=2), 3 * STEPS_AHEAD
    weighted = Planner(splits, 1, 2, 28, draws=2, weights={"source": np.arange(27)})
    views, turn = (*PAPER_VIEWS, "labeled_plain", "strong2"), steps - 2
    backend = backend_for(name, splits, device=GPU, reserved_bytes=reserved_bytes)
    expected = batches(backend, planner, 0, turn, views=views)
    expected += batches(backend, weighted, turn, steps, views=views)
    replayed = []
    with backend.feed(planner, 0, steps, views) as feed:
        feed.render()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            feed.render()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step in range(steps):
                if step == turn:
                    feed.restart(weighted, turn, steps)
                torch.cuda._sleep(50_000_000)
                feed.load()
                graph.replay()
                replayed.append(snapshot(feed.batch))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_same(replayed, expected)


@pytest.mark.gpu
def test_the_cache_is_resident_only_where_it_fits(splits):
    assert backend_for("cache", splits, device=GPU).resident
    assert not backend_for("cache", splits, device=GPU, reserved_bytes=ALL_MEMORY).resident
    assert backends.choose_backend(splits, ViewFormat(28, GPU, torch.bfloat16), 0)[0] == "cache"
