"""What a backend hands to a step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastecb.data_pipeline.images.reading import MEAN, STD
from fastecb.data_pipeline.views import ALL_VIEWS


@dataclass(frozen=True)
class ViewFormat:
    image_size: int
    device: torch.device
    dtype: torch.dtype

    def levels(self) -> Tensor:
        """The normalised value of each channel's 256 levels, worked out in float64."""
        mean, std = torch.tensor([MEAN, STD], dtype=torch.float64)[..., None]
        return ((torch.arange(256, dtype=torch.float64) / 255 - mean) / std).to(self.dtype).to(self.device)

    def zeros(self, rows: int) -> Tensor:
        shape = (rows, self.image_size, self.image_size, 3)
        return torch.zeros(shape, dtype=self.dtype, device=self.device).permute(0, 3, 1, 2)


@dataclass
class Batch:
    """Normalised NCHW channels-last views, source rows first, at the same addresses in every step.

    The views in `more` also read as attributes, such as `batch.strong2`.
    """

    labeled: Tensor
    labels: Tensor
    weak: Tensor | None = None
    strong: Tensor | None = None
    more: dict[str, Tensor] = field(default_factory=dict)
    # Each row's number in its own set. The labelled target's numbers follow the source's.
    labeled_indices: Tensor | None = None
    unlabeled_indices: Tensor | None = None
    draws: Tensor | None = None  # Uniform in (0, 1): a row for each of one set's rows.
    source_count: int | None = None  # None where every labelled row is the source's.
    # The last labelled rows may be unlabelled images that the method chose, whose `labels` are -1.
    chosen_count: int = 0

    def __getattr__(self, name: str) -> Tensor:
        if name not in ALL_VIEWS:
            raise AttributeError(f"A batch has no {name!r}", name=name, obj=self)
        if name not in self.more:
            raise AttributeError(f"This batch has no view {name!r}: declare it among the method's views")
        return self.more[name]

    @property
    def source_rows(self) -> slice:
        return slice(0, len(self.labeled) if self.source_count is None else self.source_count)

    @property
    def target_rows(self) -> slice:
        return slice(self.source_rows.stop, self.chosen_rows.start)

    @property
    def chosen_rows(self) -> slice:
        return slice(len(self.labeled) - self.chosen_count, len(self.labeled))

    def views(self, *names: str) -> list[Tensor]:
        return [self.tensors()[name] for name in names]

    def tensors(self) -> dict[str, Tensor]:
        return self._tensor_fields() | self.more

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        changed: dict[str, Any] = {name: function(tensor) for name, tensor in self._tensor_fields().items()}
        return replace(self, more={name: function(view) for name, view in self.more.items()}, **changed)

    def _tensor_fields(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
