"""What can be known of a loss with no GPU: its launches, what it saves and what its kernels use."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.loss_cases import Case, make_step
from benchmarks.resources import compile_launches
from fastecb.kernels.launch import record_launches


class OperatorLog(TorchDispatchMode):
    """Lists the PyTorch operators that do work. On a GPU each is at least one launch."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not func.is_view and "empty" not in name and name != "_unsafe_view":
            self.names.append(name)
        return func(*args, **(kwargs or {}))


class PeakMemory(TorchDispatchMode):
    """The most bytes that the operators' new tensors hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if not func.is_view:
            made = results if isinstance(results, tuple | list) else [results]
            self._live |= {tensor.untyped_storage() for tensor in made if isinstance(tensor, Tensor)}
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return results


def count_on_meta(case: Case, contender: str) -> dict[str, int]:
    """Launches of a forward and backward, autograd's seed included, and bytes beyond the inputs."""
    inputs = case.inputs("meta")
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage
        return tensor

    with record_launches() as launches, OperatorLog() as operators, PeakMemory() as memory:
        make_step(case, contender, inputs)()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        make_step(case, contender, inputs)()
    given = {id(value.untyped_storage()) for value in inputs if isinstance(value, Tensor)}
    saved = sum(storage.nbytes() for key, storage in storages.items() if key not in given)
    return {
        "launches": len(launches) + len(operators.names),
        "saved_bytes": saved,
        "counted_peak_bytes": memory.peak,
    }


def kernel_resources(case: Case, target: int = 90) -> dict[str, int]:
    """The most that any of our kernels for `case` uses on `sm_<target>`."""
    with record_launches() as launches:
        make_step(case, "fastecb", case.inputs("meta"))()
    resources = compile_launches(launches, [target])
    fields = "registers", "spill_bytes", "shared_bytes"
    return {field: max(getattr(kernel, field) for kernel in resources) for field in fields}
