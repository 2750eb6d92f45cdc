"""The papers' methods in short runs: each one's mechanism fires, and each resumes."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import beta

import fastecb
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.feeding import make_planner
from fastecb.engine.execution.learner import Learner
from fastecb.engine.inference import assessing
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.methods import METHODS
from fastecb.engine.methods.parts.mixing import larger_beta_share
from fastecb.engine.methods.registry import choose
from fastecb.engine.methods.source_only import SourceOnly
from fastecb.engine.models.ensemble import as_deployed
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.storage import within
from fastecb.engine.runs.task import load_task
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests import toy
from tests.engine import commands
from tests.runs import Listener, assert_same_weights, final_state

CPU = World(torch.device("cpu"))
STEPS = {"schedule.adapt_steps": 6, "schedule.eval_every": 3, "schedule.checkpoint_every": 100}


def fired(name):
    return lambda logged, state: any(logged[name])


# What shows in a run's log, by metric, and in its last state.
MECHANISMS = {
    "cdac": lambda logged, _: max(logged["pairs/alike"]) > 1 / 4 and all(logged["loss/consistency"]),
    "sla": lambda logged, state: (
        [moved > 0 for moved in logged["labels/moved"]] == [False] * 2 + [True] * 4
        and state["state.centres"].any()
        and all(logged["loss/clustering"])
    ),
    "sla_over_mme": lambda logged, _: all(loss < 0 for loss in logged["loss/unlabeled"]),
    "decota": lambda logged, state: (
        any(logged["kept/for_cnn"])
        and any(logged["kept/for_source_cnn"])
        and not torch.equal(state["cnn.conv1.weight"], state["source_cnn.conv1.weight"])
    ),
    "proml": lambda logged, state: (
        all(logged["loss/within"]) and torch.allclose(state["state.prototypes"].norm(dim=1), torch.ones(3))
    ),
    "g_abc": lambda logged, state: (
        any(logged["loss/clustering"])
        and torch.equal(state["sampling.chosen"] > 0, state["state.labels"] >= 0)
    ),
    "star": lambda _, state: (
        torch.equal(state["state.asked"], state["sampling.unlabeled"] == 0)
        and torch.equal(state["state.asked"], state["sampling.chosen"] > 0)
        and state["state.drift"].all()
    ),
    "sentry": lambda logged, state: (
        any(logged["kept/consistent"]) and (state["state.queue"] >= 0).all() and "sampling.unlabeled" in state
    ),
    "coal": lambda logged, state: (
        any(logged["loss/self_training"])
        and 8 <= (state["state.labels"] >= 0).sum() <= 12  # 30% of 33, rounded in each class
        and "sampling.source" in state
    ),
    "jan": fired("loss/transfer"),
    "gsde": lambda logged, state: (
        not any(logged["kept/added"][:3])
        and any(logged["kept/added"][3:])
        and (state["state.labels"] >= 0).sum() == round(33 / 2)
    ),
    "atdoc": lambda _, state: (state["state.scores"] != 1 / 3).any(1).all(),
    "mdd": lambda logged, state: (
        all(logged["loss/transfer"]) and state["momentum.adversary.fc2.weight"].any()
    ),
    "mcc": fired("loss/transfer"),
    "bnm": lambda logged, _: all(loss < 0 for loss in logged["loss/transfer"]),
}


def adaptation_log(config):
    rows = [row for row in RunFolder(config.output).metrics() if row["phase"] == "adapt"]
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.parametrize("name", toy.PAPERS_METHODS)
def test_its_mechanism_fires_with_no_vit_and_a_stopped_run_ends_as_an_unbroken_one(toy_config, name):
    whole, broken = (toy_config(toy.PAPERS_METHODS[name] | STEPS, output) for output in ("whole", "broken"))
    result = train(whole)
    assert MECHANISMS[name](adaptation_log(whole), final_state(whole))
    assert result["selected"]["vit"] is None and not any("vit" in key for key in final_state(whole))
    for step in (2, 3):
        with pytest.raises(Interrupted):
            train(broken, Listener(("adapt", step)))
    again = train(broken)
    assert_same_weights(whole, broken)
    assert (again["warmup"], again["selected"]) == (result["warmup"], result["selected"])


@pytest.mark.slow
@pytest.mark.parametrize("name", toy.PAPERS_METHODS)
def test_it_follows_a_head_start_and_takes_shots(toy_config, name):
    settings = {"schedule.head_start_steps": 2, "schedule.warmup_steps": 1, "data.shots": 1}
    result = train(toy_config(toy.PAPERS_METHODS[name] | settings))
    assert result["last"]["step"] == 4 and None not in (result["warmup"]["cnn"], result["last"]["cnn"])


def test_ecbs_warmup_serves_a_method_with_no_vit_but_not_the_other_way_round(toy_config):
    train(lender := toy_config({"schedule.adapt_steps": 0}, "ecb"))
    alone = toy_config({"method.name": "mdd"}, "alone")
    shared = toy_config({"method.name": "mdd", "schedule.warmup_from": lender.output}, "shared")
    train(alone), train(shared)
    assert_same_weights(alone, shared)
    with pytest.raises(InputError, match="warmed up no ViT"):
        train(toy_config({"schedule.warmup_from": alone.output}, "borrower"))


@pytest.mark.parametrize(
    ("name", "message"),
    [*((name, "needs labelled target") for name in ("sla", "decota", "proml")), ("star", "from 1")],
)
def test_a_method_that_needs_shots_says_so(toy_config, name, message):
    with pytest.raises(InputError, match=message):
        train(toy_config({"method.name": name, "data.shots": 0}))


def test_star_learns_only_the_labels_that_it_asks_for_and_is_not_tested_on_them(toy_config, tmp_path):
    config = toy_config(toy.PAPERS_METHODS["star"] | STEPS)
    result, splits = train(config), load_task(config)
    asked, usual = result["data"]["asked"], load_task(toy_config())
    names = [entry.name for entry in splits.listing.unlabeled]
    assert len(asked) == 2 * toy.CLASSES and result["data"]["labeled_target"] == 0
    labels = final_state(config)["state.labels"]
    assert [f"class_{labels[names.index(name)]:03d}" for name in asked] == [
        name.split("/")[1] for name in asked
    ]
    left = {entry.name for entry in usual.listing.test} - set(asked)
    assert result["data"]["test"] == len(left) < len(usual.test)
    scored = assessing.evaluate(config.output, None, {}, Observer())
    assert (scored["images"], scored["accuracy"]) == (len(left), result["selected"]["cnn"])
    assert result["warmup"]["cnn"] * len(left) / 100 == pytest.approx(
        round(result["warmup"]["cnn"] * len(left) / 100)
    )

    # Every label that it did not ask for is changed, the shots' too.
    lists = shutil.copytree(f"{config.output}/lists", tmp_path / "lists")
    for file in lists.glob("*labeled_target*"):
        rows = [line.rsplit(" ", 1) for line in file.read_text().splitlines()]
        file.write_text("".join(f"{name} {label if name in asked else 0}\n" for name, label in rows))
    changed = toy_config(toy.PAPERS_METHODS["star"] | STEPS | {"data.lists": lists}, "changed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastecb.data_pipeline.datasets.lists.check_numbering", lambda *_: None)
        train(changed)
    assert_same_weights(config, changed)


@pytest.mark.parametrize(
    ("declared", "images", "message"), [(False, 1, "must declare"), (True, 7, "at most")]
)
def test_asking_beyond_the_budget_is_refused(toy_config, monkeypatch, declared, images, message):
    class Greedy(SourceOnly):
        asks_for_labels = declared

        def refresh(self, pause):
            pause.ask(torch.arange(images))

    monkeypatch.setitem(METHODS, "greedy", Greedy)
    with pytest.raises(InputError, match=message):
        train(toy_config({"method.name": "greedy"}))


def test_decota_deploys_the_mean_of_its_two_networks(toy_config, toy_images, tmp_path, capsys):
    config = toy_config(toy.PAPERS_METHODS["decota"] | {"schedule.selection": "last"})
    result, state = train(config), final_state(config)
    model, views = DeployedModel(config.output), torch.randn(5, 3, 32, 32)
    torch.testing.assert_close(model.state_dict(), as_deployed(state, ["cnn", "source_cnn"]))
    each = [head(cnn(views)).softmax(1) for cnn, head in zip(model.cnn, model.cnn_head, strict=True)]
    torch.testing.assert_close(model(views).softmax(1), sum(each) / 2)
    assert assessing.evaluate(config.output, None, {}, Observer())["accuracy"] == result["selected"]["cnn"]
    found = fastecb.load(config.output, "cpu").predict(toy_images / "street", none_of_these=True)
    assert len(found) == toy.CLASSES * toy.PER_CLASS


@pytest.mark.slow
def test_decotas_two_networks_export_and_report(toy_config, tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    train(config := toy_config(toy.PAPERS_METHODS["decota"]))
    for arguments in (["export"], ["export", "--int8"], ["report", "--out", tmp_path / "report"]):
        assert commands.fastecb(capsys, *arguments, config.output).status == 0
    assert len(list((tmp_path / "report" / "figures").iterdir())) == 6


def test_a_gsde_round_starts_from_the_warmup_with_fresh_momentum(toy_config):
    still = {"optimizer.weight_decay": 0, "schedule.adapt_steps": 4, "schedule.checkpoint_every": 1}
    train(config := toy_config(toy.PAPERS_METHODS["gsde"] | still | {"optimizer.lr_gamma": 1}))
    checkpoints = RunFolder(config.output).checkpoints
    start, after = (Checkpoint.read(path).state for path in checkpoints.paths()[-3:-1])
    # One step of Nesterov's from rest, at the full rate, moves by 1.9 times the gradient that it keeps.
    for name, rate in (("cnn.conv1.weight", 1e-3), ("discriminator.d3.weight", 1e-2)):
        torch.testing.assert_close(
            after[name], start[name] - 1.9 * rate * after[f"momentum.{name}"], rtol=0, atol=1e-6
        )
    assert within(after, "warmed_up.").keys() == within(after, "cnn.").keys()


def test_slas_rate_restarts_with_its_centres():
    workload = Workload(toy=True)
    learner = Learner(replace(workload.config(), method=choose("sla", {})), workload.modules(), CPU)
    factors = [learner.stages["adapt"].learning_rate_factor(step) for step in (0, 9_999, 10_000, 10_001)]
    assert factors == pytest.approx([1, 1.9999**-0.75, 1, 1.0001**-0.75])


def test_chosen_rows_follow_their_weights_and_change_no_other_row(toy_config):
    config = toy_config()
    splits, views = load_task(config), ("labeled", "labeled_strong", "weak")
    weights = {"chosen": np.arange(len(splits.unlabeled)) == 5}
    usual, more = (
        make_planner(config, splits, CPU, **extra).plan(3, views)
        for extra in ({}, {"weights": weights, "chosen": True})
    )
    assert more.labels.tolist() == [*usual.labels, -1, -1, -1, -1]
    assert more.labeled_indices.tolist() == [*usual.labeled_indices, 5, 5, 5, 5]
    assert {splits.paths[number] for number in more.labeled[8:]} == {splits.unlabeled.paths[5]}
    assert all(np.array_equal(more.crops[view][: len(rows)], rows) for view, rows in usual.crops.items())
    assert len(more.crops["labeled"]) == len(more.distortions["labeled_strong"].cutouts) == 12


@pytest.mark.parametrize("alpha", [0.75, 1.0, 4.0])
def test_the_mixing_share_has_betas_distribution(alpha):
    cells, places = (torch.arange(500.0) + 0.5) / 500, np.linspace(0.05, 0.95, 10)
    ours = larger_beta_share(alpha, torch.cartesian_prod(cells, cells).T)
    assert np.quantile(ours.numpy(), places) == pytest.approx(
        beta.ppf((1 + places) / 2, alpha, alpha), abs=2e-3
    )
