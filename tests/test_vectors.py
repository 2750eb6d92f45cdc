"""Each baseline's `adapt` and `refresh` against float64 outputs of its authors' code.

FASTECB_VECTORS names another folder of them. Every tensor in a file must be read as an input or compared.
"""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from fastecb.engine.methods import gsde, proml
from fastecb.engine.methods.step import Branch
from tests.scripted_step import (
    ADAPT_STEPS,
    Encoder,
    Head,
    Scripted,
    any_labeled,
    cosine_head,
    draws_for,
    gradients,
    split_head,
)

OURS = Path(__file__).parent / "vectors"
FOLDER = Path(os.environ.get("FASTECB_VECTORS", OURS))
TOLERANCE = 1e-9


def cdac(v):
    step = Scripted("cdac", cosine_head(v["weight"]), len(v["weight"]), number=v["step"])
    loss = step.adapt(*any_labeled(v["weak"]), v["weak"], v["strong1"], more={"strong2": v["strong2"]})[
        "unlabeled"
    ]
    aac, con = step.records["loss/clustering"], step.records["loss/consistency"]
    terms = {
        "same": step.records["pairs/alike"],
        "loss.aac": aac,
        "loss.con": con,
        "loss.pl": loss - aac - con,
    }
    return terms | gradients(loss, v, "weak", "strong1", "strong2", "weight")


def sla(v):
    head, (classes, width), found = cosine_head(v["weight"]), v["weight"].shape, {}
    state = {"centres": torch.zeros(classes, width), "classes": torch.full((len(v["pass1"]),), -1)}
    step = Scripted("sla", head, classes, number=ADAPT_STEPS - 1, state=state, host="mme")
    for number in "12":
        step.refresh(v[f"pass{number}"])
        found[f"centres{number}"] = step.state["centres"].clone()
    shots, shot_labels = any_labeled(v["source"])
    labels = torch.cat([v["labels"], shot_labels])
    halved = step.adapt(torch.cat([v["source"], shots]), labels, shots, source_count=len(shots))[
        "supervised_cnn"
    ]
    loss = 2 * halved - F.cross_entropy(head(shots), shot_labels)
    # The label that the loss was taken against shows in its gradient by the logits.
    logits = head(torch.cat([shots, shots])).detach().requires_grad_()
    step.cnn_head.classify = lambda hidden: logits
    again = step.adapt(torch.cat([shots, shots]), labels, shots, source_count=len(shots))["supervised_cnn"]
    softened = (logits.softmax(1) - 2 * len(shots) * torch.autograd.grad(again, logits)[0])[: len(shots)]
    soft = (softened - 0.7 * F.one_hot(v["labels"], classes).double()) / 0.3
    return found | {"loss": loss, "soft": soft} | gradients(loss, v, "source", "weight")


def decota(v):
    f, g = (Encoder(lambda x, name=name: x @ v[name].T) for name in ("weight_f", "weight_g"))
    step = Scripted("decota", Head(), len(v["weight_f"]), encoder=f)
    step.branches["source_cnn"] = Branch(g, Head())
    orders = draws_for(v["order_f"]), draws_for(v["order_g"])
    losses = step.adapt(
        torch.cat([v["source"], v["target"]]),
        torch.cat([v["source_labels"], v["target_labels"]]),
        v["unlabeled"],
        draws=torch.stack([v["lambda"].expand_as(orders[0]), *orders], 1),
        source_count=len(v["source"]),
    )
    found = {"loss.f": losses["cnn"], "loss.g": losses["source_cnn"]}
    return found | gradients(sum(losses.values()), v, "weight_f", "weight_g")


