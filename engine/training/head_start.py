"""A warm-up with a head start: the teacher's reading, its lesson, and the images that each step draws."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.splits import SETS, ImageSet, Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.survey import cache_folder
from fastecb.data_pipeline.plan import Planner
from fastecb.engine.evaluation.scoring import read_all
from fastecb.engine.execution.feeding import make_planner
from fastecb.engine.execution.learner import Learner
from fastecb.engine.methods.head_start import BATCHES_PER_STEP
from fastecb.engine.models.blueprint import Blueprint
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.checkpoints import Progress
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.storage import DamagedFile, Tensors, read_tensors, within, write_tensors
from fastecb.engine.runs.task import as_path
from fastecb.engine.teacher.features import FeatureCache
from fastecb.engine.teacher.labeling import label_target
from fastecb.engine.teacher.probe import Labeled
from fastecb.engine.teacher.variants import Task

# Images per rank between writes to the cache, which is the most that a kill loses.
READ_AT_ONCE = 512
SOURCE_SHARE = 0.2
# Of the target's share. A shot is drawn more often than an unlabelled image, but a few must not fill it.
SHOT_WEIGHT, MOST_SHOTS_SHARE = 4.0, 0.5


def pooled(splits: Splits) -> ImageSet:
    """In the order of a lesson's rows. The labels are placeholders, as a step reads the lesson's."""
    paths = tuple(path for name in SETS for path in getattr(splits, name).paths)
    return ImageSet(paths, np.zeros(len(paths), np.int64))


def cache_of(learner: Learner) -> FeatureCache:
    config = learner.config
    reading = asdict(Blueprint.of("vit", config.model, config.data.image_size)) | {
        "image_size": config.data.image_size,
        "bit_depth": config.data.bit_depth,
        "precision": learner.precision,
    }
    weights = within(learner.state(momentum=False), "vit.")
    return FeatureCache(cache_folder(as_path(config.data.cache_dir)), weights, reading)


def read_features(learner: Learner, backend: Backend, images: ImageSet, observer: Observer) -> torch.Tensor:
    """The ViT's, on the CPU of every rank. The ranks share out those that no run has cached."""
    world = learner.world
    digests, firsts, places = np.unique(
        backend.splits.digests(images), return_index=True, return_inverse=True
    )
    cache = cache_of(learner)
    dtype = learner.networks.progress.dtype
    features, found = world.from_first(lambda: cache.recall(digests, learner.sizes.features, dtype))
    missing, size = np.flatnonzero(~found), READ_AT_ONCE * world.size
    parts = [missing[start : start + size] for start in range(0, len(missing), size)]
    observer.note(f"The teacher reads {len(missing)} images, and has {found.sum()} from the cache.")

    def read(views: torch.Tensor) -> torch.Tensor:
        # A CPU is quicker on a few at a time, whose activations stay in its caches.
        at_once = len(views) if views.is_cuda else 16 * torch.get_num_threads()
        return torch.cat([learner.networks.vit(some) for some in views.split(at_once)])

    for rows in observer.track(parts, "The teacher reads", len(parts)):
        with learner.evaluating():
            features[rows] = read_all(read, backend, images.take(firsts[rows]), world).cpu()
        if world.is_first:
            cache.remember(digests[rows], features[rows])
    if not features.isfinite().all():
        raise InputError("model.vit gives features that are NaN or infinite: check its weights.")
    return features[places]


def teachers_task(features: torch.Tensor, splits: Splits) -> Task:
    """`features` are of the pooled images."""
    source, shots, unlabeled = features.split([len(getattr(splits, name)) for name in SETS])
    labels = [torch.tensor(s.labels, device=features.device) for s in (splits.source, splits.labeled_target)]
    return Task.of(Labeled(source, labels[0]), Labeled(shots, labels[1]), unlabeled, len(splits.classes))


def _lesson(features: torch.Tensor, learner: Learner, splits: Splits) -> tuple[Tensors, dict[str, Any]]:
    task = teachers_task(features.to(learner.world.device), splits)
    found = label_target(task, learner.config.schedule.head_start_variant)
    given = F.one_hot(torch.cat([task.source.labels, task.shots.labels]), task.classes).to(features.dtype)
    labels = torch.cat([given, F.normalize(found.probabilities.square(), 1)])
    record = {"variant": found.variant, "agreements": found.agreements, "far": int(found.is_far.sum())}
    return {"labels": labels.cpu(), "is_far": found.is_far.cpu()}, record


class HeadStart:
    """Puts its lesson into the learner. A resumed run takes the one that it began with."""

    def __init__(
        self, learner: Learner, backend: Backend, folder: RunFolder, progress: Progress, observer: Observer
    ) -> None:
        self._learner, self._splits = learner, backend.splits
        world, stored = learner.world, {}

        def recall() -> Tensors:
            with suppress(DamagedFile, FileNotFoundError):
                return read_tensors(folder.teacher_file)[0]
            return {}

        if not (progress.step and (stored := world.from_first(recall))):
            features = read_features(learner, backend, pooled(self._splits), observer)
            stored, progress.head_start = world.from_first(lambda: _lesson(features, learner, self._splits))
            stored["features"] = features
            world.from_first(lambda: write_tensors(folder.teacher_file, stored, progress.head_start))
            observer.note(
                f"The teacher is {progress.head_start['variant']}, and leaves out "
                f"{progress.head_start['far']} images that are far from every class."
            )
        assert learner.lesson is not None
        for name, table in learner.lesson._asdict().items():
            table.copy_(stored[name])
        self._is_taught = ~stored["is_far"].numpy()

    def planner(self, step: int) -> Planner:
        """For the stage that this step of the warm-up is in."""
        config, world = self._learner.config, self._learner.world
        weights = {"pooled": self._weights(taught=step >= config.schedule.warmup_steps)}
        return make_planner(
            config, self._splits, world, BATCHES_PER_STEP,
            stream=0, unlabeled=False, pooled=True, weights=weights, rationed=True,
        )  # fmt: skip

    def _weights(self, *, taught: bool) -> np.ndarray:
        source, shots = len(self._splits.source), len(self._splits.labeled_target)
        shares = [0.5, 0.5, 0.0]
        if taught:
            others = int(self._is_taught.sum())
            most = max(MOST_SHOTS_SHARE, shots / (shots + others))
            of_shots = min(SHOT_WEIGHT * shots / (SHOT_WEIGHT * shots + others), most)
            shares = [SOURCE_SHARE, (1 - SOURCE_SHARE) * of_shots, (1 - SOURCE_SHARE) * (1 - of_shots)]
        sets = (np.ones(source), np.ones(shots), self._is_taught)
        return np.concatenate(
            [share * drawn / max(drawn.sum(), 1) for share, drawn in zip(shares, sets, strict=True)]
        )
