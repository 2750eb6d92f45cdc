"""Each baseline and each ablation of ECB against a plain implementation, in float64."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fastecb.engine.bench.authors import LiteralTrainer
from fastecb.engine.config.schema import ScheduleConfig
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.methods.registry import choose
from fastecb.engine.training import run
from tests.traces import TOLERANCE, TRACES, Trace, distance

CPU = World(torch.device("cpu"))
STEPS = 3
WEIGHT = 0.3
ADAPTATION_TRACES = [path for path in TRACES if Trace.open(path).setup["phase"] == "adapt"]
ssda_and_uda = pytest.mark.parametrize("path", ADAPTATION_TRACES, ids=lambda path: path.stem)


class Plain:
    """The papers' objectives, with each player's gradient taken on its own: no reversal layer."""

    def __init__(self, modules, source_rows):
        self.modules, self.source_rows = modules, source_rows
        self.G, self.C = modules["cnn"], modules["cnn_head"]
        self.rates = {name: 1e-3 if name == "cnn" else 1e-2 for name in modules}
        self.optimizers = {
            name: torch.optim.SGD(module.parameters(), 1, 0.9, weight_decay=5e-4, nesterov=True)
            for name, module in modules.items()
        }

    def descend(self, objectives):
        """`objectives` gives each module or submodule, by name, the loss that it minimises."""
        for name, loss in objectives.items():
            parameters = list(self.modules.get_submodule(name).parameters())
            gradients = torch.autograd.grad(loss, parameters, retain_graph=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        for name in {name.partition(".")[0] for name in objectives}:
            self.optimizers[name].param_groups[0]["lr"] = self.rates[name] * (1 + 1e-4 * self.t) ** -0.75
            self.optimizers[name].step()

    def step(self, method, batch, t):
        self.t = t
        getattr(self, method)(batch.labeled, batch.labels, batch.weak)

    def loss_and_entropy(self, L, y, W):
        labeled, unlabeled = self.C(self.G(torch.cat([L, W]))).split([len(L), len(W)])
        return F.cross_entropy(labeled, y), torch.distributions.Categorical(logits=unlabeled).entropy().mean()

    def source_only(self, L, y, W):
        self.descend(dict.fromkeys(["cnn", "cnn_head"], F.cross_entropy(self.C(self.G(L)), y)))

    def ent(self, L, y, W):
        loss, H = self.loss_and_entropy(L, y, W)
        self.descend(dict.fromkeys(["cnn", "cnn_head"], loss + WEIGHT * H))

    def mme(self, L, y, W):
        loss, H = self.loss_and_entropy(L, y, W)
        features, prototypes = loss + WEIGHT * H, loss - WEIGHT * H
        self.descend({"cnn": features, "cnn_head.fc1": features, "cnn_head.fc2": prototypes})

    def mcd(self, L, y, W):
        heads = self.C, self.modules["second_head"]

        def d(features):
            return F.l1_loss(*(head(features).softmax(1) for head in heads))

        def losses():
            labeled, unlabeled = self.G(torch.cat([L, W])).split([len(L), len(W)])
            return sum(F.cross_entropy(head(labeled), y) for head in heads), d(unlabeled)

        self.descend(dict.fromkeys(["cnn", "cnn_head", "second_head"], losses()[0]))
        loss, disagreement = losses()
        self.descend(dict.fromkeys(["cnn_head", "second_head"], loss - disagreement))
        for _ in range(4):
            self.descend({"cnn": d(self.G(W))})

    def dann(self, L, y, W):
        features = self.G(torch.cat([L, W]))
        loss = F.cross_entropy(self.C(features[: len(L)]), y)
        verdict = self.modules["discriminator"](20 * F.normalize(self.C.fc1(features))).sigmoid()
        source, target = verdict.tensor_split([self.source_rows])
        domain = F.binary_cross_entropy(source, torch.ones_like(source)) / 2
        domain = domain + F.binary_cross_entropy(target, torch.zeros_like(target)) / 2
        confused = loss - (2 / (1 + math.exp(-10 * self.t / STEPS)) - 1) * domain
        self.descend({"cnn": confused, "cnn_head": confused, "discriminator": domain})


def learner_for(trace, name="ecb", **method):
    config = trace.config()
    config = replace(
        config,
        method=choose(name, config.method.settings | method),
        schedule=ScheduleConfig(adapt_steps=STEPS),
    )
    return Learner(config, trace.modules(), CPU)


def assert_same_training(learner, trace, reference, reference_step):
    """Returns the modules that moved."""
    initial = learner.state(momentum=False)
    for t in range(STEPS):
        batch, rows = trace.batch(t, CPU), trace.setup["source_rows"]
        batch = replace(batch, weak=batch.weak[:rows], strong=batch.strong[:rows])  # as the planner draws
        learner.prepare("adapt", t)
        learner.step("adapt", batch)
        reference_step(batch, t)
    ours, theirs, moved = learner.state(), reference.state_dict(), set()
    for name, module in reference.items():
        for tensors in (module.named_parameters(name), module.named_buffers(name)):
            if keys := [key for key, tensor in tensors if tensor.is_floating_point()]:
                change = distance(initial, theirs, keys)
                assert distance(ours, theirs, keys) <= TOLERANCE * change, name
                moved |= {name} if change else set()
    return moved


@ssda_and_uda
@pytest.mark.parametrize("name", ["source_only", "ent", "mme", "mcd", "dann"])
def test_a_baseline_equals_its_plain_implementation(path, name):
    trace = Trace.open(path)
    learner = learner_for(trace, name=name, entropy_weight=WEIGHT)
    modules = copy.deepcopy(learner.modules)
    plain = Plain(modules, trace.setup["source_rows"])
    moved = assert_same_training(learner, trace, modules, lambda batch, t: plain.step(name, batch, t))
    assert moved == set(modules) - {"vit", "vit_head"}


@pytest.mark.parametrize("find_and_conquer", [True, False])
@pytest.mark.parametrize("teaching", ["both", "vit_to_cnn", "cnn_to_vit", "none"])
def test_an_ablation_equals_the_literal_table_without_those_updates(find_and_conquer, teaching):
    trace = Trace.open(ADAPTATION_TRACES[0])
    learner = learner_for(trace, find_and_conquer=find_and_conquer, teaching=teaching, conquer_steps=2)
    literal = LiteralTrainer(learner.config, trace.modules())
    assert_same_training(learner, trace, literal.modules, lambda batch, t: literal.step("adapt", batch, t))
    assert len(literal.losses) == 2 + 3 * find_and_conquer + {"both": 2, "none": 0}.get(teaching, 1)


@pytest.mark.parametrize("name", ["source_only", "mcd"])
def test_a_baseline_goes_on_from_a_shared_warmup_as_if_it_had_run_alone(toy_config, name):
    warmup = toy_config({"schedule.adapt_steps": 0}, "warmup")
    run.train(warmup)
    alone = toy_config({"method.name": name}, "alone")
    shared = toy_config({"method.name": name, "schedule.warmup_from": warmup.output}, "shared")
    states = []
    for config in (alone, shared):
        run.train(config)
        states.append(run.RunFolder(config.output).checkpoints.newest(pytest.fail).state)
    torch.testing.assert_close(*states, rtol=0, atol=0)
