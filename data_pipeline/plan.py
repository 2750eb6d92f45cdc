"""What each step draws: a pure function of the seed, the stage and the step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastecb.data_pipeline.datasets.listing import NO_LABEL
from fastecb.data_pipeline.datasets.splits import SETS, Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import centre_offset, resize_side
from fastecb.data_pipeline.samplers import Rationed, Shuffled, Weighted
from fastecb.data_pipeline.views import ALL_VIEWS, PAPER_VIEWS, Augmentation, is_labeled, is_plain, is_strong
from fastecb.kernels.augment.operations import OPERATIONS_PER_VIEW, Operation

CHOSEN, POOLED = "chosen", "pooled"

MAGNITUDES = {
    Operation.BRIGHTNESS: (0.05, 0.95),
    Operation.CONTRAST: (0.05, 0.95),
    Operation.COLOUR: (0.05, 0.95),
    Operation.SHARPNESS: (0.05, 0.95),
    Operation.POSTERIZE: (4.0, 8.0),
    Operation.SOLARIZE: (0.0, 256.0),
    Operation.ROTATE: (-30.0, 30.0),
    Operation.SHEAR_X: (-0.3, 0.3),
    Operation.SHEAR_Y: (-0.3, 0.3),
    Operation.TRANSLATE_X: (-0.3, 0.3),
    Operation.TRANSLATE_Y: (-0.3, 0.3),
}
_LOWEST, _HIGHEST = np.array([MAGNITUDES.get(operation, (0.0, 0.0)) for operation in Operation]).T
# Each has a random stream of its own, as does every view beyond the paper's. Stored runs rely on the numbers.
_SOURCE, _LABELED_TARGET, _UNLABELED, _PAPER_VIEWS, _DRAWS, _FIRST_VIEW = range(6)
_CHOSEN = 1000  # Its views' streams follow it.
# The middles of this many cells are exact in float32, so no draw rounds to 0 or 1.
_DRAW_CELLS = 2**23


class Distortions(NamedTuple):
    """What makes a view strong, a row for each image."""

    operations: np.ndarray  # Three each.
    magnitudes: np.ndarray
    cutouts: np.ndarray  # (side over the width, centre x over the width, centre y over the height)


@dataclass(frozen=True)
class Plan:
    """One rank's rows of one step."""

    labeled: np.ndarray  # Numbers in `Splits.paths`, source rows first.
    labels: np.ndarray
    unlabeled: np.ndarray  # Empty in a stage that draws none.
    labeled_indices: np.ndarray  # Numbers in their own sets; the labelled target's follow the source's.
    unlabeled_indices: np.ndarray
    crops: dict[str, np.ndarray]  # By view, a row each of (flip, top, left).
    distortions: dict[str, Distortions]  # By strong view.
    draws: np.ndarray

    def images(self, view: str) -> np.ndarray:
        return self.labeled if is_labeled(view) else self.unlabeled


