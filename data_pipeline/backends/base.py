"""What every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor

from fastecb.data_pipeline.backends.decoder import Decoder
from fastecb.data_pipeline.backends.feed import Feed, Supply, make_windows
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.data_pipeline.images.reading import centre_offset
from fastecb.data_pipeline.plan import Plan, Planner
from fastecb.data_pipeline.views import PAPER_VIEWS, check_views
from fastecb.kernels.augment.crop import crop_views

PREFETCHED_STEPS = 2
# Ends the name of a backend that reads large images from their reduced copies.
REDUCED = "-reduced"


class Backend(ABC):
    """A backend brings uint8 squares to the device. One gather then crops and normalises them."""

    kind: str
    edits_on_device = False

    def __init__(self, decoder: Decoder, view_format: ViewFormat, workers: int) -> None:
        self.splits, self.view_format, self.workers = decoder.splits, view_format, workers
        self.reduced_side = decoder.copies.side if decoder.copies else None
        self.name = self.kind + (REDUCED if decoder.copies else "")
        self._open, self._levels = decoder.open, view_format.levels()

    @contextmanager
    def feed(
        self, planner: Planner, start: int, stop: int, views: Sequence[str] = PAPER_VIEWS
    ) -> Iterator[Feed]:
        """Steps `start` to `stop`. The view `labeled` always comes."""
        check_views(views)
        rows = {view: count for view in ("labeled", *views) if (count := planner.rows(view))}
        squares = self._feed_squares(rows)
        feed = Feed(self.view_format, planner, rows, self._supplies, squares, self.edits_on_device)
        with closing(feed):
            feed.restart(planner, start, stop)
            yield feed

    def evaluation(self, images: ImageSet, rows: range, batch_size: int) -> Iterator[Tensor]:
        """Centre crops of those rows, in order, each batch in a tensor of its own."""
        numbers = self.splits.numbers(images.paths[row] for row in rows)
        batches = [numbers[start : start + batch_size] for start in range(0, len(numbers), batch_size)]
        for squares, places in self._evaluation_squares(batches):
            offset = centre_offset(squares.shape[1], self.view_format.image_size)
            out = self.view_format.zeros(len(places))
            crop_views(squares, self._to_device(make_windows(places, (0, offset, offset))), self._levels, out)
            yield out

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.view_format.device, non_blocking=True)

    def _blank_squares(self, count: int, side: int) -> Tensor:
        return torch.zeros((count, side, side, 3), dtype=torch.uint8, device=self.view_format.device)

    @abstractmethod
    def _feed_squares(self, rows: dict[str, int]) -> Tensor:
        """The device buffer that a feed's windows point into."""

    @abstractmethod
    def _supplies(self, plans: Iterator[Plan], rows: dict[str, int]) -> Generator[Supply, None, None]:
        """One supply for each plan, with the views that `rows` names."""

    @abstractmethod
    def _evaluation_squares(self, batches: list[np.ndarray]) -> Iterator[tuple[Tensor, np.ndarray]]:
        """For each batch of image numbers, squares on the device and where in them its images are."""
