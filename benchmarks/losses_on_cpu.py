"""Our losses' time on CPU tensors over that of the eager lines: python -m benchmarks.losses_on_cpu"""

import statistics
import time
from collections.abc import Callable

import torch
from tabulate import tabulate

from benchmarks.loss_cases import PAIRS, Case, make_step

SIZES = ((32, 31), (64, 126), (1024, 1000))
ROUNDS, ROUND_SECONDS = 41, 0.004


def _seconds(step: Callable[[], object], calls: int) -> float:
    start = time.thread_time()
    for _ in range(calls):
        step()
    return (time.thread_time() - start) / calls


def ratio(case: Case) -> float:
    """Forward plus backward: the median over rounds in which the two take turns."""
    ours, eager = (make_step(case, contender, case.inputs("cpu")) for contender in ("fastecb", "eager"))
    ours(), eager()
    calls = max(int(ROUND_SECONDS / _seconds(eager, 3)), 1)
    return statistics.median(_seconds(ours, calls) / _seconds(eager, calls) for _ in range(ROUNDS))


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = [[loss, *(ratio(Case(loss, *size)) for size in SIZES)] for loss in PAIRS]
    print(tabulate(rows, ["Loss", *(f"{n} x {c}" for n, c in SIZES)], "github", floatfmt=".2f"))
