"""An encoder as a method sees it: views in, features out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fastecb.engine.models.forward.resnet import FusedResNet
from fastecb.engine.models.forward.selection import Forward, is_repeatable
from fastecb.engine.models.precision import autocast
from fastecb.kernels.launch import accumulator

# ECB has three. Any more would only cost the memory of a method whose every pass has new images.
MOST_INPUTS_KEPT = 4


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _identity(view: torch.Tensor) -> tuple[int, int]:
    """It changes when the view is written to."""
    return id(view), view._version


class Encoder:
    """Several views make one batch, in the order given. Features are at least float32."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, *, lean: bool) -> None:
        self.module = module
        self.forward: Forward = module
        # Whether `forward` takes batch norm's statistics over several ranks.
        self.spans_ranks = False
        self.reuses_features = lean and is_repeatable(module)
        self._dtype = dtype
        # Each entry holds its view, whose id another tensor could otherwise be given.
        self._remembered: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._inputs: dict[tuple[tuple[int, int], ...], tuple[Sequence[torch.Tensor], Any]] = {}

    def __call__(self, *views: torch.Tensor) -> torch.Tensor:
        """Features through which a loss can update this encoder."""
        known = self._recall(views)
        if known and all(features.requires_grad for features in known):
            return _joined(known)
        with autocast(views[0].device, self._dtype):
            return self.forward(self._input(views)).to(accumulator(self._dtype))

    def frozen(self, *views: torch.Tensor) -> torch.Tensor:
        """Features that no gradient passes. The pass is still in training mode."""
        with torch.no_grad():
            known = self._recall(views)
            return _joined(known).detach() if known else self(*views)

    def evaluated(self, *views: torch.Tensor) -> torch.Tensor:
        """Features as a pause would give them: in eval mode, and with no gradient."""
        was_training = self.module.training
        self.module.eval()
        try:
            return self.frozen(*views)
        finally:
            self.module.train(was_training)

    def gathered(self, view: torch.Tensor) -> torch.Tensor:
        """The features of images that every rank has in full, however many they are."""
        if not self.spans_ranks:
            return self(view)
        with autocast(view.device, self._dtype):
            return self.module(view).to(accumulator(self._dtype))

    def remember(self, *views: torch.Tensor, graph: bool = False) -> None:
        """Compute these views' features once, for every request until the encoder next changes.

        This does nothing for an encoder with dropout or batch norm, whose passes all differ.
        """
        if self.reuses_features:
            features = self(*views) if graph else self.frozen(*views)
            pieces = features.split([len(view) for view in views])
            self._remembered |= {
                _identity(view): (view, piece) for view, piece in zip(views, pieces, strict=True)
            }

    def forget_features(self) -> None:
        """After an update."""
        self._remembered.clear()

    def forget(self) -> None:
        """After a step: the kernels that render the next batch leave no mark on its tensors."""
        self._remembered.clear()
        self._inputs.clear()

    def _input(self, views: Sequence[torch.Tensor]) -> Any:
        if not isinstance(self.forward, FusedResNet):
            return _joined(views)
        if not self.module.training or any(view.requires_grad for view in views):
            return self.forward.join(views)
        key = tuple(map(_identity, views))
        entry = self._inputs.get(key) or (views, self.forward.join(views))
        if len(self._inputs) < MOST_INPUTS_KEPT:
            self._inputs[key] = entry
        return entry[1]

    def _recall(self, views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        known = all(_identity(view) in self._remembered for view in views)
        return [self._remembered[_identity(view)][1] for view in views] if known else []
