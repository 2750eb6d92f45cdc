"""Distillation, and the teacher whose soft pseudo-labels it learns."""

import sys

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import evaluation_view, open_image
from fastecb.engine.execution import learner
from fastecb.engine.models.building import build_modules
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.storage import read_tensors, within
from fastecb.engine.runs.task import load_task
from fastecb.engine.stages import distillation
from fastecb.engine.stages.distillation import Distillation
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests import toy
from tests.engine.distributed import jobs
from tests.runs import Listener, assert_same_weights, final_state, logged_steps

HEAD_START = {
    "schedule.warmup_steps": 2,
    "schedule.head_start_steps": 3,
    "schedule.adapt_steps": 1,
    "schedule.batch_size": 2,
    "schedule.selection": "coverage",
}


def test_the_labels_are_the_first_vits_and_each_image_gets_its_own_row(toy_config, monkeypatch):
    config = toy_config(HEAD_START | {"augmentation.crop": False, "augmentation.flip": False})
    seen, teach = [], Distillation.teach

    def watched(stage, step, batch, loss):
        teach(stage, step, batch, loss)
        rows, tables = batch.labeled_indices.clone(), stage._tables
        seen.append((rows, step.vit.frozen(batch.labeled), tables["features"][rows], tables["labels"][rows]))

    monkeypatch.setattr(Distillation, "teach", watched)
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
    drawn, teach, label = [], Distillation.teach, distillation.label_target

    def all_but_one_far(*arguments):
        found = label(*arguments)
        return found._replace(is_far=torch.arange(len(found.is_far)) != 4)

    def watched(stage, step, batch, loss):
        drawn.extend(batch.labeled_indices.tolist())
        teach(stage, step, batch, loss)

    monkeypatch.setattr(distillation, "label_target", all_but_one_far)
    monkeypatch.setattr(Distillation, "teach", watched)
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
        assert all(result[key] == expected[key] for key in ("stages", "selected", "selection", "verdict"))


@pytest.mark.parametrize("selection", ["coverage", "agreement"])
def test_a_vit_that_only_teaches_has_no_optimiser_and_is_not_stored(toy_config, monkeypatch, selection):
    updated, make = [], learner.make_updater
    monkeypatch.setattr(
        learner, "make_updater", lambda module, *more: updated.append(module) or make(module, *more)
    )
    settings = HEAD_START | {"schedule.selection": selection}
    short = toy_config(settings | {"schedule.adapt_steps": 0})
    train(short)
    assert sorted(type(module).__name__ for module in updated) == ["Head", "Head", "ResNet"]
    assert not any(key.startswith(("vit.", "momentum.vit.")) for key in final_state(short))

    extended, whole = toy_config(settings), toy_config(settings, "whole")
    assert train(extended)["selected"] == train(whole)["selected"]
    assert_same_weights(extended, whole)


def test_a_vit_that_was_not_stored_must_still_be_the_one_that_taught(toy_config, tmp_path):
    config, path = toy_config(), tmp_path / "vit.pt"
    first, second = (build_modules(config.model, 32, toy.CLASSES)["vit"].state_dict() for _ in range(2))
    torch.save(first, path)
    train(toy_config(HEAD_START | {"model.vit_weights": path, "schedule.adapt_steps": 0}))
    torch.save(second, path)
    with pytest.raises(InputError, match="no longer has the weights"):
        train(toy_config(HEAD_START | {"model.vit_weights": path}))


OWN_KWARGS = {"embed_dim": 8, "depth": 1, "num_heads": 2}
OWN_TEACHER = HEAD_START | {"teacher.model": "vit_tiny_patch16_224", "teacher.kwargs": OWN_KWARGS}


@pytest.mark.parametrize(
    ("more", "mean", "std"),
    [
        ({"model.vit": None, "method.name": "mme"}, 0.5, 0.5),
        ({"teacher.mean": [0.2] * 3, "teacher.std": [0.1] * 3}, 0.2, 0.1),
    ],
    ids=["as its weights declare", "as it is told"],
)
def test_a_named_teacher_reads_its_own_pixels_and_gives_no_logits(toy_config, tmp_path, more, mean, std):
    plain = timm.create_model("vit_tiny_patch16_224", img_size=48, **OWN_KWARGS).eval()
    torch.save(plain.state_dict(), tmp_path / "teacher.pt")
    own = {"teacher.weights": tmp_path / "teacher.pt", "teacher.image_size": 48, "teacher.precision": "fp64"}
    config = toy_config(OWN_TEACHER | own | more)
    result = train(config)
    crops = [np.array(evaluation_view(open_image(path), 48)) for path in load_task(config).pooled.paths]
    views = (torch.tensor(np.stack(crops)).permute(0, 3, 1, 2).double() / 255 - mean) / std
    expected = plain.double().forward_features(views)[:, 0]
    torch.testing.assert_close(read_tensors(RunFolder(config.output).teacher_file)[0]["features"], expected)
    assert (result["stages"][1]["scores"]["vit"] is None) == (config.model.vit is None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (HEAD_START | {"teacher.image_size": 64}, "teacher.model is not set"),
        (OWN_TEACHER | {"teacher.model": "vit_huger"}, "teacher.model: timm has no model named"),
        (OWN_TEACHER | {"teacher.kwargs": {"num_classes": 5}}, "gives features"),
        (OWN_TEACHER | {"teacher.std": [1, 0, 1]}, "three numbers each"),
        (OWN_TEACHER | {"teacher.weights": "absent.pt"}, "teacher.weights: cannot read"),
    ],
)
def test_a_wrong_teacher_is_named_before_any_step(toy_config, settings, message):
    with pytest.raises(InputError, match=message):
        train(config := toy_config(settings))
    assert not RunFolder(config.output).has_work()


def test_it_needs_a_teacher(toy_config):
    with pytest.raises(InputError, match="needs a teacher"):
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
    assert not result["warnings"] and result["fast_paths"]["cuda_graph"] == {
        "warmup": True,
        "distillation": True,
    }
    assert result["head_start"]["variant"] == expected["head_start"]["variant"]
    assert_same_weights(plain, fast, 1e-8)
