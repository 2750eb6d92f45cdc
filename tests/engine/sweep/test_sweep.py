import os
import subprocess
import time
from pathlib import Path

import filelock
import pytest
import torch
import yaml

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.sweep import runner
from fastecb.engine.sweep.grid import SWEEPS
from fastecb.engine.sweep.launchers import ThisMachine, find_slots
from fastecb.engine.training import run
from tests import toy
from tests.engine.commands import fastecb
from tests.engine.sweep.sweeps import plan

THRESHOLDS = {"method.tau_vit": [0.4, 0.9], "method.tau_cnn": [0.4, 0.9]}


def last_state(folder):
    return folder.checkpoints.newest(pytest.fail).state


@pytest.mark.slow
def test_a_killed_sweep_goes_on_from_one_warmup_and_each_cell_equals_a_run_alone(
    sweep_file, toy_config, capsys
):
    path = sweep_file(grid=THRESHOLDS, schedule={"adapt_steps": 10**6})  # so that the kill finds it running
    warmup, first, *_ = plan(path).jobs()
    with subprocess.Popen([*toy.FASTECB, "sweep", "--config", path], env=toy.environment()) as sweep:
        while not first.folder.metrics() or first.folder.metrics()[-1]["phase"] == "warmup":
            assert sweep.poll() is None
            time.sleep(0.02)
        sweep.kill()
    # The lock comes free only if the run notices that its sweep has gone.
    with filelock.FileLock(first.folder.path / ".lock", timeout=600):
        steps = {"schedule.adapt_steps": first.folder.checkpoints.newest(pytest.fail).progress.step + 10}

    path = sweep_file(grid=THRESHOLDS, **steps)
    assert fastecb(capsys, "sweep", "--config", path).status == 0
    sweep = plan(path)
    assert not sweep.remaining(Observer())
    logs = [(job.folder.path / "log.txt").read_text() for job in sweep.jobs()]
    assert [log.count("Warm-up step 1.") for log in logs] == [1, 0, 0, 0, 0]
    assert logs[0].count("The model is") == 1
    assert "Resuming from adapt" in logs[1]

    heads = set()
    for job in sweep.runs:
        method = job.config.method.settings
        taus = {"method.tau_vit": method["tau_vit"], "method.tau_cnn": method["tau_cnn"]}
        alone = toy_config(steps | taus, job.folder.path.name)
        result = run.train(alone)
        assert job.warmup.name == warmup.name
        assert all(job.folder.result()[key] == result[key] for key in ("warmup", "last", "selected"))
        torch.testing.assert_close(
            last_state(job.folder), last_state(RunFolder(alone.output)), rtol=0, atol=0
        )
        heads.add(last_state(job.folder)["cnn_head.fc2.weight"].numpy().tobytes())
    assert len(heads) == 4, "the thresholds made no difference, so the comparison shows nothing"


@pytest.mark.slow
def test_a_failed_warmup_takes_only_its_own_runs_with_it(sweep_file, capsys):
    path = sweep_file(tasks=[["studio", "moon"], ["studio", "street"]], grid={"method.name": ["ent", "mme"]})
    for job in plan(path).jobs()[3:-1]:  # in this process, which is quicker
        run.train(job.config)
    status, out, err = fastecb(capsys, "sweep", "--config", path)
    assert status == 3
    assert "There is no folder" in err and "the 2 runs that need it are skipped" in err
    assert "studio-to-moon/name=mme" in out and "studio-to-street" not in out
    assert [bool(job.folder.result()) for job in plan(path).runs] == [False, False, True, True]


