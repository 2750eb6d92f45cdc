"""Variants, what a sweep shows while it runs, and submitit."""

import json
import os
import re
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.monitoring.console import console_observer
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.sweep import runner
from fastecb.engine.sweep.launchers import Cluster, ThisMachine
from fastecb.engine.sweep.progress import so_far
from tests.engine.commands import fastecb
from tests.engine.sweep.sweeps import plan, run_jobs_here

VARIANTS = [{}, {"method.name": "sla", "method": {"host": "mme"}}, {"method.name": "mcc", "data.shots": 0}]


def names(jobs):
    return [job and job.name.partition("/")[2] for job in jobs]


def test_each_variant_is_run_at_every_point_of_the_grid(sweep_file):
    sweep = plan(sweep_file(variants=VARIANTS, grid={"seed": [1, 2]}))
    stems = ["", "name=sla,host=mme,", "name=mcc,shots=0,"]
    assert names(sweep.runs) == [f"{stem}seed={seed}" for stem in stems for seed in (1, 2)]
    assert names(run.warmup for run in sweep.runs) == ["warmup,seed=1", "warmup,seed=2"] * 2 + [None] * 2
    assert [run.config.data.shots for run in sweep.runs] == [2, 2, 2, 2, 0, 0]


def test_the_command_line_overrides_a_variant(sweep_file):
    assert names(plan(sweep_file(variants=VARIANTS), {"method.name": "ecb"}).runs) == ["run", "shots=0"]


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ({"a": {}}, "must list settings"),
        (["mme"], "must list settings"),
        ([{"seed": 3}], "the grid varies it"),
        ([{"data.target": "x"}], "cannot set `data.target`"),
        ([{"method.nme": "mme"}], "Did you mean `method.name`"),
    ],
)
def test_a_mistaken_variant_is_named(sweep_file, variants, message):
    with pytest.raises(InputError, match=message):
        plan(sweep_file(variants=variants, grid={"seed": [1, 2]}))


def test_a_shared_warmup_has_a_vit_only_if_a_run_needs_it_and_never_stars_shots(sweep_file, monkeypatch):
    file = sweep_file(grid={"method.name": ["mcc", "bnm", "star"], "method.entropy_weight": [0.1, 0.2]})
    spared = plan(file)
    assert (
        names(run.warmup for run in spared.runs)
        == ["warmup,without-vit"] * 2 + ["warmup,active=true,without-vit"] * 2
    )
    run_jobs_here(monkeypatch)
    assert not runner.run_sweep(spared, ThisMachine([None]), Observer())
    assert spared.runs[0].warmup.folder.result()["warmup"]["vit"] is None
    extended = plan(file, axes=["method.name=mcc,bnm,ecb"])
    assert names(extended.remaining(Observer())) == ["warmup", "name=ecb"]


@pytest.mark.parametrize(
    ("preset", "methods"),
    [
        ("table-officehome-ssda", "ecb ent mme decota cdac sla proml"),
        ("table-office31-ssda", "ecb ent mme star cdac g_abc"),
        ("table-domainnet40-uda", "ecb mcd jan dann sentry gsde"),
    ],
)
def test_a_tables_preset_has_its_published_methods(preset, methods):
    assert {run.config.method.name for run in plan(preset).runs} == set(methods.split())


def test_a_runs_progress_is_read_from_its_log(sweep_file, capsys):
    (job,) = plan(sweep_file(schedule={"adapt_steps": 1000})).runs
    assert so_far(job) == "starting"
    job.folder.path.mkdir(parents=True)
    rows = [{"step": 100, "validation/cnn": 61.25, "time/step_ms": 9}, {"step": 400, "time/step_ms": 500}]
    job.folder.metrics_file.write_text(
        "".join(json.dumps(row | {"phase": "adapt"}) + "\n" for row in rows) + '{"ph'
    )
    assert so_far(job) == "adaptation step 400 of 1000, validation 61.2%, 5 min of it left"
    with console_observer() as observer:
        observer.running({"a": so_far(job)}), observer.running({"a": so_far(job)})
    assert capsys.readouterr().err.count(f"a: {so_far(job)}") == 1


def test_a_job_that_ran_out_of_time_is_submitted_again(sweep_file):
    statuses = [runner.OUT_OF_TIME, None, 0]

    class Scheduler(Observer):
        slots, starts, shown = [0], 0, ()

        def start(self, *_):
            self.starts += 1
            return self, ""

        def poll(self):
            return statuses.pop(0)

        def communicate(self):
            pass

        def running(self, runs):
            self.shown += tuple(runs.values())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "SHOW_SECONDS", 0)
        assert not runner.run_sweep(plan(sweep_file()), scheduler := Scheduler(), scheduler)
    assert (scheduler.starts, scheduler.shown) == (2, ("starting",))


@pytest.mark.slow
def test_submitits_local_executor_runs_the_warmup_first_and_reports_a_failure(sweep_file, capsys):
    pytest.importorskip("submitit")
    file = sweep_file(variants=[{"method.name": "mcc"}, {"method.name": "sla"}], data={"shots": 0})
    status, _, err = fastecb(capsys, "sweep", "--config", file, "--cluster", "local", "--at-once", "2")
    events = re.findall(r"(Started|Finished) \S+/([^\s.]+)", err)
    assert events[:2] == [("Started", "warmup,without-vit"), ("Finished", "warmup,without-vit")]
    assert events[2:] == [("Started", "name=mcc"), ("Started", "name=sla"), ("Finished", "name=mcc")]
    assert status == 3 and " as job " in err and "Test accuracy" in err and "needs labelled target" in err


@pytest.mark.slow
def test_a_job_that_submitit_warns_of_its_time_limit_saves_and_is_submitted_again(sweep_file):
    pytest.importorskip("submitit")
    sweep = plan(sweep_file(schedule={"warmup_steps": 0, "adapt_steps": 60}))
    (run,), jobs = sweep.runs, []

    class Warned(Cluster, Observer):
        def start(self, *arguments):
            process, where = super().start(*arguments)
            jobs.append(process._job)
            deadline = time.monotonic() + 120
            while so_far(run) == "starting" and time.monotonic() < deadline:
                time.sleep(0.05)
            if len(jobs) == 1:
                controller = jobs[0].job_id  # which forwards the warning to its one child
                task = Path(f"/proc/{controller}/task/{controller}/children").read_text()
                os.kill(int(task), signal.SIGUSR2)
            return process, where

    cluster = Warned(sweep, "local", {}, 1)
    assert not runner.run_sweep(sweep, cluster, cluster)
    assert [job.result() for job in jobs] == [runner.OUT_OF_TIME, 0]
    assert [row["step"] for row in run.folder.metrics()] == list(range(1, 61))


def test_a_job_that_runs_out_of_time_twice_at_one_step_fails(sweep_file):
    ended = SimpleNamespace(poll=lambda: runner.OUT_OF_TIME, communicate=lambda: None)
    launcher = SimpleNamespace(slots=[0], start=lambda request, log, slot: (log.touch() or ended, ""))
    observer, warnings, sweep = Observer(), [], plan(sweep_file())
    observer.warn = warnings.append
    assert runner.run_sweep(sweep, launcher, observer) == sweep.runs
    assert "raise timeout_min" in warnings[0]


def test_a_missing_cluster_or_an_unknown_parameter_is_named(sweep_file, capsys, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", "")
    for options, cause in [(["slurm"], "srun"), (["local", "--submit-with", "partiton=a"], "partiton")]:
        status, _, err = fastecb(capsys, "sweep", "--config", sweep_file(), "--cluster", *options)
        assert status == 1 and cause in err
