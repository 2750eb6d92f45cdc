"""What every way of updating a module offers."""

import weakref
from collections.abc import Callable
from typing import Protocol

from torch import nn

from fastecb.engine.runs.storage import Tensors

_unhookers: weakref.WeakKeyDictionary[nn.Module, Callable[[], object]] = weakref.WeakKeyDictionary()


class Updater(Protocol):
    # Those that require a gradient. The rest are stored and loaded, and never updated.
    parameters: list[nn.Parameter]

    def set_learning_rate(self, rate: float) -> None: ...

    def collect(self) -> None:
        """Take the gradients that backward left on the parameters, and start sharing them."""

    def apply(self) -> None:
        """Finish sharing them, and take the step."""

    def discard(self) -> None:
        """Forget an update that failed part-way, so that the next starts clean."""

    def weights(self) -> Tensors:
        """At full precision, by parameter name. Every rank must call it."""

    def momentum(self) -> Tensors:
        """All of the rule's state, by name. Every rank must call it."""

    def load(self, weights: Tensors, momentum: Tensors) -> None:
        """In place. State that is not given starts from zero."""


def unhook_with(updater: Updater, module: nn.Module, remove_hooks: Callable[[], object]) -> None:
    """Call `remove_hooks` once `updater` is dropped or replaced. Neither it nor a hook may hold `updater`."""
    _unhookers[module] = finalizer = weakref.finalize(updater, remove_hooks)
    finalizer.atexit = False


def unhook(module: nn.Module) -> None:
    """An earlier updater's hooks would take the gradients that the next one waits for."""
    if remove_hooks := _unhookers.pop(module, None):
        remove_hooks()
