import re
import shutil

import pytest

import fastecb as api
from tests.engine.service.plant import PLAN, fill, write_plant


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """`lab`, two weeks of loose images, and a run that has forty labels and a filled audit."""
    root = tmp_path_factory.mktemp("plant")
    write_plant(root)
    domains = root / "lab", root / "week1"
    first = api.adapt(*domains, PLAN, out=root / "first", progress=False)
    sheet = fill(api.suggest(first, count=40, progress=False))
    run = api.adapt(*domains, PLAN, labels=sheet, from_run=first, out=root / "run", progress=False)
    fill(api.suggest(run, count=60, audit=True, progress=False))
    return root


@pytest.fixture
def plant(original, tmp_path, monkeypatch):
    """A copy to change, as the working directory."""
    root = shutil.copytree(original, tmp_path / "plant")
    for path in (*root.glob("*/config.yaml"), *root.glob("*/*.csv")):
        # Where a run began is one of its settings, and stays.
        path.write_text(re.sub(f"(?<!weights: ){re.escape(str(original))}", str(root), path.read_text()))
    monkeypatch.chdir(root)
    return root
