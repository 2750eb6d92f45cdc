"""What a method is: a step, and a declaration of all that the step needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from fastecb.data_pipeline.batch import Batch
from fastecb.engine.config.schema import MethodConfig, setting
from fastecb.engine.methods.step import DrawnSet, Pause, Sizes, Step

__all__ = ["Batch", "Copy", "Method", "NoSettings", "Pause", "Sizes", "Step", "setting"]


@dataclass(frozen=True)
class NoSettings:
    pass


class Copy(NamedTuple):
    """A further branch, which begins adaptation with the weights that `of` has after the warm-up.

    It is frozen and in eval mode unless it `learns`. With a `decay` it is the moving average of `of`.
    """

    of: Literal["cnn", "vit"] = "cnn"
    learns: bool = False
    decay: float | None = None


class Method:
    """An adaptation method: define `adapt`, and override the members below for whatever else it needs.

    Every method follows the same warm-up, so runs of different methods can share one.

    Args:
        config: An instance of `Settings`, made from the run's `method.*` keys.

    Example:
        Saved as `mine.py`, this trains with `method.name=mine.py:Supervised`.

        >>> class Supervised(Method):
        ...     def adapt(self, step, batch):
        ...         cnn = step.branches["cnn"]
        ...         step.update("total", nn.functional.cross_entropy(cnn(batch.labeled), batch.labels), *cnn)
    """

    # A dataclass. Its fields are the method's keys, which it reads from `self.config`.
    Settings: type[Any] = MethodConfig
    # The views that `adapt` reads beside `labeled`.
    unlabeled_views: tuple[str, ...] = ("weak",)
    labeled_views: tuple[str, ...] = ()
    # Columns of `batch.draws`.
    random_draws = 0
    # Whether the labelled rows end with `batch.chosen_rows`: unlabelled images, for it to label itself.
    draws_chosen = False
    # False spares the ViT's warm-up, unless distillation or the selection needs it.
    uses_vit = True
    # Whether a task with no labelled target images is refused.
    needs_shots = False
    # Active learning: whether it gets no shots, and may `pause.ask` for as many labels instead.
    asks_for_labels = False
    # The branch that is validated, selected and delivered. "a+b" delivers the mean of their probabilities.
    deployed = "cnn"
    # False for a step that must read values back, or whose shapes vary.
    capturable = True
    # The engine sets it.
    adapt_steps = 0

    def __init__(self, config: Any) -> None:
        self.config = config

    def steps(self, share: float) -> int:
        """That share of the adaptation, and at least one."""
        return max(1, round(share * self.adapt_steps))

    def extra_branches(self) -> dict[str, Copy]:
        """Reached as `step.branches[name]`, beside "cnn" and "vit"."""
        return {}

    def extra_modules(self, features: int, classes: int) -> dict[str, nn.Module]:
        """Reached as `step.modules[name]`. They have the heads' learning rate."""
        return {}

    def state(self, sizes: Sizes) -> dict[str, torch.Tensor]:
        """Whatever else lasts from step to step, as adaptation begins. Reached as `step.state[name]`."""
        return {}

    def teachers(self) -> dict[str, float]:
        """The threshold of "cnn" or "vit" if its confident labels teach, to log how often they are right."""
        return {}

    def adapt(self, step: Step, batch: Batch) -> None:
        """One step: build each loss from `batch`, and pass it to `step.update`."""
        raise NotImplementedError

    def refresh_every(self, adapt_steps: int) -> int | None:
        """Steps between calls of `refresh`. There is always one before the first step."""
        return None

    def pauses_before(self, step: int) -> bool:
        """For calls of `refresh` that come at no fixed interval."""
        every = self.refresh_every(self.adapt_steps)
        return step == 0 or (every is not None and step % max(every, 1) == 0)

    def refresh(self, pause: Pause) -> None:
        """The periodic hook: work outside the step, such as a pass over the target."""

    def sampling(self, pause: Pause) -> dict[DrawnSet, torch.Tensor]:
        """After each `refresh`, a weight per image for the sets that are not to be shuffled evenly."""
        return {}

    def rate_restarts(self) -> Iterable[int]:
        """The steps at which the learning-rate schedule begins anew."""
        return ()
