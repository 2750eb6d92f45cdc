"""Makes the process groups of one run, and removes them however it ends, so that another can follow."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import RuntimeConfig

# Downloads and cache builds take as long as they take; a rank that dies is noticed at once regardless.
SETUP_TIMEOUT = timedelta(hours=24)
IMPLICIT_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"

_stores: dict[tuple[str | None, ...], tuple[dist.Store, int, Iterator[int]]] = {}


@dataclass
class Groups:
    """Those beside the default group, which carries the gradients, DeepSpeed's too."""

    # Gloo, so that the hosts can agree on something without waiting for their GPUs.
    host: Any = None
    setup: Any = None
    # So that batch norm's tiny sums do not queue behind buckets of gradients.
    batch_norm: Any = None


def nccl_orders_groups() -> bool:
    """Two communicators can deadlock unless their calls have one total order.

    From 2.26, NCCL can take it from the order in which the host makes them, which is the same on every rank.
    """
    return os.environ.setdefault(IMPLICIT_ORDER, "1") == "1" and torch.cuda.nccl.version() >= (2, 26)


def _meeting_place(size: int, timeout: timedelta) -> tuple[dist.Store, int]:
    """A store with no keys of an earlier run, and this process's rank.

    The server stays up between runs, or a quick rank could reach the old one just before it closed.
    """
    if size == 1:
        return dist.HashStore(), 0
    job = tuple(map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")))
    if job not in _stores:
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        _stores[job] = store, rank, itertools.count()
    store, rank, runs = _stores[job]
    store.set_timeout(timeout)
    return dist.PrefixStore(f"fastecb-{next(runs)}", store), rank


def _create(groups: Groups, runtime: RuntimeConfig, device: torch.device, size: int) -> None:
    timeout, on_gpu = timedelta(seconds=runtime.timeout_seconds), device.type == "cuda"
    apart = runtime.batch_norm == "global" and (not on_gpu or nccl_orders_groups())
    store, rank = _meeting_place(size, timeout)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", timeout=timeout, store=store, rank=rank, world_size=size
    )
    groups.host = dist.new_group(backend="gloo", timeout=timeout)
    groups.setup = dist.new_group(backend="gloo", timeout=SETUP_TIMEOUT)
    groups.batch_norm = dist.new_group(timeout=timeout) if apart else None
    # NCCL connects at a group's first call, which must not fall within a capture or another's collective.
    for group in (None, groups.batch_norm):
        dist.all_reduce(torch.zeros(1, device=device), group=group)


@contextmanager
def process_groups(runtime: RuntimeConfig, device: torch.device, size: int) -> Iterator[Groups]:
    if dist.is_initialized():
        raise InputError("fastecb makes its own process group: call destroy_process_group() before training")
    groups = Groups()
    try:
        try:
            _create(groups, runtime, device, size)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"Could not join the other ranks: {str(error).splitlines()[0]}") from error
        yield groups
        dist.destroy_process_group()
    finally:
        if dist.is_initialized():  # an orderly end would wait for ranks which may be gone
            dist.distributed_c10d._abort_process_group()
        # Gloo closes its sockets with the last reference, which tells any rank that still waits for this one.
        groups.host = groups.setup = groups.batch_norm = None
