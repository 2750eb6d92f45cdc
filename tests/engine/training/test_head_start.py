"""A warm-up in which the frozen ViT teaches."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.methods.head_start import Lesson
from fastecb.engine.models.building import build_modules
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.storage import read_tensors, within
from fastecb.engine.runs.task import load_task
from fastecb.engine.training import head_start
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests import toy
from tests.engine.distributed import jobs
from tests.runs import Listener, assert_same_weights, logged_steps

HEAD_START = {
    "schedule.warmup_steps": 2,
    "schedule.head_start_steps": 3,
    "schedule.adapt_steps": 1,
    "schedule.batch_size": 2,
    "schedule.selection": "coverage",
}


def test_the_lesson_is_the_first_vits_and_each_image_gets_its_own_row(toy_config, monkeypatch):
    config = toy_config(HEAD_START | {"augmentation.crop": False, "augmentation.flip": False})
    seen, teach = [], Lesson.teach

    def watched(lesson, step, batch):
        rows = batch.labeled_indices
        seen.append(
            (rows.clone(), step.vit.frozen(batch.labeled), lesson.features[rows], lesson.labels[rows])
        )
        teach(lesson, step, batch)

    monkeypatch.setattr(Lesson, "teach", watched)
    train(config)
    splits = load_task(config)
    given = torch.tensor(np.concatenate([splits.source.labels, splits.labeled_target.labels]))
    for number, (rows, read, cached, labels) in enumerate(seen[-5:]):
        torch.testing.assert_close(read, cached, rtol=0, atol=1e-4)
        is_given = rows < len(given)
        assert torch.equal(labels[is_given], F.one_hot(given[rows[is_given]], toy.CLASSES).float())
        assert is_given.all() == (number < 2)

    torch.manual_seed(config.seed)
    first = build_modules(config.model, config.data.image_size, toy.CLASSES).state_dict()
    warm = Checkpoint.read(RunFolder(config.output).checkpoints.after_warmup).state
    torch.testing.assert_close(within(warm, "vit."), within(first, "vit."), rtol=0, atol=0)
    assert not torch.equal(warm["vit_head.fc2.weight"], first["vit_head.fc2.weight"])


def test_what_is_far_from_every_class_is_never_drawn(toy_config, monkeypatch):
    drawn, teach, label = [], Lesson.teach, head_start.label_target

    def all_but_one_far(*arguments):
        found = label(*arguments)
        return found._replace(is_far=torch.arange(len(found.is_far)) != 4)

    def watched(lesson, step, batch):
        drawn.extend(batch.labeled_indices.tolist())
        teach(lesson, step, batch)

    monkeypatch.setattr(head_start, "label_target", all_but_one_far)
    monkeypatch.setattr(Lesson, "teach", watched)
    counts = train(toy_config(HEAD_START | {"data.shots": 0}))["data"]
    assert {row for row in drawn if row >= counts["source"]} == {counts["source"] + 4}


def test_another_run_reads_no_image_again_even_with_another_cnn(toy_config, tmp_path):
    quick = HEAD_START | {"schedule.adapt_steps": 0, "data.cache_dir": tmp_path / "cache"}
    configs = toy_config(quick), toy_config(quick | {"model.cnn_kwargs.num_classes": 20}, "wider")
    listeners = Listener(), Listener()
    for config, listener, count in zip(configs, listeners, (57, 0), strict=True):
        train(config, listener)
        assert any(f"The teacher reads {count} images" in message for message in listener.messages)
    first, wider = (read_tensors(RunFolder(config.output).teacher_file)[0] for config in configs)
    assert torch.equal(F.pad(first["features"], (0, 8)), wider["features"])


@pytest.mark.slow
def test_it_resumes_from_any_stage_and_lends_itself_to_another_method(toy_config):
    settings = HEAD_START | {"data.shots": 0, "method.name": "mme"}
    whole, stopped = toy_config(settings), toy_config(settings, "stopped")
    expected = train(whole)
    for step in (1, 2, 4):
        with pytest.raises(Interrupted):
            train(stopped, Listener(("warmup", step)))
        if step == 2:
            RunFolder(stopped.output).teacher_file.write_bytes(b"torn")
    lent = toy_config(settings | {"method.name": "source_only", "schedule.selection": "last"}, "lent")
    train(lent)
    for config in (stopped, toy_config(settings | {"schedule.warmup_from": lent.output}, "borrower")):
        result = train(config)
        assert_same_weights(whole, config)
        assert logged_steps(whole) == logged_steps(config)
        assert all(result[key] == expected[key] for key in ("supervised", "selected", "selection", "verdict"))


def test_it_needs_a_vit(toy_config):
    with pytest.raises(InputError, match="needs a ViT as its teacher"):
        train(toy_config(HEAD_START | {"model.vit": None, "method.name": "mme"}))


@pytest.mark.slow
def test_two_ranks_give_one_ranks_model(toy_config, tmp_path):
    settings = HEAD_START | {"data.shots": 0, "runtime.precision": "fp64", "optimizer.rule": "adamw"}
    alone, two = (
        toy_config(settings | {"data.cache_dir": tmp_path / f"{n}-cache"}, n) for n in ("alone", "two")
    )
    ranks = jobs.start_ranks(two)
    expected = train(alone)
    for rank in ranks:
        jobs.finish(rank)
    assert_same_weights(alone, two, 1e-8)
    result = RunFolder(two.output).result()
    assert all(result[key] == expected[key] for key in ("selected", "selected_stage"))
    assert result["verdict"]["counts"] == expected["verdict"]["counts"]


@pytest.mark.slow
def test_kills_change_nothing(toy_config):
    settings = HEAD_START | {"schedule.warmup_steps": 4, "schedule.head_start_steps": 12, "data.shots": 0}
    settings |= {"schedule.adapt_steps": 24, "schedule.eval_every": 4, "method.name": "mme"}
    whole, killed = toy_config(settings), toy_config(settings, "killed")
    script = toy.REPOSITORY / "tests/engine/distributed/killed_runs.py"
    jobs.finish(jobs.start([sys.executable, script, jobs.arguments(killed)[1], "6"]))
    expected = train(whole)
    assert_same_weights(whole, killed)
    assert RunFolder(killed.output).result()["verdict"] == expected["verdict"]


@pytest.mark.gpu
def test_it_is_captured_and_gives_the_cpus_weights(toy_config, tmp_path):
    settings = HEAD_START | {"schedule.adapt_steps": 0, "runtime.precision": "fp64", "data.shots": 0}
    settings |= {"data.backend": "cache", "schedule.warmup_steps": 1, "schedule.head_start_steps": 2}
    plain = toy_config(settings, "plain")
    fast = toy_config(settings | {"runtime.device": "cuda", "data.cache_dir": tmp_path / "cache"}, "fast")
    expected, result = train(plain), train(fast)
    assert not result["warnings"] and result["fast_paths"]["cuda_graph"] == {"warmup": True}
    assert result["head_start"]["variant"] == expected["head_start"]["variant"]
    assert_same_weights(plain, fast, 1e-8)
