"""The update rules. Each keeps its state in flat buffers, and knows nothing of what lies where in them."""

from collections.abc import Callable
from typing import Protocol

import torch

from fastecb.engine.config.schema import OptimizerConfig
from fastecb.engine.runs.storage import Tensors, prefixed, within
from fastecb.kernels.network.adamw import adamw_step, new_counts
from fastecb.kernels.network.gradients import Gradients
from fastecb.kernels.network.learning_rates import LearningRates
from fastecb.kernels.network.sgd import nesterov_step

# What a layout lends a rule: a buffer's values by parameter name, and the way back, with zeros for the rest.
Unpack = Callable[[torch.Tensor], Tensors]
Pack = Callable[[torch.Tensor, Tensors], None]


class Rule(Protocol):
    def step(
        self, weights: torch.Tensor, grads: Gradients, copy: torch.Tensor | None, rates: LearningRates
    ) -> None:
        """One launch, which reads nothing on the host. `copy` gets the new weights, and `grads` is spent."""

    def state(self, unpack: Unpack) -> Tensors: ...

    def load(self, state: Tensors, pack: Pack) -> None: ...


class Nesterov:
    def __init__(self, config: OptimizerConfig, like: torch.Tensor) -> None:
        self._config, self.velocity = config, torch.zeros_like(like)

    def step(
        self, weights: torch.Tensor, grads: Gradients, copy: torch.Tensor | None, rates: LearningRates
    ) -> None:
        nesterov_step(
            weights, grads, self.velocity, copy, rates,
            momentum=self._config.momentum, weight_decay=self._config.weight_decay,
        )  # fmt: skip

    def state(self, unpack: Unpack) -> Tensors:
        return unpack(self.velocity)

    def load(self, state: Tensors, pack: Pack) -> None:
        pack(self.velocity, state)


class AdamW:
    def __init__(self, config: OptimizerConfig, like: torch.Tensor) -> None:
        self._config, self._counts = config, new_counts(like)
        self._moments = {"mean/": torch.zeros_like(like), "square/": torch.zeros_like(like)}

    def step(
        self, weights: torch.Tensor, grads: Gradients, copy: torch.Tensor | None, rates: LearningRates
    ) -> None:
        means, squares = self._moments.values()
        adamw_step(
            weights, grads, means, squares, self._counts, copy, rates,
            betas=(self._config.momentum, self._config.beta2), weight_decay=self._config.weight_decay,
        )  # fmt: skip

    def state(self, unpack: Unpack) -> Tensors:
        moments = prefixed({prefix: unpack(flat) for prefix, flat in self._moments.items()})
        return {"updates": self._counts[0]} | moments

    def load(self, state: Tensors, pack: Pack) -> None:
        self._counts.fill_(int(state.get("updates", 0)))
        for prefix, flat in self._moments.items():
            pack(flat, within(state, prefix))


def make_rule(config: OptimizerConfig, like: torch.Tensor) -> Rule:
    """With fresh state for a buffer of weights like this one."""
    return AdamW(config, like) if config.rule == "adamw" else Nesterov(config, like)
