"""The ranks of a job, as the launchers describe them in the environment."""

import os
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import RuntimeConfig
from fastecb.engine.distributed.gpus import check_gpu
from fastecb.engine.distributed.process_groups import Groups, process_groups
from fastecb.engine.distributed.watchdog import Watchdog

# The later versions of torch warn of the earlier name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class RankLost(InputError):
    """Another rank died or fell silent."""


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def _needing_all_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_capturing():  # which contacts no rank
            raise
        raise _rank_lost(error) from error


def _rank_lost(error: RuntimeError) -> RankLost:
    return RankLost(f"Lost contact with another rank: {str(error).splitlines()[0]}")


def _reset(reference: weakref.ref[torch.cuda.CUDAGraph]) -> None:
    if (graph := reference()) is not None:
        graph.reset()


@dataclass
class _BatchNormPeers:
    size: int
    groups: Groups

    def sum_(self, tensor: torch.Tensor) -> None:
        with _needing_all_ranks():
            dist.all_reduce(tensor, group=self.groups.batch_norm)


@dataclass
class World:
    """A world that is not `distributed` is one process, and its collectives do nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1
    distributed: bool = False
    groups: Groups = field(default_factory=Groups)
    watchdog: Watchdog | None = None
    # What must be undone before the process groups go.
    on_leaving: ExitStack = field(default_factory=ExitStack)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def peers(self) -> "World | _BatchNormPeers":
        """What batch norm takes its statistics over."""
        return self if self.groups.batch_norm is None else _BatchNormPeers(self.size, self.groups)

    def watched(self, graph: torch.cuda.CUDAGraph) -> Callable[[], None]:
        """What replays `graph`, whose collectives then time out. It is reset when the world is left."""
        if (watchdog := self.watchdog) is None:
            return graph.replay
        # NCCL does not close a communicator while a graph holds one of its calls.
        self.on_leaving.callback(_reset, weakref.ref(graph))

        def replay() -> None:
            with watchdog.watching():
                graph.replay()

        return replay

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """Every rank's rows in the order of the ranks, which must have equally many. No gradient passes."""
        if not self.distributed:
            return rows
        gathered = rows.new_empty((self.size * len(rows), *rows.shape[1:]))
        with _needing_all_ranks():
            _all_gather(gathered, rows.contiguous())
        return gathered

    def sum_(self, tensor: torch.Tensor) -> None:
        if self.distributed:
            with _needing_all_ranks():
                dist.all_reduce(tensor)

    def start_mean(self, tensor: torch.Tensor) -> Callable[[], None]:
        """Begin averaging `tensor` over the ranks in place, and return what waits for it."""
        if tensor.is_cuda:
            work = dist.all_reduce(tensor, dist.ReduceOp.AVG, async_op=True)
        else:
            work = dist.all_reduce(tensor.div_(self.size), async_op=True)

        def wait() -> None:
            with _needing_all_ranks():
                work.wait()

        return wait

    def any(self, flag: bool) -> bool:
        if not self.distributed:
            return flag
        votes = torch.tensor(int(flag))
        with _needing_all_ranks():
            dist.all_reduce(votes, group=self.groups.host)
        return bool(votes)

    def barrier(self) -> None:
        if self.distributed:
            with _needing_all_ranks():
                dist.barrier(self.groups.setup)

    def from_first[Result](self, action: Callable[[], Result]) -> Result:
        """Run `action` on rank 0 alone. Every rank gets its result, or its `InputError`."""
        if not self.distributed:
            return action()
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome[0] = action()
            except InputError as error:
                outcome[0] = error
        with _needing_all_ranks():
            dist.broadcast_object_list(outcome, group=self.groups.setup)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def check_batch(self, batch_size: int) -> None:
        if batch_size % self.size:
            below = batch_size // self.size * self.size
            sizes = " or ".join(str(size) for size in (below, below + self.size) if size)
            ranks = ", ".join(str(count) for count in range(1, batch_size + 1) if batch_size % count == 0)
            raise InputError(
                f"schedule.batch_size={batch_size} does not divide among {self.size} ranks. "
                f"Use a batch of {sizes}, or one of these numbers of ranks: {ranks}."
            )


def choose_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise InputError(f"This process needs GPU {index}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    check_gpu(index)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _mark(device: torch.device) -> Callable[[], bool]:
    event = torch.cuda.Event()
    event.record()

    def is_past() -> bool:
        torch.cuda.set_device(device)  # or the watchdog's thread would open GPU 0
        return event.query()

    return is_past


def _is_a_collectives(error: RuntimeError) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__") == dist.distributed_c10d.__name__


@contextmanager
def join_world(runtime: RuntimeConfig) -> Iterator[World]:
    device = choose_device(runtime.device)
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 and not runtime.force_distributed:
        yield World(device)
        return
    with ExitStack() as stack:
        watchdog = None
        if device.type == "cuda":
            watchdog = stack.enter_context(
                Watchdog(partial(_mark, device), runtime.timeout_seconds).running()
            )
        groups = stack.enter_context(process_groups(runtime, device, size))
        try:
            yield World(
                device, dist.get_rank(), size, True, groups, watchdog, stack.enter_context(ExitStack())
            )
        except RuntimeError as error:
            if _is_a_collectives(error):  # one that DeepSpeed called
                raise _rank_lost(error) from error
            raise
