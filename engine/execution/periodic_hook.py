"""A method's periodic work between steps, outside the graph."""

from typing import Any

import numpy as np
import torch

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.listing import NO_LABEL
from fastecb.data_pipeline.datasets.splits import SETS, ImageSet, Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.evaluation.scoring import Reader, read_all
from fastecb.engine.execution.declarations import ASKED
from fastecb.engine.execution.hidden_state import refusing_hidden_state
from fastecb.engine.execution.learner import Learner
from fastecb.engine.methods.base import Method

_SHARED_WITH_STEPS = (
    "branches",
    "modules",
    "sizes",
    "state",
    "number",
    "progress",
    "vit",
    "cnn",
    "vit_head",
    "cnn_head",
)


def is_pause_due(learner: Learner, step: int) -> bool:
    """Before this step of the adaptation."""
    method = learner.method
    if type(method).refresh is Method.refresh and type(method).sampling is Method.sampling:
        return False
    return method.pauses_before(step)


def take_pause(learner: Learner, backend: Backend, step: int) -> None:
    learner.prepare("adapt", step)
    learner.reseed(step)  # alike on every rank, which must all come to the same state
    pause: Any = _Pause(learner, backend)
    with refusing_hidden_state(learner), learner.evaluating():
        learner.method.refresh(pause)
        weights = learner.method.sampling(pause)
    learner.sampling = {name: values.to("cpu", torch.float64, copy=True) for name, values in weights.items()}
    if learner.world.size > 1:  # A GPU's sums have no fixed order, and could tip a choice on one rank alone.
        state = learner.networks.state
        learner.sampling, first_ranks = learner.world.from_first(
            lambda: (learner.sampling, {name: tensor.cpu() for name, tensor in state.items()})
        )
        for name, tensor in first_ranks.items():
            state[name] = tensor


def asked_digests(learner: Learner, splits: Splits) -> list[int]:
    """Of the images whose labels the method has asked for."""
    if not learner.method.asks_for_labels:
        return []
    return splits.digests(splits.unlabeled)[learner.networks.state[ASKED].cpu().numpy()].tolist()


class _Pause:
    """The `Pause` of `methods/step.py`."""

    __slots__ = ("_backend", "_learner")

    def __init__(self, learner: Learner, backend: Backend) -> None:
        self._learner, self._backend = learner, backend

    def __getattr__(self, name: str) -> Any:
        if name not in _SHARED_WITH_STEPS:
            raise AttributeError(f"a pause has no {name!r}")
        return getattr(self._learner.networks, name)

    def _set(self, name: str, allowed: tuple[str, ...]) -> ImageSet:
        if name not in allowed:
            raise InputError(f"A method may ask for {' or '.join(allowed)} here, and not for {name!r}")
        return getattr(self._backend.splits, name)

    def over(self, images: str, read: Reader) -> torch.Tensor:
        if not len(chosen := self._set(images, SETS)):
            raise InputError(f"This method passes over {images}, but the task has no such images")
        return read_all(read, self._backend, chosen, self._learner.world)

    def labels(self, images: str) -> torch.Tensor:
        return torch.tensor(self._set(images, SETS[:2]).labels, device=self._learner.world.device)

    def start_again(self, origin: str) -> None:
        self._learner.start_again(origin)

    @property
    def _asked(self) -> torch.Tensor:
        if not self._learner.method.asks_for_labels:
            raise InputError("A method that asks for labels must declare `asks_for_labels`.")
        return self._learner.networks.state[ASKED]

    @property
    def labels_left(self) -> int:
        return self._backend.splits.withheld - int(self._asked.sum())

    def _answers(self) -> torch.Tensor:
        splits = self._backend.splits
        selects = np.isin(splits.digests(splits.unlabeled), splits.digests(splits.validation))
        labels = np.where(selects, NO_LABEL, [entry.label for entry in splits.listing.unlabeled])
        return torch.from_numpy(labels).to(self._asked.device)

    def askable(self) -> torch.Tensor:
        return ((self._answers() != NO_LABEL) & ~self._asked).nonzero()[:, 0]

    def ask(self, images: torch.Tensor) -> torch.Tensor:
        if len(images) > self.labels_left or not torch.isin(images, self.askable()).all():
            raise InputError("A method may ask for at most `labels_left` labels, all of `askable` images.")
        self._asked[images] = True
        return self._answers()[images]
