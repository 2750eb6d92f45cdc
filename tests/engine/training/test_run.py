"""A whole run: what it leaves, what it selects, and how it fails."""

import json
import math
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.cli import main
from fastecb.engine.evaluation.criteria import CRITERIA
from fastecb.engine.execution.learner import Learner
from fastecb.engine.inference import assessing
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.monitoring.console import print_summary
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training.run import train
from tests import toy
from tests.runs import assert_same_weights, final_state, logged_steps


def test_the_run_folder(toy_config):
    config = toy_config()
    result = train(config)
    folder = RunFolder(config.output)
    assert folder.config() == config
    assert folder.result() == {"format": 3} | json.loads(json.dumps(result))
    assert logged_steps(config) == [(phase, step) for phase in ("warmup", "adapt") for step in (1, 2, 3, 4)]
    assert {"loss/finding", "kept/vit_teaches", "validation/cnn"} < set(folder.metrics()[-1])
    board = EventAccumulator(str(folder.path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss/supervised_cnn")] == list(range(1, 9))
    assert len(DeployedModel(folder.path).classes) == toy.CLASSES
    scores = assessing.evaluate(folder.path, None, {}, Observer())
    assert (scores["accuracy"], scores["images"]) == (result["selected"]["cnn"], result["data"]["test"])


def test_the_seed_decides_the_weights(toy_config):
    first, again = toy_config(), toy_config({"data.workers": 2}, "again")
    other = toy_config({"seed": 2}, "other")
    for config in (first, again, other):
        train(config)
    assert_same_weights(first, again)
    assert not torch.equal(final_state(first)["cnn.conv1.weight"], final_state(other)["cnn.conv1.weight"])


def test_scrambled_test_labels_change_neither_the_weights_nor_the_choice(toy_config, tmp_path):
    train(toy_config({"schedule.warmup_steps": 0, "schedule.adapt_steps": 0}, "drawn"))
    lists = tmp_path / "drawn" / "lists"
    scrambled = shutil.copytree(lists, tmp_path / "scrambled")
    (test_list,) = scrambled.glob("unlabeled_target_*")
    names, labels = zip(*(line.rsplit(" ", 1) for line in test_list.read_text().splitlines()), strict=True)
    labels = random.Random(0).sample(labels, len(labels))
    test_list.write_text("".join(f"{name} {label}\n" for name, label in zip(names, labels, strict=True)))
    configs = [
        toy_config({"data.lists": f, "schedule.oracle": True}, f"from-{f.name}") for f in (lists, scrambled)
    ]
    honest, blind = map(train, configs)
    assert_same_weights(*configs)
    assert honest["selected"]["step"] == blind["selected"]["step"]
    assert honest["oracle"] != blind["oracle"]


@pytest.mark.parametrize(("accuracies", "step"), [([50, 40, 30], 0), ([50, 70, 60], 2), ([50, 70, 70], 4)])
def test_the_best_on_validation_is_deployed(toy_config, monkeypatch, capsys, accuracies, step):
    script = iter(accuracies)
    monkeypatch.setitem(CRITERIA, "validation", lambda candidate: next(script))
    config = toy_config()
    result = train(config)
    assert result["selected"]["step"] == step
    chosen = Checkpoint.read(Path(config.output) / "checkpoints" / f"adapt-{step:09d}.safetensors").state
    assert all(
        torch.equal(value, chosen[key]) for key, value in DeployedModel(config.output).state_dict().items()
    )
    print_summary(result, config.output)
    assert ("warm-up weights stay selected" in capsys.readouterr().out) == (step == 0)


def test_uda_takes_the_last_step_as_the_papers_presets_ask(toy_config):
    result = train(toy_config({"data.shots": 0, "schedule.selection": "last"}))
    assert result["selected"] == result["last"]
    assert result["last"]["step"] == 4 and result["last"]["cnn"] is not None


def test_a_target_with_no_labels_trains_and_gets_no_accuracy(toy_config, toy_images, tmp_path, capsys):
    root = tmp_path / "images"
    shutil.copytree(toy_images / "studio", root / "studio")
    (root / "street").mkdir()
    for number, path in enumerate((toy_images / "street").rglob("*.jpg")):
        shutil.copy(path, root / "street" / f"{number}.jpg")
    config = toy_config({"data.root": root, "data.shots": 0})
    result = train(config)
    assert [result[stage][branch] for stage in ("warmup", "selected") for branch in ("cnn", "vit")] == [
        None
    ] * 4
    print_summary(result, config.output)
    assert "no accuracy" in capsys.readouterr().out


def test_a_nan_stops_the_run_and_leaves_the_last_good_checkpoint(toy_config, monkeypatch):
    real = Learner.prepare

    def poison(self, phase, step):
        real(self, phase, step)
        if (phase, step) == ("adapt", 2):
            self.networks.cnn_head.fc1.bias.data[0] = math.nan

    monkeypatch.setattr(Learner, "prepare", poison)
    config = toy_config({"schedule.log_every": 100})
    with pytest.raises(InputError, match="loss/supervised_cnn is NaN or infinite at adapt step 3"):
        train(config)
    kept = RunFolder(config.output).checkpoints.newest(print)
    assert kept.progress.step == 2 and all(tensor.isfinite().all() for tensor in kept.state.values())


def test_running_out_of_gpu_memory_names_the_keys_and_blocks_no_retry(toy_config, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patched, pytest.raises(InputError, match=r"Lower schedule\.batch_size"):
        patched.setattr(Learner, "step", exhaust)
        train(toy_config())
    assert train(toy_config({"schedule.batch_size": 2}))["last"]["step"] == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.cnn=resnet19", "timm has no model named 'resnet19'"),
        ("model.cnn=resnet18.no_such_tag", "model.cnn"),
        ("model.vit_weights=absent.pt", "cannot read absent.pt"),
        ("data.target=nowhere", "nowhere"),
        ("optimizer.backend=apex", "github.com/NVIDIA/apex"),
        ("schedule.warmup_from=absent", "not a fastecb run"),
    ],
)
def test_a_mistake_is_one_message_before_any_step(
    toy_config, tmp_path, capsys, monkeypatch, override, message
):
    monkeypatch.setitem(sys.modules, "amp_C", None)
    config = toy_config()
    with pytest.raises(SystemExit, match="1"):
        main(["train", "--config", str(toy.write_config(config, tmp_path / "toy.yaml")), override])
    assert message in capsys.readouterr().err
    assert not RunFolder(config.output).config_file.exists()


def test_weights_that_could_run_code_are_refused(toy_config, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": Payload()}, tmp_path / "weights.pt")
    with pytest.raises(InputError, match="could run code"):
        train(toy_config({"model.cnn_weights": tmp_path / "weights.pt"}))
    assert not (tmp_path / "ran").exists()
