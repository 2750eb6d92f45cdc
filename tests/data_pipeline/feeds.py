"""What the backends' tests share."""

import dataclasses

import numpy as np
import pytest
import torch

from fastecb.data_pipeline.backends import has_dali, open_backend
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.plan import MAGNITUDES, Planner
from fastecb.data_pipeline.preview import to_pixels
from fastecb.data_pipeline.views import PAPER_VIEWS

WARMUP = {"stream": 0, "unlabeled": False}
CPU = torch.device("cpu")
# Four of each image, out of order.
MANY_VIEWS = (
    "strong2",
    "labeled_strong",
    "plain",
    "labeled",
    "labeled_plain",
    "strong",
    "weak3",
    "labeled_weak2",
)
needs_dali = pytest.mark.skipif(not has_dali(), reason="DALI is not installed")
every_backend = pytest.mark.parametrize("name", ["pillow", "cache", pytest.param("dali", marks=needs_dali)])


def backend_for(name, splits, size=28, device=CPU, dtype=torch.float32, workers=2, reserved_bytes=0):
    view_format = ViewFormat(size, device, dtype)
    return open_backend(
        name, splits, view_format, workers=workers, cache_dir=None, reserved_bytes=reserved_bytes
    )


def snapshot(batch):
    return {name: tensor.clone() for name, tensor in batch.tensors().items()}


def batches(backend, planner, start, stop, views=PAPER_VIEWS):
    made = []
    with backend.feed(planner, start, stop, views) as feed:
        for _ in range(start, stop):
            feed.load()
            feed.render()
            made.append(snapshot(feed.batch))
    return made


def evaluation_views(backend, images, batch_size=4):
    return torch.cat(list(backend.evaluation(images, range(len(images)), batch_size)))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def grey_levels_apart(ours, theirs):
    return np.abs(to_pixels(ours).astype(int) - to_pixels(theirs)).mean()


class OneOperation(Planner):
    """Every strong view gets `operation` alone, with magnitudes that span its range."""

    def __init__(self, operation, *args):
        super().__init__(*args)
        self.operation = operation

    def plan(self, *arguments):
        plan = super().plan(*arguments)
        drawn = plan.distortions["strong"]
        operations, magnitudes = np.zeros_like(drawn.operations), np.zeros_like(drawn.magnitudes)
        rows = np.arange(len(operations))
        low, high = MAGNITUDES.get(self.operation, (0, 0))
        operations[rows, rows % 3] = self.operation
        magnitudes[rows, rows % 3] = low + (high - low) * (rows + 0.37) / len(rows)
        strong = drawn._replace(operations=operations, magnitudes=magnitudes)
        return dataclasses.replace(plan, distortions={"strong": strong})
