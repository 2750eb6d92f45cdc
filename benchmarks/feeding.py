"""Views per second from each way of feeding a step: `python -m benchmarks.feeding`."""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from benchmarks.feeding_images import write_images
from fastecb.data_pipeline.backends import Feed, has_dali, open_backend
from fastecb.data_pipeline.backends.decoder import Decoder
from fastecb.data_pipeline.backends.store import Store
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.sources import read_listing
from fastecb.data_pipeline.datasets.splits import ImageSet, Splits, splits_of
from fastecb.data_pipeline.images.augment import distort
from fastecb.data_pipeline.images.reading import MEAN, STD, resize_side
from fastecb.data_pipeline.plan import MAGNITUDES, Planner
from fastecb.data_pipeline.views import PAPER_VIEWS, Augmentation
from fastecb.data_pipeline.workers import usable_cores
from fastecb.engine.timing import clock
from fastecb.kernels.augment.operations import OPERATIONS_PER_VIEW, Operation

__all__ = ["measure", "write_images"]

WAYS = ("authors", "pillow", "dali", "cache", "cache_paged")
AUTHORS_WORKERS = 4
ENDLESS = 10**7
Step = Callable[[], object]


class Size(NamedTuple):
    classes: int
    per_class: int
    photo_side: int
    image_size: int
    batch_size: int
    seconds: float


PAPER = Size(classes=16, per_class=16, photo_side=500, image_size=224, batch_size=32, seconds=2.0)
TOY = Size(classes=2, per_class=8, photo_side=64, image_size=28, batch_size=4, seconds=0.1)


class Task(NamedTuple):
    splits: Splits
    planner: Planner
    view_format: ViewFormat
    cache_dir: Path
    size: Size

    @property
    def views_per_step(self) -> int:
        return sum(self.planner.rows(view) for view in PAPER_VIEWS)


def make_task(folder: Path, device: torch.device, size: Size) -> Task:
    write_images(folder, ("source", "target"), size.classes, size.per_class, size.photo_side)
    listing = read_listing(Locator(folder), None, ["source"], "target", shots=3, seed=1, columns=Columns())
    splits = splits_of(listing, Locator(folder), "source", "target", shots=3)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    planner = Planner(splits, 1, size.batch_size, size.image_size)
    return Task(splits, planner, ViewFormat(size.image_size, device, dtype), folder / "cache", size)


class AuthorsImages(Dataset[list[Tensor]]):
    """Pillow and torchvision's transforms in a worker, which sends float32 views."""

    def __init__(self, images: ImageSet, image_size: int) -> None:
        self.images = images
        self.weak = transforms.Compose(
            [
                transforms.Resize([resize_side(image_size)] * 2, transforms.InterpolationMode.BICUBIC),
                transforms.RandomHorizontalFlip(),
                transforms.RandomCrop(image_size),
                transforms.ToTensor(),
                transforms.Normalize(MEAN, STD),
            ]
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> list[Tensor]:
        image = Image.open(self.images.paths[row]).convert("RGB")
        if self.images.labels is not None:
            return [self.weak(image), torch.tensor(self.images.labels[row])]
        operations = random.choices(list(Operation), k=OPERATIONS_PER_VIEW)
        magnitudes = [random.uniform(*MAGNITUDES.get(operation, (0, 0))) for operation in operations]
        cutout = np.array([random.uniform(0, Augmentation.cutout), random.random(), random.random()])
        return [
            self.weak(image),
            self.weak(distort(image, np.array(operations), np.array(magnitudes), cutout)),
        ]


@contextmanager
def _authors_steps(task: Task) -> Iterator[Step]:
    """A loader of four workers for each set. They never restart at an epoch's end, which favours them."""
    device, splits, batch_size = task.view_format.device, task.splits, task.size.batch_size
    loaders = [
        DataLoader(
            AuthorsImages(images, task.size.image_size),
            batch_size,
            sampler=RandomSampler(images, num_samples=ENDLESS),
            num_workers=min(AUTHORS_WORKERS, usable_cores()),
            pin_memory=device.type == "cuda",
        )
        for images in (splits.source, splits.labeled_target, splits.unlabeled)
    ]
    batches = [iter(loader) for loader in loaders]
    yield lambda: [tensor.to(device, non_blocking=True) for parts in batches for tensor in next(parts)]
    batches.clear()


@contextmanager
def _feed(task: Task, way: str) -> Iterator[Feed]:
    backend = open_backend(
        way.removesuffix("_paged"),
        task.splits,
        task.view_format,
        workers=usable_cores(),
        cache_dir=task.cache_dir,
        reserved_bytes=2**60 if way == "cache_paged" else 0,
    )
    with backend.feed(task.planner, 0, ENDLESS, PAPER_VIEWS) as feed:
        yield feed


@contextmanager
def _backend_steps(task: Task, way: str) -> Iterator[Step]:
    with _feed(task, way) as feed:

        def step() -> None:
            feed.load()
            feed.render()

        yield step


@contextmanager
def open_steps(task: Task, way: str) -> Iterator[Step]:
    """A function that puts one step's views on the device. What was prefetched is already used up."""
    with _authors_steps(task) if way == "authors" else _backend_steps(task, way) as step:
        for _ in range(2 * AUTHORS_WORKERS):
            step()
        yield step


def skip_reason(way: str, device: torch.device) -> str | None:
    if way == "dali" and not has_dali():
        return "DALI is not installed"
    if way == "cache_paged" and device.type != "cuda":
        return "on a CPU the cache is always paged"
    return None


def _seconds_per_call(step: Step, device: torch.device, seconds: float) -> float:
    started, calls = clock(device), 0
    # Whole rounds, as the authors' workers deliver four batches at a time.
    while calls == 0 or time.perf_counter() - started < seconds:
        for _ in range(AUTHORS_WORKERS):
            step()
        calls += AUTHORS_WORKERS
    return (clock(device) - started) / calls


def _render_milliseconds(task: Task, steps: int = 50) -> float:
    """The GPU's own time for the cache's kernels, replayed from a graph on each step's draws."""
    with _feed(task, "cache") as feed:
        feed.render()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            feed.render()
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(steps)]
        for start, end in marks:
            feed.load()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return float(np.median([start.elapsed_time(end) for start, end in marks]))


def measure(device: torch.device, toy: bool) -> dict[str, Any]:
    size = TOY if toy else PAPER
    with tempfile.TemporaryDirectory() as folder:
        task = make_task(Path(folder), device, size)
        started = time.perf_counter()
        images = len(Store(Decoder(task.splits), size.image_size, task.cache_dir))
        report: dict[str, Any] = {
            "size": size._asdict(),
            "cores": usable_cores(),
            "views_per_step": task.views_per_step,
            "images_checked_and_cached_per_second": images / (time.perf_counter() - started),
            "views_per_second": {},
            "skipped": {},
        }
        plans = map(task.planner.plan, range(ENDLESS))
        report["plan_milliseconds"] = 1e3 * _seconds_per_call(plans.__next__, device, size.seconds / 10)
        for way in WAYS:
            if reason := skip_reason(way, device):
                report["skipped"][way] = reason
                continue
            with open_steps(task, way) as step:
                seconds = _seconds_per_call(step, device, size.seconds)
            report["views_per_second"][way] = task.views_per_step / seconds
        if device.type == "cuda":
            report["cache_render_milliseconds"] = _render_milliseconds(task)
    return report


if __name__ == "__main__":
    print(
        json.dumps(measure(torch.device("cuda" if torch.cuda.is_available() else "cpu"), toy=False), indent=2)
    )
