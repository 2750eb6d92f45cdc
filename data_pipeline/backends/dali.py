"""Files streamed through DALI, decoded and augmented at full size on the GPU."""

import io
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice, tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastecb.data_pipeline.backends.base import PREFETCHED_STEPS, Backend
from fastecb.data_pipeline.backends.dali_graph import squares_graph, strong_inputs
from fastecb.data_pipeline.backends.decoder import Decoder
from fastecb.data_pipeline.backends.feed import Supply, make_windows
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.errors import InputError, exhausted_memory
from fastecb.data_pipeline.images.reading import resize_side
from fastecb.data_pipeline.images.survey import Survey
from fastecb.data_pipeline.plan import Plan
from fastecb.data_pipeline.views import by_image, is_strong
from fastecb.data_pipeline.workers import prefetch

# Several batches are in flight at once, so larger images are shrunk before DALI sees them.
MOST_DECODED_PIXELS = 16_000_000
MOST_BITMAP_PIXELS = 4_000_000

# A batch's image numbers, and what the graph reads after their files.
Job = tuple[np.ndarray, list[np.ndarray]]


class _Runner:
    """A pipeline whose inputs can be replaced once it has run dry, as building one is slow."""

    def __init__(
        self, batch_size: int, side: int, device: torch.device, workers: int, strong_views: int
    ) -> None:
        # A list shared with the source, which must not refer back to the runner and keep it alive.
        inputs: list[Iterator[Any]] = []
        self._inputs = inputs
        on_gpu = device.type == "cuda"
        self._pipeline = squares_graph(
            lambda: next(inputs[0]),
            side,
            on_gpu,
            strong_views,
            batch_size=batch_size,
            num_threads=max(workers, 1),
            device_id=torch.empty(0, device=device).get_device() if on_gpu else None,
            prefetch_queue_depth=PREFETCHED_STEPS,
            exec_dynamic=True,
        )

    def run(self, inputs: Iterator[Any]) -> Iterator[list[Tensor]]:
        self._inputs[:] = [inputs]
        while (outputs := self._next()) is not None:
            yield [torch.from_dlpack(output.as_tensor()) for output in outputs]

    def drain(self) -> None:
        """Throw away the batches that an unfinished `run` left in the pipeline."""
        self._inputs[:] = [iter(())]
        while self._next() is not None:
            pass

    def _next(self) -> Any:
        try:
            return self._pipeline.run()
        except StopIteration:
            self._pipeline.reset()
            return None


class DaliBackend(Backend):
    kind = "dali"

    def __init__(self, decoder: Decoder, view_format: ViewFormat, workers: int, survey: Survey) -> None:
        super().__init__(decoder, view_format, workers)
        self._side = resize_side(view_format.image_size)
        sizes = decoder.copies.sizes(survey.sizes) if decoder.copies else survey.sizes
        pixels = sizes.prod(axis=1)
        self._as_stored = survey.plain & (pixels <= MOST_DECODED_PIXELS) & (sizes == survey.sizes).all(axis=1)
        reductions = np.where(self._as_stored, 1, np.ceil(np.sqrt(pixels / MOST_BITMAP_PIXELS)))
        self._reductions = reductions.astype(int)
        self._sizes = -(-sizes // self._reductions[:, None])
        self._idle: dict[tuple[int, int], _Runner] = {}

    def _feed_squares(self, rows: dict[str, int]) -> Tensor:
        count = sum(rows[views[0]] * (1 + sum(map(is_strong, views))) for views in by_image(rows))
        return self._blank_squares(count, self._side)

    def _supplies(self, plans: Iterator[Plan], rows: dict[str, int]) -> Generator[Supply, None, None]:
        groups = by_image(rows)
        plans, *copies = tee(plans, 1 + len(groups))
        places, streams, start = {}, [], 0
        with ExitStack() as stack:
            for views, planned in zip(groups, copies, strict=True):
                count, strong = rows[views[0]], [view for view in views if is_strong(view)]
                for view in views:
                    output = 1 + strong.index(view) if view in strong else 0
                    places[view] = start + output * count + np.arange(count)
                start += count * (1 + len(strong))
                jobs = map(partial(self._job, views), planned)
                streams.append(stack.enter_context(closing(self._squares(jobs, count, len(strong)))))
            for plan, *made in zip(plans, *streams, strict=True):
                windows = {view: make_windows(places[view], plan.crops[view]) for view in rows}
                yield Supply(plan, windows, torch.cat([squares for outputs in made for squares in outputs]))

    def _job(self, views: list[str], plan: Plan) -> Job:
        numbers = plan.images(views[0])
        strong = (plan.distortions[view] for view in views if is_strong(view))
        return numbers, [part for drawn in strong for part in strong_inputs(drawn, self._sizes[numbers])]

    def _evaluation_squares(self, batches: list[np.ndarray]) -> Iterator[tuple[Tensor, np.ndarray]]:
        if batches:
            for (squares,) in self._squares(((batch, []) for batch in batches), len(batches[0]), 0):
                yield squares, np.arange(len(squares))

    def _squares(
        self, jobs: Iterable[Job], batch_size: int, strong_views: int
    ) -> Generator[list[Tensor], None, None]:
        runner = self._idle.pop((batch_size, strong_views), None) or _Runner(
            batch_size, self._side, self.view_format.device, self.workers, strong_views
        )
        jobs, read_ahead = tee(jobs)
        numbers = (number for batch, _ in read_ahead for number in batch.tolist())
        in_flight: deque[int] = deque(maxlen=(PREFETCHED_STEPS + 2) * batch_size)

        def inputs(job: Job) -> list[Any]:
            batch, draws = job
            in_flight.extend(batch.tolist())
            return [list(islice(files, len(batch))), *draws]

        with closing(prefetch(self._encoded, numbers, self.workers, PREFETCHED_STEPS * batch_size)) as files:
            try:
                yield from runner.run(map(inputs, jobs))
            except GeneratorExit:
                runner.drain()
            except RuntimeError as error:
                if not exhausted_memory(error):
                    self._name_undecodable(in_flight)
                raise
        self._idle[batch_size, strong_views] = runner

    def _name_undecodable(self, numbers: Iterable[int]) -> None:
        """DALI's errors name no file, so try each of those that it was given alone."""
        runner = _Runner(1, self._side, self.view_format.device, 1, 0)
        for number in numbers:
            try:
                list(runner.run(iter([[[self._encoded(number)]]])))
            except RuntimeError as error:
                self._open(number)  # Pillow has the better words for a file that was damaged during the run.
                raise InputError(
                    f"{self.splits.paths[number]}: DALI cannot decode it. "
                    "Save it again, or set data.backend=cache."
                ) from error

    def _encoded(self, number: int) -> np.ndarray:
        """A plain JPEG as it is. Pillow reads any other file, and hands it on uncompressed."""
        if self._as_stored[number]:
            path = self.splits.paths[number]
            try:
                return np.frombuffer(path.read_bytes(), np.uint8)
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}") from error
        bitmap = io.BytesIO()
        self._open(number).reduce(int(self._reductions[number])).save(bitmap, "BMP")
        return np.frombuffer(bitmap.getvalue(), np.uint8)
