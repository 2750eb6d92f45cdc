"""Methods from outside the package: naming them, their settings, and resuming them."""

import re
import shutil
import sys
import textwrap

import pytest
import torch

import fastecb
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.loading import build_config
from fastecb.engine.config.schema import differences
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.methods import METHODS
from fastecb.engine.methods.parts.balance import class_balanced
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.storage import within
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests import toy
from tests.engine import commands
from tests.runs import Listener, assert_same_weights, final_state

MEAN_TEACHER = toy.OUTSIDE_METHODS["mean_teacher"]
FIXMATCH = """
from fastecb.data_pipeline.batch import Batch
from fastecb.engine.methods.base import Method, Step
from fastecb.kernels import cross_entropy, pseudo_label_loss


class FixMatch(Method):
    unlabeled_views = ("weak", "strong")

    def adapt(self, step: Step, batch: Batch) -> None:
        views = batch.labeled, batch.weak, batch.strong
        labeled, weak, strong = step.cnn_head(step.cnn(*views)).split([len(v) for v in views])
        pseudo = pseudo_label_loss(strong, weak, self.config.tau_cnn)
        step.record("kept/cnn_teaches", pseudo.mask)
        step.update("total", cross_entropy(labeled, batch.labels) + pseudo.loss, step.cnn, step.cnn_head)
"""


@pytest.mark.parametrize("name", toy.OUTSIDE_METHODS)
def test_a_run_stopped_before_between_and_at_its_pauses_ends_as_an_unbroken_one(toy_config, name):
    settings = toy.OUTSIDE_METHODS[name] | {"model.vit": None, "schedule.adapt_steps": 5}
    whole, broken = toy_config(settings, "whole"), toy_config(settings, "broken")
    result = train(whole)
    for place in (("warmup", 4), ("adapt", 2), ("adapt", 3)):
        with pytest.raises(Interrupted):
            train(broken, Listener(place))
    assert train(broken)["selected"] == result["selected"]
    assert_same_weights(whole, broken)
    assert result["selected"]["vit"] is None and not any("vit" in key for key in final_state(whole))


def test_the_teacher_is_the_students_moving_average_and_is_what_is_deployed(toy_config):
    settings = {"schedule.adapt_steps": 2, "schedule.checkpoint_every": 1, "schedule.selection": "last"}
    config = toy_config(MEAN_TEACHER | settings | {"runtime.precision": "fp64"})
    result, checkpoints = train(config), RunFolder(config.output).checkpoints
    states = [Checkpoint.read(path).state for path in checkpoints.paths()[-3:]]
    deployed = DeployedModel(config.output).state_dict()
    for key in ("cnn.conv1.weight", "cnn.bn1.running_var", "cnn_head.fc2.weight"):
        start, first, second = (state[key] for state in states)
        expected = 0.25 * start + 0.25 * first + 0.5 * second
        torch.testing.assert_close(
            states[-1][key.replace("cnn", "teacher")], expected, rtol=1e-12, atol=1e-14
        )
        assert torch.equal(deployed[key], states[-1][key.replace("cnn", "teacher")])
    assert (result["deployed"], result["selection"]) == ("teacher", "last step")


def test_a_frozen_copy_keeps_the_warmups_weights_and_a_learning_one_leaves_them(toy_config):
    config = toy_config(toy.OUTSIDE_METHODS["pairs"])
    train(config)
    state = final_state(config)
    torch.testing.assert_close(within(state, "anchor."), within(state, "cnn."), rtol=0, atol=0)
    assert not torch.equal(state["twin.conv1.weight"], state["cnn.conv1.weight"])
    assert state["state.visits"].sum() == 4 * 2 * config.schedule.batch_size


def test_flexmatch_notes_the_images_that_it_is_sure_of(toy_config):
    config = toy_config(toy.OUTSIDE_METHODS["flexmatch"] | {"method.threshold": 0, "schedule.adapt_steps": 2})
    train(config)
    assert (final_state(config)["state.learnt"] < toy.CLASSES).sum() == 2 * config.schedule.batch_size


@pytest.mark.parametrize("name", ["mean_teacher", "pairs"])
def test_a_warmup_borrowed_from_another_method_gives_the_same_run(toy_config, name):
    lender = toy_config(toy.OUTSIDE_METHODS["flexmatch"] | {"schedule.adapt_steps": 0}, "lender")
    train(lender)
    alone = toy_config(toy.OUTSIDE_METHODS[name], "alone")
    shared = toy_config(toy.OUTSIDE_METHODS[name] | {"schedule.warmup_from": lender.output}, "shared")
    assert train(alone)["selected"] == train(shared)["selected"]
    assert_same_weights(alone, shared)