def proml_(v):
    head, n, found = cosine_head(v["weight"], 1 / v["temperature"].item()), len(v["labeled"]) // 2, {}

    def stepped(number, **settings):
        state = {"prototypes": v["prototypes"]}
        step = Scripted("proml", head, len(v["weight"]), number=number, state=state, **settings)
        step.adapt(v["labeled"], v["labels"], v["weak"], v["strong"], source_count=n)
        return step

    for name, number in (("early", 80), ("late", 500)):
        step = stepped(number)
        found |= {f"{name}.loss": step.losses["total"], f"{name}.prototypes": step.state["prototypes"]}
    unweighted = stepped(500, batch_weight=0.0)
    base, between, within = (
        unweighted.records[f"loss/{name}"] for name in ("supervised_cnn", "between", "within")
    )
    rest = unweighted.losses["total"]
    terms = base, rest - base - between - within, found["late.loss"] - rest, between, within
    found["late.terms"] = torch.stack(terms)
    found["late.transport_labels"] = proml.transported(
        F.normalize(v["weak"]) @ F.normalize(v["prototypes"]).T
    )
    return found | gradients(found["late.loss"], v, "labeled", "weak", "strong", "weight", prefix="late.")


def star(v):
    weight = v["weight"]
    state = {
        "class_weights": weight[:, 0],
        "drift": weight[:, 0],
        "snapshot": weight,
        "labels": torch.tensor([-1]),
    }
    step = Scripted("star", cosine_head(weight), len(weight), state=state)
    step.refresh(torch.arange(len(weight)).repeat_interleave(v["counts"].long()))
    first, second = step.adapt(
        v["labeled"], v["labels"], v["weak"], v["strong"], labeled_indices=v["labels"]
    ).values()
    return (
        {"first.loss": first, "second.loss": second}
        | gradients(first, v, "labeled", "weight", prefix="first.")
        | gradients(second, v, "weak", "strong", "weight", prefix="second.")
    )


def sentry(v):
    queue = F.pad(v["earlier"].long(), (256, 0), value=-1)[-256:]
    step, (first, second, third) = (
        Scripted("sentry", Head(), v["plain"].shape[1], state={"queue": queue}),
        v["committee"],
    )
    views = {"plain": v["plain"], "strong2": second, "strong3": third}
    loss = step.adapt(v["source"], v["labels"], strong=first, more=views)["total"]
    return {"loss": loss} | gradients(loss, v, "source", "plain", "committee")


def jan(v):
    source, target = torch.cat([v["features"], v["logits"]], 1).chunk(2)
    step = Scripted("jan", split_head(v["features"].shape[1]), v["logits"].shape[1])
    loss = step.adapt(source, v["labels"], target)["total"]
    return {"loss": loss, "loss.jmmd": step.records["loss/transfer"]} | gradients(
        loss, v, "features", "logits"
    )


def gsde_(v):
    n, state = (
        len(v["source"]),
        {"centres": v["centres"], "labels": torch.tensor([-1]), "added_share": torch.zeros(())},
    )
    step = Scripted(
        "gsde", Head(lambda f: f @ v["classifier"].T), len(v["classifier"]), number=v["step"], state=state,
        encoder=Encoder(lambda x: x @ v["encoder"].T), steps=5 * 5004, ramp=2000 / 5004, dropout=0.0,
    )  # fmt: skip
    step.modules["discriminator"] = discriminator = gsde.Discriminator(1, 1)
    for name, layer in discriminator.named_children():
        del layer.weight, layer.bias
        layer.weight, layer.bias, layer.out_features = (
            v[f"{name}.weight"],
            v[f"{name}.bias"],
            len(v[f"{name}.bias"]),
        )
    draws = torch.zeros((n, step.method.random_draws), dtype=torch.float64)
    draws[:, gsde.ORDER] = draws_for(v["order"]).view(3, n).T
    draws[0, gsde.BETA.start] = (1 - (2 * v["mix"].item() - 1) ** 2) ** 0.25
    loss = step.adapt(
        v["source"],
        v["labels"],
        v["target1"],
        more={"weak2": v["target2"]},
        draws=draws,
        labeled_indices=v["labels"],
    )["total"]
    scores = gsde.scores(
        *(v[f"score.{name}"].detach() for name in ("source", "labels", "target", "probabilities"))
    )
    found = {"loss": loss, "centres.after": step.state["centres"], "score.result": scores}
    return found | gradients(loss, v, "encoder", "classifier", "d1.weight")


