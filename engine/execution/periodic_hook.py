"""A method's periodic hook: its work between steps, outside the graph. The manual calls it a pause."""

from typing import Any

import torch

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.splits import SETS, ImageSet
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.distributed.passes import Reader, read_all
from fastecb.engine.execution.active_learning import Oracle
from fastecb.engine.execution.hidden_state import refusing_hidden_state
from fastecb.engine.execution.learner import Learner
from fastecb.engine.methods.step import Networks
from fastecb.engine.stages.base import Stage


def run_hook(learner: Learner, stage: Stage, backend: Backend, step: int) -> None:
    """Before this step of the stage."""
    learner.prepare(stage.name, step)
    learner.reseed(step)  # alike on every rank, which must all come to the same state
    pause: Any = _Pause(learner, backend)
    with refusing_hidden_state(learner), learner.evaluating():
        weights = stage.hook(pause)
    learner.sampling = {name: values.to("cpu", torch.float64, copy=True) for name, values in weights.items()}
    if learner.world.size > 1:  # A GPU's sums have no fixed order, and could tip a choice on one rank alone.
        state = learner.networks.state if stage.runs_method else stage.state
        learner.sampling, first_ranks = learner.world.from_first(
            lambda: (learner.sampling, {name: tensor.cpu() for name, tensor in state.items()})
        )
        for name, tensor in first_ranks.items():
            state[name] = tensor


class _Pause:
    """The `Pause` of `methods/step.py`."""

    __slots__ = ("_backend", "_learner")

    def __init__(self, learner: Learner, backend: Backend) -> None:
        self._learner, self._backend = learner, backend

    def __getattr__(self, name: str) -> Any:
        if name in ("labels_left", "askable", "ask"):
            return getattr(Oracle(self._learner, self._backend.splits), name)
        if name not in Networks.__annotations__:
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