def test_each_gpu_has_one_run_at_a_time_and_none_starts_before_its_warmup(sweep_file, monkeypatch):
    active, ended, used = {}, [], []

    class Process:
        returncode = None

        def __init__(self, command, env, **_):
            self.gpu, self.polls = env["CUDA_VISIBLE_DEVICES"], 0
            self.config = yaml.safe_load(Path(command[-1]).read_text())
            assert self.gpu not in active
            assert self.config["schedule"]["warmup_from"] in (None, *ended)
            active[self.gpu] = self
            used.append(len(active))

        def poll(self):
            self.polls += 1
            self.returncode = 0 if self.polls > int(self.gpu) else None
            return self.returncode

        def communicate(self):
            ended.append(active.pop(self.gpu).config["output"])

    sweep = plan(sweep_file(grid=THRESHOLDS | {"seed": [1, 2]}), {"runtime.device": "auto"})
    monkeypatch.setattr(subprocess, "Popen", Process)
    monkeypatch.setattr(runner, "POLL_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5,7")
    assert find_slots(sweep) == ["2", "5", "7"]
    assert runner.run_sweep(sweep, ThisMachine(find_slots(sweep)), Observer()) == []
    assert len(set(ended)) == len(ended) == 10 and max(used) == 3


def test_a_dry_run_lists_the_runs_and_writes_nothing(sweep_file, tmp_path, capsys):
    status, out, _ = fastecb(capsys, "sweep", "--config", sweep_file(), "--grid", "seed=1,2", "--dry-run")
    assert status == 0
    assert out.splitlines() == [
        "Runs: 2. Shared warm-ups: 0.",
        *(f"to do  {tmp_path}/sweep/studio-to-street/seed={seed}" for seed in (1, 2)),
    ]
    assert not (tmp_path / "sweep").exists()


def test_a_sweep_over_a_runs_preset_keeps_out_of_that_runs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert plan("demo", axes=["seed=1,2"]).output == tmp_path / "runs" / "demo-sweep"
    assert plan("ablations").output == tmp_path / "runs" / "ablations"


PRESET_SIZES = {
    "ablations": (8, 1),
    "baselines": (6, 1),
    "thresholds": (36, 1),
    "table-domainnet126-ssda": (14 * 9, 14),
    "table-domainnet40-uda": (12 * 6, 12),
    "table-office31-ssda": (4 * 6, 4),
    "table-officehome-ssda": (24 * 7, 24),
    "table-officehome-uda": (12 * 7, 12),
    "methods-cpu": (17, 2),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in SWEEPS.glob("*.yaml")))
def test_a_preset_has_the_papers_runs(name, tmp_path):
    sweep = plan(name, {"output": tmp_path})
    assert (len(sweep.runs), len(sweep.jobs()) - len(sweep.runs)) == PRESET_SIZES[name]


@pytest.mark.parametrize(
    ("axis", "warmups"),
    [
        ("optimizer.adapt_lr_scale=1,0.1", 1),
        ("schedule.adapt_steps=2,4", 1),
        ("schedule.selection=validation,last", 1),
        ("augmentation.cutout=0,0.5", 1),
        ("augmentation.operations=[rotate,shear_x],[identity]", 1),
        ("augmentation.flip=true,false", 2),
        ("optimizer.rule=sgd,adamw", 2),
        ("optimizer.schedule=paper,cosine", 2),
        ("data.label_column=species,genus", 2),
        ("seed=1,2", 2),
        ("optimizer.cnn_lr=1e-3,1e-2", 2),
        ("model.vit_kwargs.depth=1,2", 2),
        ("data.root=a/images,b/images", 2),
    ],
)
def test_runs_share_a_warmup_only_if_it_is_the_same(sweep_file, axis, warmups):
    sweep = plan(sweep_file(), axes=["method.name=ecb,mme", axis])
    assert (len(sweep.runs), len(sweep.jobs())) == (4, 4 + warmups)


def test_a_grid_that_is_widened_or_pinned_keeps_its_folders(sweep_file):
    path = sweep_file(grid={"method": {"tau_vit": [0.6, 0.60, "7e-1"]}, "seed": [1]})
    names = [job.name for job in plan(path).runs]
    assert names == [f"studio-to-street/tau_vit={tau},seed=1" for tau in (0.6, 0.7)]
    assert set(names) < {job.name for job in plan(path, axes=["seed=1,2"]).runs}
    assert [job.name for job in plan(path, {"method.tau_vit": 0.7}).runs] == names[1:]


