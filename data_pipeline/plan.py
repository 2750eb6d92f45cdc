"""What each step draws: a pure function of the seed, the phase and the step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastecb.data_pipeline.datasets.listing import NO_LABEL
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import centre_offset, resize_side
from fastecb.data_pipeline.samplers import Rationed, Shuffled, Weighted
from fastecb.data_pipeline.views import ALL_VIEWS, PAPER_VIEWS, Augmentation, is_labeled, is_plain, is_strong
from fastecb.kernels.augment.operations import OPERATIONS_PER_VIEW, Operation

PHASES = ("warmup", "adapt")
SETS = ("source", "labeled_target", "unlabeled")
CHOSEN = "chosen"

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
    unlabeled: np.ndarray  # Empty in warm-up.
    labeled_indices: np.ndarray  # Numbers in their own sets; the labelled target's follow the source's.
    unlabeled_indices: np.ndarray
    crops: dict[str, np.ndarray]  # By view, a row each of (flip, top, left).
    distortions: dict[str, Distortions]  # By strong view.
    draws: np.ndarray

    def images(self, view: str) -> np.ndarray:
        return self.labeled if is_labeled(view) else self.unlabeled


class Planner:
    """`batch_size` is global: each rank takes an equal share of the source, target and unlabelled rows.

    Everything is drawn for the whole batch and then shared out, so no row depends on the number of ranks.
    A set named in `weights` is drawn by them: with replacement or, if `rationed`, in even passes.
    `draws` counts a row's random numbers.
    With `chosen`, adaptation's labelled rows end with a second draw from the unlabelled images.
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
        augmentation: Augmentation = Augmentation(),  # noqa: B008 (it is frozen)
        weights: Mapping[str, np.ndarray] = {},
        draws: int = 0,
        chosen: bool = False,
        rationed: bool = False,
    ) -> None:
        if batch_size % world_size:
            raise ValueError(f"{world_size} ranks cannot share a batch of {batch_size}")
        self.seed, self.batch_size, self.image_size = seed, batch_size, image_size
        self.augmentation, self.draws, self._chosen = augmentation, draws, chosen
        self.share = batch_size // world_size
        self._rows = slice(rank * self.share, (rank + 1) * self.share)
        self._splits = splits
        streams = dict(zip(SETS, (_SOURCE, _LABELED_TARGET, _UNLABELED), strict=True))
        self._sets = {stream: getattr(splits, name) for name, stream in streams.items()}
        self._labels = {
            stream: images.labels
            for stream, images in self._sets.items()
            if stream != _UNLABELED and images.labels is not None and len(images)
        }
        if chosen:
            streams[CHOSEN], self._sets[_CHOSEN] = _CHOSEN, splits.unlabeled
        self._operations = np.array(
            [Operation[name.upper()] for name in augmentation.operations or ["identity"]]
        )
        self._samplers: dict[int, Shuffled | Weighted] = {
            stream: Shuffled(len(images)) for stream, images in self._sets.items()
        }
        for name, values in weights.items():
            if name not in streams:
                raise InputError(f"There is no set {name!r} to weight: choose from {', '.join(streams)}.")
            count = len(self._sets[streams[name]])
            if count or np.size(values):
                self._samplers[streams[name]] = (Rationed if rationed else Weighted)(name, values, count)

    def draws_chosen(self, phase: str) -> bool:
        return self._chosen and phase == "adapt"

    def rows(self, phase: str, view: str) -> int:
        """How many of this view a step has on this rank."""
        return self.share * self._set_count(phase, view)

    def plan(self, phase: str, step: int, views: Sequence[str] = PAPER_VIEWS) -> Plan:
        """A view's draws do not depend on which others are asked for."""
        stage = PHASES.index(phase)
        picked = {stream: self._pick(stage, stream, step) for stream in self._labels}
        labels = [self._labels[stream][rows] for stream, rows in picked.items()]
        if self.draws_chosen(phase):
            picked[_CHOSEN] = self._pick(stage, _CHOSEN, step)
            labels.append(np.full(self.share, NO_LABEL))
        unlabeled = self._pick(stage, _UNLABELED, step) if phase == "adapt" else np.empty(0, np.int64)
        crops, distortions = self._augmentations(phase, step, views)
        return Plan(
            labeled=np.concatenate([self._numbers(stream, rows) for stream, rows in picked.items()]),
            labels=np.concatenate(labels),
            unlabeled=self._numbers(_UNLABELED, unlabeled),
            labeled_indices=np.concatenate(
                [
                    rows + len(self._splits.source) * (stream == _LABELED_TARGET)
                    for stream, rows in picked.items()
                ]
            ),
            unlabeled_indices=unlabeled,
            crops=crops,
            distortions=distortions,
            draws=self._uniform(phase, step),
        )

    def _set_count(self, phase: str, view: str) -> int:
        return len(self._labels) + self.draws_chosen(phase) if is_labeled(view) else int(phase == "adapt")

    def _pick(self, stage: int, stream: int, step: int) -> np.ndarray:
        return self._samplers[stream].rows((self.seed, stage, stream), step, self.batch_size)[self._rows]

    def _numbers(self, stream: int, rows: np.ndarray) -> np.ndarray:
        paths = self._sets[stream].paths
        return self._splits.numbers(paths[row] for row in rows.tolist())

    def _generator(self, phase: str, stream: int, step: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, PHASES.index(phase), stream, step])

    def _uniform(self, phase: str, step: int) -> np.ndarray:
        if not self.draws:
            return np.empty((self.share, 0))
        cells = self._generator(phase, _DRAWS, step).integers(_DRAW_CELLS, size=(self.batch_size, self.draws))
        return (cells[self._rows] + 0.5) / _DRAW_CELLS

    def _augmentations(
        self, phase: str, step: int, views: Sequence[str]
    ) -> tuple[dict[str, np.ndarray], dict[str, Distortions]]:
        shared = self._generator(phase, _PAPER_VIEWS, step)
        paper_crops = dict(zip(PAPER_VIEWS, np.split(self._crops(shared, 4), [2, 3]), strict=True))
        crops, distortions = {}, {}
        for view in views:
            sets, most_sets = (len(self._labels), 2) if is_labeled(view) else (int(phase == "adapt"), 1)
            if view in PAPER_VIEWS:
                generator, drawn = shared, paper_crops[view]
            else:
                generator = self._generator(phase, _FIRST_VIEW + ALL_VIEWS.index(view), step)
                drawn = self._crops(generator, most_sets, is_plain(view))
            crops[view] = self._own_rows(drawn[:sets])
            if is_strong(view):
                parts = self._distortions(generator, most_sets)
                distortions[view] = Distortions(*(self._own_rows(part[:sets]) for part in parts))
            if is_labeled(view) and self.draws_chosen(phase):
                generator = self._generator(phase, _CHOSEN + 1 + ALL_VIEWS.index(view), step)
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
        operations = self._operations[generator.integers(len(self._operations), size=shape)]
        magnitudes = _LOWEST[operations] + generator.random(shape) * (_HIGHEST - _LOWEST)[operations]
        cutouts = generator.random((sets, self.batch_size, 3)) * (self.augmentation.cutout, 1, 1)
        return Distortions(operations, magnitudes, cutouts)
