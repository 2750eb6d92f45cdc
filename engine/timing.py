"""The one way in which work is timed. A GPU runs behind the host, so the clock waits for it."""

from collections.abc import Callable
from time import perf_counter

import torch


def clock(device: torch.device) -> float:
    """Seconds, read once the device is idle."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()


def seconds(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The mean time of `calls` calls in a row, from an idle device until it is idle again."""
    start = clock(device)
    for _ in range(calls):
        work()
    return (clock(device) - start) / calls


def best_seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The quickest of several calls, since the first are slow while memory is claimed."""
    return min(seconds(work, device) for _ in range(repeats))
