"""A method's periodic work between steps, outside the graph."""

from typing import Any

import torch

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.plan import SETS
from fastecb.engine.methods.base import Method
from fastecb.engine.training.evaluation import Reader, read_all
from fastecb.engine.training.hidden_state import refusing_hidden_state
from fastecb.engine.training.learner import Learner

_SHARED_WITH_STEPS = (
    "branches",
    "modules",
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
    every = method.refresh_every(learner.config.schedule.adapt_steps)
    return step == 0 or (every is not None and step % max(every, 1) == 0)


def take_pause(learner: Learner, backend: Backend, step: int) -> None:
    learner.prepare("adapt", step)
    learner.reseed(step)  # alike on every rank, which must all come to the same state
    pause: Any = _Pause(learner, backend)
    with refusing_hidden_state(learner), learner.evaluating():
        learner.method.refresh(pause)
        weights = learner.method.sampling(pause)
    learner.sampling = {name: values.to("cpu", torch.float64, copy=True) for name, values in weights.items()}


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
