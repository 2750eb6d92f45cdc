"""Passes over a set of images, with each image counted once whatever the ranks and the batch."""

from collections.abc import Callable, Mapping

import torch

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Phase
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.methods.step import Branch

BATCH_SIZE = 64

Scores = dict[str, float | None]
Reader = Callable[[torch.Tensor], torch.Tensor]


@torch.no_grad()
def read_all(read: Reader, backend: Backend, images: ImageSet, world: World) -> torch.Tensor:
    """What `read` gives for each image's plain view, in order, on every rank. There must be an image."""
    # Equal shares, the last of which overlap, since a gather takes no others.
    share = -(-len(images) // world.size)
    starts = [min(rank * share, len(images) - share) for rank in range(world.size)]
    rows, failure = range(starts[world.rank], starts[world.rank] + share), None
    try:
        own = torch.cat([read(views) for views in backend.evaluation(images, rows, BATCH_SIZE)])
    except InputError as error:
        failure = error
    if world.any(failure is not None):
        raise failure or InputError("Another rank could not read an image.")
    whole = own.new_empty((len(images), *own.shape[1:]))
    for start, part in zip(starts, world.gather(own).split(share), strict=True):
        whole[start : start + share] = part
    return whole


def judge(
    branches: Mapping[str, Reader | Branch],
    backend: Backend,
    images: ImageSet,
    world: World,
    thresholds: Mapping[str, float] | None = None,
) -> dict[str, torch.Tensor]:
    """For each branch, a row for each image: whether it is right, and whether it reaches its threshold."""

    def classify(views: torch.Tensor) -> torch.Tensor:
        columns = []
        for name, branch in branches.items():
            confidence, predicted = branch(views).softmax(1).max(1)
            columns.append(torch.stack([predicted, confidence >= (thresholds or {}).get(name, 0)], 1))
        return torch.stack(columns, 1)

    assert images.labels is not None
    predicted, kept = read_all(classify, backend, images, world).cpu().unbind(2)
    right = predicted == torch.from_numpy(images.labels)[:, None]
    return dict(zip(branches, torch.stack([right, kept.bool()], 2).unbind(1), strict=True))


def score(
    branches: Mapping[str, Reader | Branch],
    backend: Backend,
    images: ImageSet,
    world: World,
    thresholds: Mapping[str, float] | None = None,
) -> Scores:
    """Each branch's top-1 accuracy in per cent, or None with no images.

    For those in `thresholds`, also `<branch>_pseudo_labels`: its accuracy on the images that it would teach.
    """
    if not len(images) or images.labels is None:
        return dict.fromkeys(branches)
    scores: Scores = {}
    for name, rows in judge(branches, backend, images, world, thresholds).items():
        right, kept = rows.unbind(1)
        scores[name] = 100 * int(right.sum()) / len(images)
        if name in (thresholds or {}) and kept.any():
            scores[f"{name}_pseudo_labels"] = 100 * int(right[kept].sum()) / int(kept.sum())
    return scores


def scored_branches(learner: Learner, deployed: str, phase: Phase = "adapt") -> dict[str, Branch]:
    """`cnn` is the branch that would be delivered. In a head start the ViT reads no image twice."""
    is_frozen = phase == "warmup" and learner.config.schedule.head_start_steps
    has_vit = "vit" in learner.branches and learner.method.uses_vit and not is_frozen
    return {"cnn": learner.delivered(deployed)} | ({"vit": learner.branches["vit"]} if has_vit else {})