class Planner:
    """The plans of one stage. Each rank takes an equal share of every set's `batch_size` rows.

    Everything is drawn for the whole batch and then shared out, so no row depends on the number of ranks.
    Stages with the same `stream` share their random numbers. Without `unlabeled` all rows are labelled.
    With `pooled` those come from `Splits.pooled`, and with `chosen` they end with a second draw from the
    unlabelled images. A set named in `weights` is drawn by them: with replacement or, if `rationed`, in even
    passes. `draws` counts a row's random numbers.
    """

    def __init__(
        self,
        splits: Splits,
        seed: int,
        batch_size: int,
        image_size: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        stream: int = 1,
        unlabeled: bool = True,
        pooled: bool = False,
        chosen: bool = False,
        augmentation: Augmentation = Augmentation(),  # noqa: B008 (it is frozen)
        weights: Mapping[str, np.ndarray] = {},
        rationed: bool = False,
        draws: int = 0,
    ) -> None:
        if batch_size % world_size:
            raise ValueError(f"{world_size} ranks cannot share a batch of {batch_size}")
        self.batch_size, self.image_size, self.share = batch_size, image_size, batch_size // world_size
        self.augmentation, self.draws, self.chosen = augmentation, draws, chosen and unlabeled
        self._seed, self._splits, self._unlabeled = (seed, stream), splits, unlabeled
        self._rows = slice(rank * self.share, (rank + 1) * self.share)
        streams = dict(zip(SETS, (_SOURCE, _LABELED_TARGET, _UNLABELED), strict=True))
        if pooled:
            streams = {POOLED: _SOURCE, "unlabeled": _UNLABELED}
        self._sets = {number: getattr(splits, name) for name, number in streams.items()}
        self._labels = {
            number: images.labels
            for number, images in self._sets.items()
            if images.labels is not None and len(images)
        }
        if chosen:
            streams[CHOSEN], self._sets[_CHOSEN] = _CHOSEN, splits.unlabeled
        self._operations = np.array(
            [Operation[name.upper()] for name in augmentation.operations or ["identity"]]
        )
        self._samplers: dict[int, Shuffled | Weighted] = {
            number: Shuffled(len(images)) for number, images in self._sets.items()
        }
        for name, values in weights.items():
            if name not in streams:
                raise InputError(f"There is no set {name!r} to weight: choose from {', '.join(streams)}.")
            count = len(self._sets[streams[name]])
            if count or np.size(values):
                self._samplers[streams[name]] = (Rationed if rationed else Weighted)(name, values, count)

    def rows(self, view: str) -> int:
        """How many of this view a step has on this rank."""
        return self.share * (len(self._labels) + self.chosen if is_labeled(view) else self._unlabeled)

    def plan(self, step: int, views: Sequence[str] = PAPER_VIEWS) -> Plan:
        """A view's draws do not depend on which others are asked for."""
        picked = {stream: self._pick(stream, step) for stream in self._labels}
        labels = [self._labels[stream][rows] for stream, rows in picked.items()]
        if self.chosen:
            picked[_CHOSEN] = self._pick(_CHOSEN, step)
            labels.append(np.full(self.share, NO_LABEL))
        unlabeled = self._pick(_UNLABELED, step) if self._unlabeled else np.empty(0, np.int64)
        indices = [rows + len(self._splits.source) * (s == _LABELED_TARGET) for s, rows in picked.items()]
        crops, distortions = self._augmentations(step, views)
        return Plan(
            labeled=np.concatenate([self._numbers(stream, rows) for stream, rows in picked.items()]),
            labels=np.concatenate(labels),
            unlabeled=self._numbers(_UNLABELED, unlabeled),
            labeled_indices=np.concatenate(indices),
            unlabeled_indices=unlabeled,
            crops=crops,
            distortions=distortions,
            draws=self._uniform(step),
        )

    def _pick(self, stream: int, step: int) -> np.ndarray:
        return self._samplers[stream].rows((*self._seed, stream), step, self.batch_size)[self._rows]

    def _numbers(self, stream: int, rows: np.ndarray) -> np.ndarray:
        paths = self._sets[stream].paths
        return self._splits.numbers(paths[row] for row in rows.tolist())

    def _generator(self, stream: int, step: int) -> np.random.Generator:
        return np.random.default_rng([*self._seed, stream, step])

    def _uniform(self, step: int) -> np.ndarray:
        if not self.draws:
            return np.empty((self.share, 0))
        cells = self._generator(_DRAWS, step).integers(_DRAW_CELLS, size=(self.batch_size, self.draws))
        return (cells[self._rows] + 0.5) / _DRAW_CELLS

    def _augmentations(
        self, step: int, views: Sequence[str]
    ) -> tuple[dict[str, np.ndarray], dict[str, Distortions]]:
        shared = self._generator(_PAPER_VIEWS, step)
        paper_crops = dict(zip(PAPER_VIEWS, np.split(self._crops(shared, 4), [2, 3]), strict=True))
        crops, distortions = {}, {}
        for view in views:
            sets, most_sets = (len(self._labels), 2) if is_labeled(view) else (int(self._unlabeled), 1)
            if view in PAPER_VIEWS:
                generator, drawn = shared, paper_crops[view]
            else:
                generator = self._generator(_FIRST_VIEW + ALL_VIEWS.index(view), step)
                drawn = self._crops(generator, most_sets, is_plain(view))
            crops[view] = self._own_rows(drawn[:sets])
            if is_strong(view):
                parts = self._distortions(generator, most_sets)
                distortions[view] = Distortions(*(self._own_rows(part[:sets]) for part in parts))
            if is_labeled(view) and self.chosen:
                generator = self._generator(_CHOSEN + 1 + ALL_VIEWS.index(view), step)
                crops[view] = self._extended(crops[view], self._crops(generator, 1, is_plain(view)))
                if is_strong(view):
                    more = self._distortions(generator, 1)
                    distortions[view] = Distortions(*map(self._extended, distortions[view], more))
        return crops, distortions

    def _extended(self, rows: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        return np.concatenate([rows, self._own_rows(drawn)])

    def _own_rows(self, drawn: np.ndarray) -> np.ndarray:
        """From (sets, whole batch, fields) to this rank's rows, one set after another."""
        return drawn[:, self._rows].reshape(-1, drawn.shape[-1])

    def _crops(self, generator: np.random.Generator, sets: int, plain: bool = False) -> np.ndarray:
        side = resize_side(self.image_size)
        places = side - self.image_size + 1
        # Drawn even when switched off, so that one setting does not change what another draws.
        crops = generator.integers([2, places, places], size=(sets, self.batch_size, 3))
        if plain or not self.augmentation.flip:
            crops[..., 0] = 0
        if plain or not self.augmentation.crop:
            crops[..., 1:] = centre_offset(side, self.image_size)
        return crops

    def _distortions(self, generator: np.random.Generator, sets: int) -> Distortions:
        shape = (sets, self.batch_size, OPERATIONS_PER_VIEW)
        operations = np.asarray(self._operations[generator.integers(len(self._operations), size=shape)])
        magnitudes = _LOWEST[operations] + generator.random(shape) * (_HIGHEST - _LOWEST)[operations]
        cutouts = generator.random((sets, self.batch_size, 3)) * (self.augmentation.cutout, 1, 1)
        return Distortions(operations, magnitudes, cutouts)
