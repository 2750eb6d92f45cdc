"""Each method has its own keys, and all of them share warm-ups."""

import pytest

from fastecb.engine.config.schema import with_values
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.sweep.names import LONGEST_NAME
from fastecb.engine.training import run
from tests.engine.commands import fastecb
from tests.engine.sweep.sweeps import plan, run_jobs_here
from tests.runs import assert_same_weights

OUTSIDE = """
from dataclasses import dataclass
from pathlib import Path

from fastecb.engine.methods.base import Method
from fastecb.kernels import cross_entropy

Path("imported").touch()


class Scaled(Method):
    @dataclass(frozen=True)
    class Settings:
        scale: float = 1.0

    def adapt(self, step, batch):
        loss = cross_entropy(step.cnn_head(step.cnn(batch.labeled)), batch.labels)
        step.update("scaled", self.config.scale * loss, step.cnn, step.cnn_head)
"""


@pytest.fixture
def outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(OUTSIDE)
    return "mine.py:Scaled"


def names(sweep):
    return [job.folder.path.name for job in sweep.runs]


def assert_each_equals_a_run_alone(sweep, tmp_path):
    for job in sweep.runs:
        alone = {"output": str(tmp_path / "alone" / job.name), "schedule.warmup_from": None}
        result = run.train(config := with_values(job.config, alone))
        assert_same_weights(job.config, config)
        assert all(
            job.folder.result()[key] == result[key] for key in ("warmup", "last", "selected", "selection")
        )


def test_a_key_multiplies_only_the_methods_that_have_it(sweep_file, outside):
    axes = [
        "method.tau_vit=0.5,0.7",
        f"method.name=ecb,mcd,dann,{outside}",
        "method.conquer_steps=2",
        "method.scale=1,2",
    ]
    sweep = plan(sweep_file(), axes=axes)
    assert sorted(names(sweep)) == [
        "name=dann",
        "name=mcd,conquer_steps=2",
        "name=mine.py%3AScaled,scale=1.0",
        "name=mine.py%3AScaled,scale=2.0",
        "tau_vit=0.5,name=ecb,conquer_steps=2",
        "tau_vit=0.7,name=ecb,conquer_steps=2",
    ]
    assert len({job.warmup for job in sweep.runs}) == 1 and not sweep.idle_axes


def test_the_limit_counts_runs_and_not_combinations(sweep_file):
    hundred = [n / 100 for n in range(100)]
    grid = {"method.name": ["ecb", "mme"], "method.tau_vit": hundred, "method.entropy_weight": hundred}
    assert len(plan(sweep_file(grid=grid)).runs) == 200


def test_pinning_the_method_leaves_the_others_keys_idle(sweep_file, outside, capsys):
    path = sweep_file(grid={"method.name": ["mme", outside], "method.scale": [1, 2]})
    status, out, _ = fastecb(capsys, "sweep", "--config", path, "method.name=mme", "--dry-run")
    assert status == 0 and "Runs: 1." in out and "No method in this sweep has method.scale" in out
    assert out.endswith("/name=mme\n")


def test_of_format_1s_copies_of_a_run_the_furthest_is_taken_however_long_its_name(sweep_file):
    path = sweep_file(grid={"method.tau_vit": [0.5, 0.6, 0.7], "model.cnn_weights": ["w" * LONGEST_NAME]})
    # Format 1 named any method's runs as ECB's are named.
    copies, (job,) = plan(path).runs, plan(path, {"method.name": "mme"}).runs
    for copy, checkpoint in zip(
        copies, ("warmup-000000004", "adapt-000000002", "adapt-000000000"), strict=True
    ):
        copy.folder.checkpoints.folder.mkdir(parents=True)
        copy.folder.write_config(job.config)
        (copy.folder.checkpoints.folder / f"{checkpoint}.safetensors").touch()
    assert names(plan(path, {"method.name": "mme"})) == [copies[1].folder.path.name]


@pytest.mark.slow
def test_a_cnn_alone_shares_its_warmup_with_an_outside_method_whose_file_a_report_never_needs(
    sweep_file, outside, tmp_path, monkeypatch, capsys
):
    started = run_jobs_here(monkeypatch)
    path = sweep_file(model={"vit": None}, grid={"method.name": [outside, "mme"], "method.scale": [0.5]})
    assert fastecb(capsys, "sweep", "--config", path).status == 0
    assert started == ["warmup", "name=mine.py%3AScaled,scale=0.5", "name=mme"]
    assert_each_equals_a_run_alone(plan(path), tmp_path)
    assert RunFolder(tmp_path / "sweep/studio-to-street/name=mme").result()["selected"]["vit"] is None

    (tmp_path / "imported").unlink()
    (tmp_path / "mine.py").write_text(OUTSIDE + "# edited, so that it would be run again\n")
    assert fastecb(capsys, "report", "sweep", "--out", "out", "--inspect", 0).status == 0
    assert not (tmp_path / "imported").exists()
    (tmp_path / "mine.py").unlink()
    status, out, err = fastecb(capsys, "report", "sweep", "--out", "out", "--inspect", 1)
    assert status == 0 and "| Scaled " in out and "| mme " in out and "missing" not in err
    assert ">scaled<" in (tmp_path / "out/figures/run-1-curves.svg").read_text()
    assert "None" not in (tmp_path / "out/report.html").read_text().split("<figure>")[0]


@pytest.mark.slow
def test_selection_and_strong_views_are_each_runs_own_after_a_shared_warmup(
    sweep_file, tmp_path, monkeypatch, capsys
):
    started = run_jobs_here(monkeypatch)
    grid = {
        "schedule.selection": ["last", "validation"],
        "augmentation.operations": [["rotate"], ["solarize"]],
    }
    path = sweep_file(grid=grid, optimizer={"rule": "adamw", "schedule": "cosine"})
    assert fastecb(capsys, "sweep", "--config", path).status == 0
    assert started[:2] == ["warmup", "selection=last,operations=rotate"] and len(started) == 5
    assert_each_equals_a_run_alone(plan(path), tmp_path)
