import errno
import gc
import multiprocessing
import os
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from fastecb.data_pipeline.backends import store
from fastecb.data_pipeline.backends.decoder import Decoder
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import open_image, resize_to_square
from tests.data_pipeline.tasks import load_splits

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def frozen_garbage():
    """A fork must not collect an earlier test's DALI pipeline, whose threads it lacks."""
    gc.freeze()
    yield
    gc.unfreeze()


def built_domains(splits, cache):
    """Open the store, check all of it against the files, and say which domains had to be built."""
    built = []

    def track(items, description, total):
        built.extend(description.split()[1:] if description.startswith("Caching") else [])
        return items

    squares = store.Store(Decoder(splits), 56, cache, track).read(np.arange(len(splits.paths)))
    assert np.array_equal(squares, [resize_to_square(open_image(path), 56) for path in splits.paths])
    return built


def interrupted_by(fault):
    def track(items, description, total):
        for count, item in enumerate(items):
            if description == "Caching b" and count == total - 1:
                fault()
            yield item

    return track


def test_other_seeds_shots_and_directions_reuse_the_store(root, splits, tmp_path):
    assert built_domains(splits, tmp_path) == ["a", "b"]
    assert built_domains(load_splits(root, None, "b", "a", shots=3, seed=7), tmp_path) == []


def test_a_replaced_image_is_noticed_even_with_the_same_size_and_date(splits, tmp_path):
    path = splits.test.paths[0]
    Image.new("RGB", (20, 20), "red").save(path, "BMP")
    built_domains(splits, tmp_path)
    before = path.stat()
    Image.new("RGB", (20, 20), "blue").save(path, "BMP")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert built_domains(splits, tmp_path) == ["b"]
    assert len(list(tmp_path.rglob("*.squares"))) == 2


def test_a_killed_build_is_never_trusted(splits, tmp_path):
    kill = interrupted_by(lambda: os.kill(os.getpid(), signal.SIGKILL))
    builder = FORK.Process(target=store.Store, args=(Decoder(splits), 56, tmp_path, kill))
    builder.start()
    builder.join()
    assert builder.exitcode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.partial"))
    assert built_domains(splits, tmp_path) == ["b"]
    assert not list(tmp_path.rglob("*.partial"))


def test_a_disk_that_fills_is_reported_and_nothing_is_left(splits, tmp_path):
    def fill():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(InputError, match="No space left"):
        store.Store(Decoder(splits), 56, tmp_path, interrupted_by(fill))
    assert not list(tmp_path.rglob("*.partial"))
    assert built_domains(splits, tmp_path) == ["b"]


def test_a_store_too_large_for_the_disk_is_refused_before_it_is_built(splits, tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    with pytest.raises(InputError, match="GB free"):
        store.Store(Decoder(splits), 56, tmp_path)


def test_damaged_files_in_the_cache_are_made_again(splits, tmp_path):
    built_domains(splits, tmp_path)
    for file in (*tmp_path.rglob("*.squares"), *tmp_path.rglob("*.npy")):
        os.truncate(file, file.stat().st_size // 2)
    assert built_domains(splits, tmp_path) == ["a", "b"]


def test_racing_runs_build_each_domain_once(splits, tmp_path):
    start, results = FORK.Barrier(3), FORK.SimpleQueue()

    def run():
        start.wait()
        results.put(built_domains(splits, tmp_path))

    runs = [FORK.Process(target=run) for _ in range(3)]
    for process in runs:
        process.start()
    for process in runs:
        process.join()
    assert [process.exitcode for process in runs] == [0, 0, 0]
    assert sorted(name for _ in runs for name in results.get()) == ["a", "b"]
