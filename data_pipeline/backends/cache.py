"""Resized squares held on the device, or paged in from their store, and augmented by Triton kernels."""

from collections.abc import Generator, Iterator
from functools import partial

import numpy as np
from torch import Tensor

from fastecb.data_pipeline.backends.base import PREFETCHED_STEPS, Backend
from fastecb.data_pipeline.backends.decoder import Decoder
from fastecb.data_pipeline.backends.feed import Supply, make_windows
from fastecb.data_pipeline.backends.geometry import square_cutouts, square_edits
from fastecb.data_pipeline.backends.store import Store
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.plan import Plan
from fastecb.data_pipeline.views import by_image, is_strong
from fastecb.data_pipeline.workers import Track, no_progress, prefetch

IMAGES_PER_UPLOAD = 256


class CacheBackend(Backend):
    kind = "cache"
    edits_on_device = True

    def __init__(
        self,
        decoder: Decoder,
        view_format: ViewFormat,
        workers: int,
        store: Store,
        resident: bool,
        track: Track = no_progress,
    ) -> None:
        super().__init__(decoder, view_format, workers)
        self.store, self.resident = store, resident
        self._squares = self._blank_squares(len(store) if resident else 0, store.side)
        if resident:
            chunks = np.split(np.arange(len(store)), range(IMAGES_PER_UPLOAD, len(store), IMAGES_PER_UPLOAD))
            loaded = track(self._read_ahead(chunks), "Loading the cache", len(chunks))
            for squares, part in zip(loaded, self._squares.split(IMAGES_PER_UPLOAD), strict=True):
                part.copy_(squares)

    def _feed_squares(self, rows: dict[str, int]) -> Tensor:
        if self.resident:
            return self._squares
        return self._blank_squares(sum(rows[views[0]] for views in by_image(rows)), self.store.side)

    def _supplies(self, plans: Iterator[Plan], rows: dict[str, int]) -> Generator[Supply, None, None]:
        workers = 0 if self.resident else self.workers
        return prefetch(partial(self._supply, views=tuple(rows)), plans, workers, 2 * PREFETCHED_STEPS)

    def _supply(self, plan: Plan, views: tuple[str, ...]) -> Supply:
        paged: list[np.ndarray] = []
        edited: list[np.ndarray] = []
        windows, edits = {}, []
        for group in by_image(views):
            numbers = places = plan.images(group[0])
            if not self.resident:
                places = sum(map(len, paged)) + np.arange(len(numbers))
                paged.append(self.store.read(numbers))
            for view in group:
                windows[view] = make_windows(places, plan.crops[view])
                if is_strong(view):
                    # All strong views are edited together, and then cropped from the result.
                    drawn, sizes = plan.distortions[view], self.store.sizes[numbers]
                    windows[view][:, 0] = sum(map(len, edited)) + np.arange(len(numbers))
                    windows[view][:, 4:] = square_cutouts(drawn, sizes, self.store.side)
                    edited.append(places)
                    edits.append(square_edits(drawn, sizes, self.store.side))
        return Supply(plan, windows, paged or None, edited + edits)

    def _evaluation_squares(self, batches: list[np.ndarray]) -> Iterator[tuple[Tensor, np.ndarray]]:
        if self.resident:
            return ((self._squares, numbers) for numbers in batches)
        return ((squares, np.arange(len(squares))) for squares in self._read_ahead(batches))

    def _read_ahead(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        for squares in prefetch(self.store.read, batches, self.workers, 2 * PREFETCHED_STEPS):
            yield self._to_device(squares)
