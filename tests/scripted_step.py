"""A step and a pause whose networks are a vector's, so that a method's own code computes its loss."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

from fastecb.data_pipeline.batch import Batch
from fastecb.engine.execution.declarations import State
from fastecb.engine.methods.registry import choose, create_method
from fastecb.engine.methods.step import Branch, Sizes

ADAPT_STEPS = 50_000


def same(rows):
    return rows


class Encoder:
    """A vector's "images" are rows, which `read` turns into features."""

    def __init__(self, read=same, evaluated=None):
        self.gathered, self.evaluated = read, lambda _: evaluated

    def __call__(self, *views):
        return self.gathered(torch.cat(views))

    def frozen(self, *views):
        return self(*views).detach()


class Head:
    fc1 = staticmethod(same)

    def __init__(self, classify=same, embed=same, scale=1.0, weight=None):
        self.classify, self.embed, self.scale, self.fc2 = (
            classify,
            embed,
            scale,
            SimpleNamespace(weight=weight),
        )

    def __call__(self, features):
        return self.classify(features)


def cosine_head(weight, scale=20.0):
    return Head(lambda hidden: scale * F.normalize(hidden) @ weight.T, F.normalize, scale, weight)


def split_head(width, embed=same):
    """For a vector that gives features and logits as two inputs: a row holds both."""
    return Head(lambda hidden: hidden[:, width:], lambda hidden: embed(hidden[:, :width]))


class Scripted:
    """Its updates change no weight. `losses` and `records` keep what the method gave, with its graph."""

    gather = share_of = staticmethod(same)

    def __init__(
        self, name, head, classes, *, number=0, encoder=None, state=None, steps=ADAPT_STEPS, **settings
    ):
        self.method = create_method(choose(name, settings), steps)
        self.cnn, self.cnn_head = encoder or Encoder(), head
        self.branches, self.modules = {"cnn": Branch(self.cnn, head)}, {}
        self.sizes = Sizes(classes, 0, 0, 0, 0)
        self.state = State(state or {}, torch.device("cpu"), torch.float64)
        self.number = torch.tensor(int(number))
        self.progress = self.number.double() / steps
        self.losses, self.records = {}, {}

    def update(self, name, loss, *modules):
        self.losses[name] = loss

    def record(self, name, value):
        self.records[name] = value

    def adapt(self, labeled, labels, weak=None, strong=None, **fields):
        # A real update has taken its gradients by the time that the state is written.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, same):
            self.method.adapt(self, Batch(labeled, labels, weak, strong, **fields))
        return self.losses

    def refresh(self, rows):
        self.over = lambda _, read: read(rows)
        self.labels = lambda _: rows
        with torch.no_grad():
            self.method.refresh(self)


def gradients(loss, vector, *names, prefix=""):
    found = torch.autograd.grad(loss, [vector[name] for name in names], retain_graph=True)
    return {f"{prefix}grad.{name}": grad for name, grad in zip(names, found, strict=True)}


def any_labeled(rows):
    """For a vector that leaves the labelled images out."""
    return rows.detach(), torch.zeros(len(rows), dtype=torch.int64)


def draws_for(order):
    """Those whose sorting is `order`."""
    return (order.argsort().double() + 0.5) / len(order)
