"""The fixed buffers between a backend and a step: `load` fills them, and `render` makes the batch."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastecb.data_pipeline.backends.upload import Upload
from fastecb.data_pipeline.batch import Batch, ViewFormat
from fastecb.data_pipeline.plan import Plan, Planner
from fastecb.data_pipeline.views import PAPER_VIEWS, is_labeled, is_strong
from fastecb.kernels.augment.crop import crop_views
from fastecb.kernels.augment.edit import edit_squares
from fastecb.kernels.augment.operations import EDIT_FIELDS, OPERATIONS_PER_VIEW, WINDOW_FIELDS


class Supply(NamedTuple):
    """One step, as a backend prepares it."""

    plan: Plan
    windows: dict[str, np.ndarray]  # By view.
    squares: Sequence[np.ndarray] | Tensor | None = None  # None where they live on the device.
    # For strong views that are edited on the device: all of their squares' numbers, then all of their edits.
    edited: Sequence[np.ndarray] = ()


Supplier = Callable[[Iterator[Plan], dict[str, int]], Generator[Supply, None, None]]


def make_windows(squares: np.ndarray, crops: np.ndarray | Sequence[int] = (0, 0, 0)) -> np.ndarray:
    """Windows with no cutout."""
    windows = np.zeros((len(squares), WINDOW_FIELDS), np.int64)
    windows[:, 0], windows[:, 1:4] = squares, crops
    return windows


class Feed:
    """`rows` counts each view's rows. It has no steps to give until `restart` names them."""

    def __init__(
        self,
        view_format: ViewFormat,
        planner: Planner,
        rows: dict[str, int],
        supplier: Supplier,
        squares: Tensor,
        edits_on_device: bool = False,
    ) -> None:
        self._rows, self._supplier, self._squares = rows, supplier, squares
        self._supplies: Generator[Supply, None, None] | None = None
        self._shape, self._levels = self._shape_of(planner), view_format.levels()
        self._views = {view: view_format.zeros(count) for view, count in rows.items()}
        self._edited_views = [view for view in rows if edits_on_device and is_strong(view)]
        edited = sum(rows[view] for view in self._edited_views)
        unlabeled = max((count for view, count in rows.items() if not is_labeled(view)), default=0)

        # One table, so that a step is one small copy.
        lengths = [count * WINDOW_FIELDS for count in rows.values()]
        lengths += [
            edited,
            edited * OPERATIONS_PER_VIEW * EDIT_FIELDS,
            rows["labeled"],
            rows["labeled"],
            unlabeled,
        ]
        self._table = Upload(torch.zeros(sum(lengths), dtype=torch.int64, device=view_format.device))
        parts = self._table.target.split(lengths)
        *windows, self._edited_numbers, edits, labels, labeled_indices, unlabeled_indices = parts
        self._windows = {view: part.view(-1, WINDOW_FIELDS) for view, part in zip(rows, windows, strict=True)}
        self._edits = edits.view(edited, OPERATIONS_PER_VIEW, EDIT_FIELDS)
        self._pixels: Upload | None = None
        self._draws: Upload | None = None
        if planner.draws:
            dtype = torch.promote_types(view_format.dtype, torch.float32)
            self._draws = Upload(self._levels.new_full((planner.share, planner.draws), 0.5, dtype=dtype))

        self.batch = Batch(
            labeled=self._views["labeled"],
            labels=labels,
            weak=self._views.get("weak"),
            strong=self._views.get("strong"),
            more={view: out for view, out in self._views.items() if view not in PAPER_VIEWS},
            labeled_indices=labeled_indices,
            unlabeled_indices=unlabeled_indices if unlabeled else None,
            draws=self._draws.target if self._draws else None,
            source_count=planner.share,
            chosen_count=planner.share * planner.chosen,
        )

    def restart(self, planner: Planner, start: int, stop: int) -> None:
        """Drop what was prefetched, and give steps `start` to `stop` of this planner in the same buffers.

        Nothing is read until the next `load`.
        """
        if self._shape_of(planner) != self._shape:
            raise ValueError("a feed can restart only with the same rows, image size and number of draws")
        self.close()
        plans = (planner.plan(step, tuple(self._rows)) for step in range(start, stop))
        self._supplies = self._supplier(plans, self._rows)

    def close(self) -> None:
        if self._supplies is not None:
            self._supplies.close()

    def load(self) -> None:
        """The host's side of the next step: enqueue its copies on the current stream."""
        supply = next(self._supplies, None) if self._supplies else None
        if supply is None:
            raise IndexError("the feed has given all of its steps")
        if isinstance(supply.squares, Tensor):
            self._squares.copy_(supply.squares, non_blocking=True)
        elif supply.squares is not None:
            self._pixels = self._pixels or Upload(self._squares)
            self._pixels.send(supply.squares)
        plan = supply.plan
        parts = [
            *(supply.windows[view] for view in self._views),
            *supply.edited,
            plan.labels,
            plan.labeled_indices,
        ]
        if self.batch.unlabeled_indices is not None:
            parts.append(plan.unlabeled_indices)
        self._table.send(parts)
        if self._draws:
            self._draws.send([plan.draws])

    def render(self) -> None:
        """The device's side: the same launches whatever was loaded, so that a CUDA graph can hold them."""
        edited = self._squares
        if self._edited_views:
            edited = edit_squares(self._squares, self._edited_numbers, self._edits)
        for view, out in self._views.items():
            squares = edited if view in self._edited_views else self._squares
            crop_views(squares, self._windows[view], self._levels, out)

    def _shape_of(self, planner: Planner) -> tuple[int, ...]:
        return planner.share, planner.rows("labeled"), planner.image_size, planner.draws
