"""Pillow in prefetching threads: the CPU's default, and the reference for the other backends."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import accumulate, islice, tee

import numpy as np
from torch import Tensor

from fastecb.data_pipeline.backends.base import PREFETCHED_STEPS, Backend
from fastecb.data_pipeline.backends.feed import Supply, make_windows
from fastecb.data_pipeline.images.augment import distort, flip_and_crop
from fastecb.data_pipeline.images.reading import evaluation_view, resize_to_square
from fastecb.data_pipeline.plan import Plan
from fastecb.data_pipeline.views import by_image, is_strong
from fastecb.data_pipeline.workers import prefetch


class PillowBackend(Backend):
    kind = "pillow"

    def _feed_squares(self, rows: dict[str, int]) -> Tensor:
        return self._blank_squares(sum(rows.values()), self.view_format.image_size)

    def _supplies(self, plans: Iterator[Plan], rows: dict[str, int]) -> Generator[Supply, None, None]:
        stops = zip(rows, accumulate(rows.values()), strict=True)  # One view's squares follow another's.
        windows = {view: make_windows(np.arange(stop - rows[view], stop)) for view, stop in stops}
        # A job is one image, decoded once for all of its views.
        step_jobs = [(views, row) for views in by_image(rows) for row in range(rows[views[0]])]
        plans, planned_ahead = tee(plans)
        jobs = ((plan, views, row) for plan in planned_ahead for views, row in step_jobs)
        with closing(prefetch(self._views, jobs, self.workers, PREFETCHED_STEPS * len(step_jobs))) as results:
            for plan in plans:
                made = list(islice(results, len(step_jobs)))
                yield Supply(plan, windows, [job[view] for view in rows for job in made if view in job])

    def _views(self, job: tuple[Plan, list[str], int]) -> dict[str, np.ndarray]:
        plan, views, row = job
        image, size = self._open(plan.images(views[0])[row]), self.view_format.image_size
        undistorted, made = None, {}
        for view in views:
            if is_strong(view):
                square = resize_to_square(
                    distort(image, *(part[row] for part in plan.distortions[view])), size
                )
            else:
                square = undistorted = resize_to_square(image, size) if undistorted is None else undistorted
            made[view] = flip_and_crop(square, plan.crops[view][row], size)
        return made

    def _evaluation_squares(self, batches: list[np.ndarray]) -> Iterator[tuple[Tensor, np.ndarray]]:
        def centre_crop(number: int) -> np.ndarray:
            return evaluation_view(self._open(number), self.view_format.image_size)

        numbers = (number for batch in batches for number in batch)
        ahead = PREFETCHED_STEPS * max(map(len, batches), default=0)
        with closing(prefetch(centre_crop, numbers, self.workers, ahead)) as crops:
            for batch in batches:
                yield self._to_device(np.stack(list(islice(crops, len(batch))))), np.arange(len(batch))