def atdoc(v):
    width, steps = v["features"].shape[1], 2**50  # so that any share is a whole number of them
    step = Scripted(
        "atdoc", split_head(width, F.normalize), v["source"].shape[1],
        number=round(v["progress"].item() * steps) - 1,
        encoder=Encoder(evaluated=torch.cat([v["after.features"], v["after.target"]], 1)), steps=steps,
        state={name: v[f"bank.{name}"] for name in ("features", "scores")},
    )  # fmt: skip
    source, target = F.pad(v["source"], (width, 0)), torch.cat([v["features"], v["target"]], 1)
    loss = step.adapt(source, v["labels"], target, unlabeled_indices=v["index"], labeled_indices=v["labels"])[
        "total"
    ]
    banks = {f"after.bank.{name}": bank for name, bank in step.state.items()}
    return {"loss": loss} | banks | gradients(loss, v, "source", "target")


def mdd(v):
    step, n = Scripted("mdd", Head(), v["main"].shape[1], margin=v["margin"].item()), len(v["labels"])
    step.modules["adversary"] = lambda _: v["adversary"]
    loss = step.adapt(v["main"][:n], v["labels"], v["main"][n:])["total"]
    return {"loss": loss} | gradients(loss, v, "main", "adversary")


def on_logits(name):
    def replay(v):
        loss = Scripted(name, Head(), v["source"].shape[1]).adapt(v["source"], v["labels"], v["target"])[
            "total"
        ]
        return {"loss": loss} | gradients(loss, v, "source", "target")

    return replay


REPLAYS = {
    f.__name__.rstrip("_"): f for f in (cdac, sla, decota, proml_, star, sentry, jan, gsde_, atdoc, mdd)
}
REPLAYS |= {name: on_logits(name) for name in ("mcc", "bnm")}


class Vector(dict):
    def __init__(self, tensors):
        super().__init__({k: t.clone().requires_grad_(t.is_floating_point()) for k, t in tensors.items()})
        self.read = set()

    def __getitem__(self, name):
        self.read.add(name)
        return super().__getitem__(name)


def replayed(path, tensors):
    """A file's name begins with its method's."""
    name = re.match("[a-z]*", path.name.lower())[0]
    assert name in REPLAYS, f"{path.name} names no method that has vectors: {', '.join(REPLAYS)}"
    vector = Vector(tensors)
    found = REPLAYS[name](vector)
    assert not vector.read & set(found), "an expected value was used to compute itself"
    assert set(tensors) == vector.read | set(found), "a tensor was neither read nor compared"
    return found


def compare(found, tensors):
    for name, ours in found.items():
        expected = tensors[name].double()
        assert ours.numel() == expected.numel(), name
        gap = (ours.detach().double().reshape(expected.shape) - expected).abs().max()
        assert gap <= TOLERANCE, f"{name} is off by {gap:.3g}"


def test_the_folder_has_vectors():
    assert list(FOLDER.rglob("*.safetensors")), f"{FOLDER} has no .safetensors file"
    assert {path.stem for path in OURS.glob("*.safetensors")} == set(REPLAYS)


@pytest.mark.parametrize("path", sorted(FOLDER.rglob("*.safetensors")), ids=lambda path: path.stem)
def test_a_vector(path):
    tensors = load_file(path)
    compare(replayed(path, tensors), tensors)


@pytest.mark.parametrize("name", REPLAYS)
def test_any_altered_value_fails(name):
    path = OURS / f"{name}.safetensors"
    tensors = load_file(path)
    found = replayed(path, tensors)
    for output in found:
        altered = tensors[output].double().clone()
        altered.view(-1)[-1] += 3 * TOLERANCE
        with pytest.raises(AssertionError, match=re.escape(f"{output} is off")):
            compare(found, tensors | {output: altered})
