import shutil

import pytest

import fastecb as api
from tests import toy

CLASSES = ("=1+1", 'b, "c"', "café")


@pytest.fixture(scope="session")
def images(toy_images, tmp_path_factory):
    root = shutil.copytree(toy_images, tmp_path_factory.mktemp("named") / "images")
    for domain in root.iterdir():
        for folder, name in zip(sorted(domain.iterdir()), CLASSES, strict=True):
            folder.rename(domain / name)
    return root


@pytest.fixture(scope="session")
def trained(images):
    settings = toy.SETTINGS | {
        "schedule.warmup_steps": 40,
        "schedule.adapt_steps": 0,
        "schedule.eval_every": 40,
    }
    places = {"root": images, "cache_dir": images.parent / "cache"}
    return api.train("demo", settings, data=places, output=images.parent / "run", progress=False)
