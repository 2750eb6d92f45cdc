"""Lets the last program of a launch finish a reduction, in a fixed order and with no second launch.

Programs count themselves on a counter in memory, and the last one sets it back to zero. Launches that
may overlap must not share a counter.
"""

from collections.abc import Iterator
from contextlib import suppress

import torch
import triton
import triton.language as tl
from torch import Tensor

_RESERVED_FOR_GRAPHS = 4096
_COUNTER_SPACING = 4  # 16 bytes: Triton would compile again for another alignment

_stream_counters: dict[tuple[int, int], Tensor] = {}
_reserves: dict[int, tuple[Tensor, Iterator[int]]] = {}


def _current_stream(device: int) -> tuple[int, int]:
    return device, torch.cuda.current_stream(device).cuda_stream


def counter_for(tensor: Tensor) -> Tensor:
    """A counter for one launch on the current stream: zero when it starts, and its alone while it runs."""
    if tensor.is_cuda:
        device = tensor.get_device()
        if torch.cuda.is_current_stream_capturing():
            # A graph may be replayed on any stream and beside any other, so it keeps its counter for good.
            with suppress(KeyError, StopIteration):
                reserve, unused = _reserves[device]
                return reserve[next(unused)]
        elif (counter := _stream_counters.get(_current_stream(device))) is not None:
            return counter
    if tensor.is_meta:
        return tensor.new_empty((), dtype=torch.int32)  # so that launches counted there are a warm GPU's
    return tensor.new_zeros((), dtype=torch.int32)


def keep_counters(tensor: Tensor) -> None:
    """Set lasting counters aside for `tensor`'s stream and device. Until then, each launch zeroes its own."""
    if not tensor.is_cuda:
        return
    device = tensor.get_device()
    key = _current_stream(device)
    if key in _stream_counters or torch.cuda.is_current_stream_capturing():
        return
    _stream_counters[key] = tensor.new_zeros((), dtype=torch.int32)
    if device not in _reserves:
        reserve = tensor.new_zeros((_RESERVED_FOR_GRAPHS, _COUNTER_SPACING), dtype=torch.int32)[:, 0]
        # setdefault, since a reserve that another thread has just handed out must stay alive.
        _reserves.setdefault(device, (reserve, iter(range(_RESERVED_FOR_GRAPHS))))


@triton.jit
def is_last_program(counter: tl.tensor) -> tl.tensor:
    """True in one program, which may then read (with `volatile`) all that the others stored before."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == tl.num_programs(0) * tl.num_programs(1) - 1
    tl.store(counter, 0, is_last)
    return is_last
