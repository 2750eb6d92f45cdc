import subprocess
import sys
from pathlib import Path

import pytest

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.loading import load_config
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training import run
from tests import toy
from tests.runs import files

FINISHED = Path(__file__).parent / "format_1/project/runs/finished"


@pytest.mark.slow
def test_opening_a_run_folder_loads_neither_timm_nor_the_methods():
    program = """
import sys
from fastecb.engine.runs.folder import RunFolder
folder = RunFolder(sys.argv[1])
assert folder.config() and folder.result() and folder.metrics() and folder.checkpoints.newest(print)
print(*(name for name in sys.modules if name.startswith(("timm", "fastecb.engine.methods"))))
"""
    command = [sys.executable, "-c", program, FINISHED]
    assert subprocess.check_output(command, text=True, env=toy.environment()).split() == []


@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "metrics.jsonl",
        "result.json",
        "model.safetensors",
        "split.json.gz",
        "lists/labeled_source_images_studio.txt",
        "checkpoints/adapt-000000002.safetensors",
    ],
)
def test_training_replaces_no_file_of_the_users(toy_config, tmp_path, name):
    (mine := tmp_path / "run" / name).parent.mkdir(parents=True)
    mine.write_text("my own work\n")
    with pytest.raises(InputError, match=f"{name} .* choose another output"):
        run.train(toy_config())
    assert files(tmp_path / "run") == {mine: b"my own work\n"}


def test_a_run_may_share_a_folder_with_the_lists_that_it_reads_but_never_takes_them_over(
    toy_config, tmp_path
):
    folder, lists = RunFolder(tmp_path / "run"), tmp_path / "run" / "lists"
    lists.mkdir(parents=True)
    for path in (lists / "studio.txt", folder.path / "notes.txt"):
        path.write_text("mine\n")
    folder.check_compatible(config := toy_config({"data.lists": lists}))
    folder.write_config(config)
    with pytest.raises(InputError, match=r"studio\.txt is not part of a run"):
        folder.check_compatible(toy_config())


@pytest.mark.parametrize("name", ["1e5", "007", "no", "1.000", "1:30", "größe"])
def test_a_name_that_looks_like_a_number_survives_in_the_stored_config(toy_config, tmp_path, name):
    folder, config = RunFolder(tmp_path), toy_config({"data.target": name})
    folder.write_config(config)
    assert folder.config().data == load_config(folder.config_file).data == config.data
