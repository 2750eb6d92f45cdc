"""Which rows of a set fill a step's batch: a pure function of a seed and the step."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fastecb.data_pipeline.errors import InputError

Seed = tuple[int, ...]


@dataclass(frozen=True)
class Shuffled:
    """Without replacement, reshuffled when less than a batch is left. A smaller set is repeated."""

    count: int

    def rows(self, seed: Seed, step: int, batch_size: int) -> np.ndarray:
        epoch, batch = divmod(step, max(self.count // batch_size, 1))
        order = _permutation(self.count, (*seed, epoch))
        return order[(batch * batch_size + np.arange(batch_size)) % self.count]


@lru_cache(maxsize=8)
def _permutation(count: int, seed: Seed) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


class Weighted:
    """With replacement, each image in proportion to its weight. `name` is the set's, for errors."""

    def __init__(self, name: str, weights: np.ndarray, count: int) -> None:
        weights = np.asarray(weights, np.float64)
        if weights.shape != (count,):
            raise InputError(
                f"The weights of {name} have shape {weights.shape}, but it needs one per image: ({count},)."
            )
        if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
            raise InputError(
                f"The weights of {name} must be finite and 0 or more, but "
                f"image {bad[0]} has {weights[bad[0]]}."
            )
        if not weights.any():
            raise InputError(f"The weights of {name} are all zero, so no image can be drawn.")
        totals = np.cumsum(weights / weights.max())
        self._bounds, self._drawable = totals / totals[-1], int(np.count_nonzero(weights))

    def rows(self, seed: Seed, step: int, batch_size: int) -> np.ndarray:
        points = np.random.default_rng((*seed, step)).random(batch_size)
        return self._bounds.searchsorted(points, side="right")


class Rationed(Weighted):
    """In shuffled passes, each of which draws an image as often as its weight asks, to within one."""

    def rows(self, seed: Seed, step: int, batch_size: int) -> np.ndarray:
        batches = -(-self._drawable // batch_size)
        epoch, length = step // batches, batches * batch_size
        offset = np.random.default_rng((*seed, epoch, 1)).random()
        points = (Shuffled(length).rows(seed, step, batch_size) + offset) / length
        return self._bounds.searchsorted(points.clip(max=np.nextafter(1, 0)), side="right")
