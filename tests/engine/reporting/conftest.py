import itertools

import pytest

from fastecb.engine.runs.folder import RunFolder
from tests.engine.reporting.made_up import write_run


@pytest.fixture
def made_up(tmp_path):
    """`write_run`, into the next numbered folder under `runs`."""
    folders = (RunFolder(tmp_path / "runs" / f"{number:02}") for number in itertools.count())
    return lambda *arguments, **options: write_run(next(folders), *arguments, **options)
