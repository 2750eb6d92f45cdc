"""Views per second for the authors' way, Pillow, DALI and the cache. Without a GPU, a toy rehearsal."""

from itertools import count

import pytest
import torch

from benchmarks import feeding
from fastecb.data_pipeline.plan import Planner
from fastecb.engine.timing import clock

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STEPS = 2 * feeding.AUTHORS_WORKERS


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    size = feeding.PAPER if DEVICE.type == "cuda" else feeding.TOY
    return feeding.make_task(tmp_path_factory.mktemp("feeding"), DEVICE, size)


@pytest.mark.benchmark(group="feeding")
@pytest.mark.parametrize("way", feeding.WAYS)
def test_views_per_second(benchmark, task, way):
    if reason := feeding.skip_reason(way, DEVICE):
        pytest.skip(reason)
    with feeding.open_steps(task, way) as step:

        def steps():
            for _ in range(STEPS):
                step()
            clock(DEVICE)  # waits for the device

        benchmark.pedantic(steps, rounds=3)
    if benchmark.stats:
        benchmark.extra_info["views_per_second"] = round(
            STEPS * task.views_per_step / benchmark.stats["mean"]
        )
        benchmark.extra_info["image_size"] = task.size.image_size


@pytest.mark.benchmark(group="plan")
def test_drawing_a_plan(benchmark, task):
    planner, steps = Planner(task.splits, 1, feeding.PAPER.batch_size, feeding.PAPER.image_size), count()
    benchmark.pedantic(lambda: planner.plan(next(steps)), rounds=500)