def test_values_cannot_lead_out_of_the_sweeps_folder(sweep_file, tmp_path):
    path = sweep_file(
        tasks=[["../..", "/etc"]], grid={"model.cnn_weights": ["../../x", "é" * 200, "é" * 201]}
    )
    folders = {job.folder.path.resolve() for job in plan(path).runs}
    assert len(folders) == 3
    assert all(f.parents[1] == tmp_path / "sweep" and len(os.fsencode(f.name)) < 256 for f in folders)


def test_an_output_with_other_settings_is_refused_before_anything_runs(sweep_file):
    path = sweep_file(grid={"seed": [1, 2]})
    run.train(plan(path).runs[1].config)
    with pytest.raises(InputError, match=r"seed=2 holds a run with other settings: method\.name was 'ecb'"):
        plan(path, {"method.name": "mme"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid": {"method.tau": [0.5]}}, "Did you mean `method.tau_"),
        ({"grid": {"method.tau_vit": [0.6, 60]}}, "must be from 0 to 1"),
        ({"grid": {"seed": "1, 2"}}, "`seed` needs a list"),
        ({"grid": {"seed": []}}, "`seed` needs a list"),
        ({"grid": ["seed"]}, "`grid` must hold"),
        ({"grid": {"output": ["a", "b"]}}, "`output` cannot be in the grid"),
        ({"grid": {"seed": list(range(100)), "data.shots": list(range(100))}}, "the limit is 5,000"),
        ({"grid": {"method.name": ["mme"], "method.tau_vit": [0.6, 60]}}, "must be from 0 to 1"),
        ({"grid": {"method.name": ["mme", 3]}}, "method.name is 3"),
        ({"Grid": {"seed": [1]}}, "Did you mean `grid`"),
        ({"tasks": ["studio", "street"]}, r"\[source, target\] pairs"),
        ({"tasks": [["a", "a"]]}, "has no runs"),
        ({"tasks": [["a", "b"]], "grid": {"data.source": ["c"]}}, "cannot vary data.source too"),
        ({"base": "absent"}, "neither a file nor a preset"),
    ],
)
def test_a_mistake_in_the_file_is_named(sweep_file, settings, message):
    with pytest.raises(InputError, match=message):
        plan(sweep_file(**settings))


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (["seed=1,2", "data.shots=1", " seed =3"], "--grid gives `seed` twice"),
        (["schedule.adapt_steps=10,000"], "10,000, which could be one number or two"),
        (["optimizer.cnn_lr=0,001"], "0,001, which could be one number or two"),
        (["schedule.adapt_steps=500,10.000"], "could be 10000 or 10"),
        (["seed=[1,2]"], "such as seed=1,2,3"),
        (["seed=1,,2"], "such as seed=1,2,3"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(sweep_file, axes, message):
    with pytest.raises(InputError, match=message):
        plan(sweep_file(), axes=axes)


def test_sources_may_be_several_or_tables(sweep_file):
    sweep = plan(sweep_file(), axes=["data.source=[a,b],a+b,sheets/b.csv", "data.target=b,c"])
    assert [job.name.removesuffix("/run") for job in sweep.runs] == [
        "a+b-to-c",
        "a%2Bb-to-b",
        "a%2Bb-to-c",
        "sheets%2Fb.csv-to-b",
        "sheets%2Fb.csv-to-c",
    ]
    assert plan(sweep_file(tasks=[[["a", "b"], "c"]])).runs[0].config.data.sources == ("a", "b")


def test_a_users_log_is_not_written_to(sweep_file):
    path = sweep_file(grid={"seed": [1]})
    (folder := plan(path).runs[0].folder.path).mkdir(parents=True)
    (folder / "log.txt").write_text("mine")
    with pytest.raises(InputError, match=r"log\.txt is not a run's log"):
        plan(path)
