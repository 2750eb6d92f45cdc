"""The share of a loss's host time that the launcher saves by starting a known binary directly.

That uses Triton's private interfaces, so it must save a fifth. `python -m benchmarks.host_time` prints
the shares. Without a GPU the driver is stubbed.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import stub_driver
from benchmarks.loss_cases import EAGER, Case, make_step
from fastecb import kernels
from fastecb.kernels import launch

ROUNDS, CALLS = 41, 100


def _cpu_seconds(work: Callable[[], object], *, direct: bool) -> float:
    """Of the process, since a GPU's backward runs on a thread of autograd's."""
    with patch.object(launch, "_direct", direct):
        work()
        start = time.process_time()
        for _ in range(CALLS):
            work()
        return time.process_time() - start


def _saved_share(work: Callable[[], object]) -> float:
    ratios = [_cpu_seconds(work, direct=True) / _cpu_seconds(work, direct=False) for _ in range(ROUNDS)]
    return round(1 - statistics.median(ratios), 3)


def measure(device: torch.device) -> dict[str, Any]:
    shares = {}
    for loss in EAGER:
        case = Case(loss, 32, 126)
        inputs = case.inputs(device)
        shares[loss] = {
            "forward": _saved_share(partial(getattr(kernels, loss), *inputs)),
            "with_backward": _saved_share(make_step(case, "fastecb", inputs)),
        }
    return {"driver": "real" if device.type == "cuda" else "stubbed", "saved_share": shares}


def main() -> None:
    torch.set_num_threads(1)
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        if not on_gpu:
            stub_driver.install(Path(scratch))
        print(json.dumps(measure(torch.device("cuda" if on_gpu else "cpu")), indent=1))


if __name__ == "__main__":
    main()
