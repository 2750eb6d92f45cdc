import importlib
import os
import pkgutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests import toy

HAS_GPU = torch.cuda.is_available()
SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def import_kernels_for_the_interpreter():
    """Triton chooses its interpreter at import, while our dispatch reads the variable at each call."""
    os.environ["TRITON_INTERPRET"] = "1"
    package = importlib.import_module("fastecb.kernels")
    for module in pkgutil.walk_packages(package.__path__, "fastecb.kernels."):
        importlib.import_module(module.name)
    del os.environ["TRITON_INTERPRET"]


if not HAS_GPU:
    import_kernels_for_the_interpreter()

# Tests run side by side and their nets are tiny: more threads only contend.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail rather than skip every GPU test")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("PyTorch sees no GPU. `make test-gpu RUNNER=...` runs under an emulator.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With a GPU, `-m gpu` selects everything that runs on it."""
    for item in items:
        if HAS_GPU and "kernel_device" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps image stores out of the user's cache folder."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def kernel_device(monkeypatch):
    """Where tensors go through the Triton kernels: the GPU, or else the CPU under the interpreter."""
    if HAS_GPU:
        return torch.device("cuda")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cpu")


@pytest.fixture(scope="session")
def shared_data():
    """Office-31 and the field's split lists, which are for research use and not part of the project."""
    folder = Path(os.environ.get("FASTECB_DATA", SHARED_DATA))
    if not (folder / "office31").is_dir():
        pytest.skip("Office-31 is absent: set FASTECB_DATA to a folder with office31/ and lists/")
    return folder


@pytest.fixture(scope="session")
def toy_images(tmp_path_factory):
    """Plain folders of made-up photos. Copy them before changing any."""
    from benchmarks.feeding_images import write_images

    root = tmp_path_factory.mktemp("toy") / "images"
    write_images(root, ["studio", "street"], toy.CLASSES, toy.PER_CLASS, 48)
    return root


def unvalidated_config(*layers):
    """What `build_config` gives for valid settings by dotted name, where there is no pydantic."""
    from fastecb.engine.config.schema import Config, with_values
    from fastecb.engine.methods import registry

    values = {}
    for name, value in (item for layer in layers for item in layer.items()):
        table, _, entry = name.rpartition(".")
        if "." in table:
            values[table] = values.get(table, {}) | {entry: value}
        else:
            values[name] = str(value) if isinstance(value, Path) else value
    config = with_values(Config(), values)
    return replace(config, method=registry.choose(config.method.name, config.method.settings))


@pytest.fixture
def toy_config(toy_images, tmp_path):
    """Makes the toy run's config from overrides by dotted name; its output is `tmp_path / output`."""
    if find_spec("pydantic"):
        from fastecb.engine.config.loading import build_config
    else:  # as `make gpu-check` allows
        build_config = unvalidated_config

    def make(overrides=None, output="run"):
        cache = toy_images.parent / "cache"
        places = {"data.root": toy_images, "data.cache_dir": cache, "output": tmp_path / output}
        return build_config(toy.SETTINGS, places, overrides or {})

    return make
