"""A pass over a set of images, with each image counted once whatever the ranks and the batch."""

from collections.abc import Callable

import torch

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.distributed.world import World

BATCH_SIZE = 64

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
