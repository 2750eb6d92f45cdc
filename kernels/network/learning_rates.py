"""The learning rate of each element of a flat buffer, which the update kernels share."""

from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl


class LearningRates:
    """`base`, times the scale of the element's group. A CUDA graph does not freeze `base`: it is a tensor.

    Each of `groups` is a start and a scale, and runs to the next start. Before the first, the scale is 1.
    """

    def __init__(self, like: torch.Tensor, groups: Sequence[tuple[int, float]] = ()) -> None:
        self.base, self.groups = like.new_zeros(()), list(groups)
        self.starts = like.new_tensor([start for start, _ in groups], dtype=torch.int64) if groups else None
        self.scales = like.new_tensor([scale for _, scale in groups]) if groups else None

    def spans(self) -> Iterator[tuple[slice, float]]:
        """Every element once, with its scale."""
        groups = [(0, 1.0), *self.groups]
        stops = [*(start for start, _ in self.groups), None]
        for (start, scale), stop in zip(groups, stops, strict=True):
            yield slice(start, stop), scale

    def scale_(self, flat: torch.Tensor) -> torch.Tensor:
        for span, scale in self.spans():
            if scale != 1:
                flat[span] *= scale
        return flat


@triton.jit
def learning_rate_at(
    index: tl.tensor, base: tl.tensor, starts: tl.tensor, scales: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    whole = tl.load(base)
    rate = whole
    for group in tl.static_range(GROUPS):
        rate = tl.where(index >= tl.load(starts + group), whole * tl.load(scales + group), rate)
    return rate
