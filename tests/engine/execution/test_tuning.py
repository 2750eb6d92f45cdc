"""Self-tuning, by a scripted clock: no test here depends on how long anything takes."""

import json
from dataclasses import replace

import pytest
import torch

from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World
from fastecb.engine.execution import step_check, tuning
from fastecb.engine.execution.fast_path import FastPath
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.tuning import timing
from fastecb.engine.execution.tuning.choice import CANDIDATES, LIMIT_SECONDS, choose, with_winners
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training.run import train
from fastecb.kernels.launch import CompileError
from fastecb.kernels.network.variants import Variant, current_variant

TOY = Workload(toy=True)


def scripted(gains, trial_seconds):
    """Each candidate adds its gain to a step of 100 ms, and each trial moves the clock."""
    now, durations = [0.0], iter(trial_seconds)

    def step_ms(names):
        now[0] += next(durations)
        parts = [gains[name] for name in names]
        return None if None in parts else 100 - sum(parts)

    return *choose(list(gains), step_ms, lambda: now[0]), now[0]


def test_a_candidate_wins_by_more_than_noise_on_top_of_the_winners_before_it():
    winners, times, _ = scripted({"a": 10, "b": -5, "c": None, "d": 0.5, "e": 2}, [1] * 6)
    assert winners == ["a", "e"]
    assert times == {"default": 100, "a": 90, "b": 95, "c": None, "d": 89.5, "e": 88}


@pytest.mark.parametrize(("seconds", "tried"), [([3, 3, 4, 20, 20], 5), ([3, 3, 9, 24], 4), ([31], 1)])
def test_no_trial_starts_that_would_pass_the_limit(seconds, tried):
    _, times, taken = scripted(dict.fromkeys("abcd", 5), seconds)
    assert len(times) == tried and taken < LIMIT_SECONDS


def test_each_candidate_changes_the_path_and_the_step_check_can_undo_it():
    path = FastPath(graph=True, streams=True, fusion="auto", kernels=True)
    assert len({path, *(with_winners(path, [name]) for name in CANDIDATES)}) == 1 + len(CANDIDATES)
    tuned = with_winners(path, ["vendor_stem"])
    assert tuned.plainer()[0] == tuned.within(path) == path and tuned.lost_in(path) == "the tuned kernels"


@pytest.fixture
def timed(monkeypatch):
    """The paths that were timed, on a CPU that passes for a GPU on which cuDNN's stem is the faster."""
    paths = []

    def step_ms(learner, phase, path):
        paths.append(path)
        return 100.0 if path.variant.folded_stem else 90.0

    monkeypatch.setattr(tuning, "_candidates", lambda *_: ["vendor_stem", "wide_norm_tiles"])
    monkeypatch.setattr(timing, "step_ms", step_ms)
    monkeypatch.setattr("fastecb.engine.timing.perf_counter", lambda: 0.0)
    return paths


def tuned(cache, stored=None, workload=TOY, **runtime):
    config = workload.config(**runtime)
    config = replace(config, data=replace(config.data, cache_dir=str(cache)))
    learner = Learner(config, workload.modules(), World(torch.device("cpu")))
    record = tuning.tune(learner, stored or {}, lambda _: None)
    return record, {path.variant for path in learner.paths.values()}


def test_winners_come_from_the_checkpoint_then_the_cache_then_a_timing(timed, tmp_path):
    record, variants = tuned(tmp_path)
    assert record["winners"] == ["vendor_stem"] and variants == {Variant(folded_stem=False)}
    assert tuned(tmp_path) == (record, variants)
    stored = record | {"winners": ["wide_norm_tiles"]}
    assert tuned(tmp_path, stored) == (stored, {Variant(norm_columns=64)})
    assert tuned(tmp_path, stored | {"card": "another"}) == (record, variants)
    assert len(timed) == 3
    assert tuned(tmp_path, stored, precision="fp64")[0]["shapes"] != record["shapes"] and len(timed) == 6
    assert tuned(tmp_path, stored, tune=False) == ({}, {Variant()}) and len(timed) == 6


def test_a_damaged_or_unwritable_cache_only_costs_a_timing(timed, tmp_path):
    record, _ = tuned(tmp_path)
    (file,) = tmp_path.rglob("tuning-*.json")
    for damage in (b"\xff{", b"[]", json.dumps(record | {"winners": [["unknown"]]}).encode()):
        file.write_bytes(damage)
        assert tuned(tmp_path)[0] == record == json.loads(file.read_bytes())
    assert tuned(file)[0] == record


def test_a_run_checks_what_it_tuned_and_names_it(timed, toy_config, tmp_path, monkeypatch):
    checked = []

    def checking(learner, phase, *rest):
        checked.append(learner.paths[phase].variant)
        return step_check.checked_stepper(learner, phase, *rest)

    monkeypatch.setattr("fastecb.engine.training.loop.checked_stepper", checking)
    steps = {"schedule.warmup_steps": 1, "schedule.adapt_steps": 1}
    config = toy_config(steps | {"runtime.tune": True, "runtime.device": "cpu", "data.cache_dir": tmp_path})
    result = train(config)
    assert checked == [Variant(folded_stem=False)] * 2 and result["tuning"]["winners"] == ["vendor_stem"]
    assert RunFolder(config.output).checkpoints.newest(print).progress.tuning == result["tuning"]


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu_candidates_really_run_and_one_that_cannot_loses(tmp_path, monkeypatch):
    config = TOY.config()
    config = replace(
        config,
        data=replace(config.data, cache_dir=str(tmp_path)),
        schedule=replace(config.schedule, adapt_steps=0),
    )
    learner, now = Learner(config, TOY.modules(), World(torch.device("cuda", 0))), [0.0]
    before, asked, step, run = learner.state(), learner.paths["warmup"], learner.step, timing.Stepper.__call__

    def failing_with_wide_tiles(*arguments):
        if current_variant().norm_columns == 64:
            raise CompileError("planted")
        return step(*arguments)

    def taking_scripted_time(stepper, number):
        now[0] += 0.5 if stepper.path.variant.folded_stem else 0.4
        return run(stepper, number)

    monkeypatch.setattr(learner, "step", failing_with_wide_tiles)
    monkeypatch.setattr(timing.Stepper, "__call__", taking_scripted_time)
    monkeypatch.setattr("fastecb.engine.timing.perf_counter", lambda: now[0])
    record = tuning.tune(learner, {}, lambda _: None)
    assert list(record["step_ms"].values()) == [500, 500, 400, None, 400]
    assert learner.paths["warmup"] == with_winners(asked, ["vendor_stem"])
    torch.testing.assert_close(learner.state(), before, rtol=0, atol=0)