def test_a_run_is_used_without_its_methods_file(toy_config, toy_images, tmp_path, capsys):
    file = shutil.copy(toy.REPOSITORY / "examples" / "mean_teacher.py", tmp_path)
    config = toy_config(MEAN_TEACHER | {"method.name": f"{file}:MeanTeacher"})
    train(config)
    (tmp_path / "mean_teacher.py").write_text("raise SystemExit('it was imported')")
    assert (
        len(fastecb.load(config.output, "cpu").predict(toy_images / "street")) == toy.CLASSES * toy.PER_CLASS
    )
    assert commands.fastecb(capsys, "eval", config.output).status == 0


def test_the_documented_fixmatch_runs_from_a_file_a_module_or_the_registry(toy_config, tmp_path, monkeypatch):
    manual = (toy.REPOSITORY / "docs" / "methods.md").read_text(encoding="utf-8")
    assert FIXMATCH.strip() == textwrap.dedent(re.search(r"```python\n(.*?) *```", manual, re.S)[1]).strip()
    (tmp_path / "my_methods.py").write_text(FIXMATCH)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_methods", raising=False)
    monkeypatch.setitem(METHODS, "fixmatch", __import__("my_methods").FixMatch)
    names = (f"{tmp_path}/my_methods.py:FixMatch", "my_methods:FixMatch", "fixmatch")
    quick = {"schedule.warmup_steps": 0, "schedule.adapt_steps": 1, "method.tau_cnn": 0}
    configs = [toy_config(quick | {"method.name": name}, str(number)) for number, name in enumerate(names)]
    for config in configs:
        train(config)
        assert RunFolder(config.output).metrics()[0]["kept/cnn_teaches"] == 1
        assert_same_weights(configs[0], config)


def built(settings):
    return build_config(toy.SETTINGS, {"data.root": "images"}, settings)


def test_the_keys_of_a_method_that_is_replaced_go_with_it():
    plain = built(MEAN_TEACHER)
    assert plain == build_config(toy.SETTINGS, {"data.root": "images", "method.tau_vit": 0.1}, MEAN_TEACHER)
    assert set(plain.method.settings) == {"decay", "weight", "ramp_steps"}
    assert build_config(plain.to_dict(), {"method.name": "dann"}).method.settings == {}
    assert differences(plain, built(MEAN_TEACHER | {"method.decay": 0.9})) == [
        "method.decay was 0.5, now 0.9"
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (MEAN_TEACHER | {"method.decai": 0.5}, "Did you mean `method.decay`"),
        (MEAN_TEACHER | {"method.decay": 99}, "must be from 0 to 1"),
        (MEAN_TEACHER | {"method.ramp_steps": "many"}, "method.ramp_steps is 'many'"),
        ({"method.decay": 0.5}, "Unknown key `method.decay`"),
        (MEAN_TEACHER | {"method.tau_vit": 0.1}, "`method.tau_vit` is a key of ecb.*are: method.decay, "),
        ({"method.name": "dann", "method.entropy_weight": 1}, "key of ent, mme.*method.name is dann.*none"),
        ({"method.threshold": 0.5}, "key of cdac.*method.name is ecb"),
        ({"method.name": "MME"}, "Did you mean 'mme'"),
        ({"method.name": "absent.py:Mine"}, "there is no file"),
        ({"method.name": "absent.module:Mine"}, "cannot import absent.module"),
        ({"method.name": MEAN_TEACHER["method.name"] + "s"}, "It has: MeanTeacher"),
    ],
)
def test_a_mistaken_name_or_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        built(settings)


@pytest.mark.parametrize("name", ["mean_teacher", "flexmatch"])
def test_an_example_is_at_most_40_lines(name):
    assert len((toy.REPOSITORY / "examples" / f"{name}.py").read_text().splitlines()) <= 40


@pytest.mark.parametrize("seed", range(5))
def test_balanced_weights_give_each_class_an_equal_share(seed):
    labels = torch.randint(-1, 6, (50,), generator=torch.Generator().manual_seed(seed)) ** 3 // 20
    weights = class_balanced(labels)
    for label in labels.unique():
        assert weights[labels == label].sum() == pytest.approx(float(label >= 0))
