"""A sweep takes no run's word that it has finished."""

import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.engine.commands import fastecb
from tests.engine.sweep.sweeps import plan, run_jobs_here
from tests.runs import files


@pytest.fixture
def done(sweep_file, toy_images, tmp_path, monkeypatch, capsys):
    """A finished sweep. `again` returns the outcome of its command, and the jobs that it started."""
    root = shutil.copytree(toy_images, tmp_path / "images")
    schedule = {"warmup_steps": 1, "adapt_steps": 1}
    path = sweep_file(data={"root": str(root)}, schedule=schedule, grid={"method.name": ["ent", "mme"]})
    started = run_jobs_here(monkeypatch)

    def again(*arguments):
        started.clear()
        return fastecb(capsys, "sweep", "--config", path, *arguments), list(started)

    assert again()[1] == ["warmup", "name=ent", "name=mme"]
    warmup, ent, mme = (job.folder for job in plan(path).jobs())
    return SimpleNamespace(again=again, root=root, warmup=warmup, ent=ent, mme=mme)


def test_copied_data_changes_nothing_and_other_pixels_are_named(done, tmp_path):
    copy = shutil.copytree(done.root, tmp_path / "copy", copy_function=shutil.copy)
    outcome, started = done.again(f"data.root={copy}")
    assert outcome.status == 0 and not started

    Image.new("RGB", (48, 48), "teal").save(next((copy / "studio" / "class_000").iterdir()), "JPEG")
    before = files(tmp_path / "sweep")
    for more in ([], ["--dry-run"]):
        outcome, started = done.again(f"data.root={copy}", *more)
        assert outcome.status == 1 and "name=ent" in outcome.err and "images" in outcome.err and not started
    assert files(tmp_path / "sweep") == before


def test_a_damaged_model_is_made_again_without_its_warmup(done):
    model = done.mme.model_file.read_bytes()
    done.mme.model_file.write_bytes(model[:-8] + bytes(8))
    shutil.rmtree(done.warmup.checkpoints.folder)
    assert done.again()[1] == ["name=mme"]
    assert done.mme.model_file.read_bytes()[-64:] == model[-64:]


@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_a_warmup_whose_checkpoint_is_lost_is_made_again_once_a_run_needs_it(done, harm):
    checkpoint = done.warmup.checkpoints.after_warmup
    if harm == "deleted":
        shutil.rmtree(checkpoint.parent)
    else:
        checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    assert done.again()[1] == []
    outcome, started = done.again("--grid", "method.name=ent,mme,source_only")
    assert outcome.status == 0 and started == ["warmup", "name=source_only"]
    assert done.warmup.result()["warmup"] == done.ent.result()["warmup"]


def test_what_the_runs_left_out_is_told_once_and_reported(done, tmp_path, capsys):
    (done.root / "studio" / "class_000" / "scan.xyz").write_text("not an image")
    outcome, _ = done.again(f"output={tmp_path}/other")
    assert outcome.status == 0 and outcome.err.count("scan.xyz") == 1
    fastecb(
        capsys,
        "report",
        tmp_path / "other/studio-to-street/name=ent",
        "--out",
        tmp_path / "out",
        "--inspect",
        0,
    )
    assert "scan.xyz" in (tmp_path / "out" / "report.html").read_text()
