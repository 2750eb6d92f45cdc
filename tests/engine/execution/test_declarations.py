"""What a method may not declare or do is refused before the first step."""

import pytest
import torch
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.methods import METHODS
from fastecb.engine.methods.base import Copy
from fastecb.engine.methods.source_only import SourceOnly
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training.run import train

QUEUE = []
BANK = torch.zeros(3)
COUNTS = {"steps": 0}
# Untouched, so they must neither be refused nor break the check.
BYSTANDERS = [torch.empty(1, device="meta"), torch.eye(2).to_sparse(), {"a": {"b": {"c": [1.5]}}}]


def enqueue():
    QUEUE.append(1)


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("saved", torch.zeros(3))
        self.register_buffer("unsaved", torch.zeros(3), persistent=False)
        self.loose = torch.zeros(3)


@pytest.fixture
def start(toy_config, monkeypatch):
    """Trains `source_only` with more members, and with `also(method, step)` in each step."""

    def run(also=lambda method, step: None, overrides=None, **members):
        class Mine(SourceOnly):
            def __init__(self, config):
                super().__init__(config)
                self.count, self.bank, self.teacher = 0, torch.zeros(3), nn.Linear(2, 2)

            def extra_modules(self, features, classes):
                return {"centres": Centres()}

            def state(self, sizes):
                return {"table": torch.full((3,), -torch.inf)}

            def adapt(self, step, batch):
                super().adapt(step, batch)
                self.also(step)

        monkeypatch.setitem(METHODS, "mine", type("Mine", (Mine,), members | {"also": also}))
        run.config = toy_config({"method.name": "mine", "model.vit": None} | (overrides or {}))
        return train(run.config)

    return run


def refused(start, message, *arguments, **members):
    with pytest.raises(InputError, match=message):
        start(*arguments, **members)
    assert not RunFolder(start.config.output).metrics(), "it was refused only after training began"


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda method, step: setattr(method, "count", method.count + 1), "self.count"),
        (lambda method, step: setattr(method, "made_late", torch.ones(1)), "self.made_late"),
        (lambda method, step: method.bank.add_(0), "self.bank"),
        (lambda method, step: method.teacher.weight.data.mul_(0.9), "self.teacher"),
        (lambda method, step: setattr(type(method), "seen", 1), "Mine.seen"),
        (lambda method, step: BANK.add_(1), "BANK"),
        (lambda method, step: COUNTS.update(steps=COUNTS["steps"] + 1), "COUNTS"),
        (lambda method, step: enqueue(), "QUEUE"),
        (lambda method, step: setattr(step, "bank", torch.ones(1)), "step.bank"),
        (lambda method, step: step.modules["centres"].loose.add_(1), "centres.loose"),
        (lambda method, step: step.modules["centres"].unsaved.add_(1), "centres.unsaved"),
        (lambda method, step: setattr(step.modules["centres"], "saved", torch.ones(3)), "centres.saved"),
        (lambda method, step: step.state.update(table=torch.ones(3)), "table"),
        (lambda method, step: step.state.__setitem__("other", torch.ones(3)), "other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_state_that_a_resume_would_lose_is_refused(start, change, name):
    refused(start, f"{name}.* would be lost on resume", change)


def test_state_that_a_pause_hides_is_refused_before_the_warmup(start):
    refused(start, "self.centres, which would be lost", refresh=lambda self, _: setattr(self, "centres", [1]))


def test_declared_state_may_be_assigned_to_hold_infinities_and_take_features(start):
    def keep(method, step):
        step.modules["centres"].saved.add_(1)
        step.state["table"] = step.state["table"].clone()
        step.state["table"][0] = step.cnn_head.fc1.bias.square().sum()

    assert start(keep)["last"]["step"] == 4
    state = RunFolder(start.config.output).checkpoints.newest(print).state
    assert state["centres.saved"].tolist() == [4, 4, 4]
    assert state["state.table"].isfinite().tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"unlabeled_views": ("weak", "stronk")}, "stronk"),
        ({"unlabeled_views": "weak"}, "must be a tuple"),
        ({"labeled_views": ("strong",)}, "cannot hold the view 'strong'"),
        ({"deployed": "vit"}, "must be cnn or a copy of it"),
        ({"extra_branches": lambda _: {"teacher": Copy("vit")}}, "needs a ViT"),
        ({"extra_branches": lambda _: {"teacher": Copy(decay=0.9, learns=True)}}, "cannot also learn"),
        ({"extra_branches": lambda _: {"momentum": Copy()}}, "'momentum' is taken"),
        ({"extra_modules": lambda *_: {"cnn_head": nn.Linear(1, 1)}}, "'cnn_head' is taken"),
        ({"state": lambda *_: {"count": 0}}, "'count' has the type int"),
        ({"adapt": lambda *_: None}, "never calls step.update"),
        ({"refresh": lambda _, pause: pause.over("test", pause.cnn)}, "not for 'test'"),
        ({"refresh": lambda _, pause: pause.labels("unlabeled")}, "not for 'unlabeled'"),
        ({"sampling": lambda *_: {"source": torch.ones(2)}}, "source"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_declaration_is_refused(start, members, message):
    refused(start, message, **members)


def test_a_frozen_copy_cannot_be_updated(start):
    def update(method, step):
        step.update("wrong", step.progress, *step.branches["teacher"])

    refused(start, "cannot learn", update, extra_branches=lambda _: {"teacher": Copy()})


def test_ecb_without_a_vit_is_refused(start):
    refused(start, "needs a ViT, but model.vit is null", overrides={"method.name": "ecb"})
