import pytest

from benchmarks.feeding_images import write_images
from tests.data_pipeline.tasks import load_splits


@pytest.fixture(autouse=True)
def private_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path / "images", ("a", "b"), classes=3, per_class=9, side=48)
    return tmp_path / "images"


@pytest.fixture
def splits(root):
    return load_splits(root, None, "a", "b", shots=1, seed=1)
