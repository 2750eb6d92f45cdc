"""Refuses a method that keeps something from step to step where no checkpoint would find it."""

import sys
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.execution.declarations import BASE_MODULES
from fastecb.engine.execution.learner import Learner
from fastecb.engine.methods.base import Method

# A script's globals may hold its whole data set, so only the start and the top of a value are read.
DEEPEST, DEEPEST_IN_GLOBALS, MOST_ITEMS, MOST_ELEMENTS = 8, 2, 256, 2**20
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@contextmanager
def refusing_hidden_state(learner: Learner) -> Iterator[None]:
    """Around a step or a hook. It sees the method's attributes, its classes' and their files' globals."""
    before = _marks(learner)
    yield
    after = _marks(learner)
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        raise InputError(
            f"{type(learner.method).__name__} changes {', '.join(changed)}, which would be lost on resume. "
            "Declare tensors in `state` and write to them in place, an averaged network in `extra_branches` "
            "and a learning one in `extra_modules`. For a counter use `step.number`."
        )


def _marks(learner: Learner) -> dict[str, object]:
    method = learner.method
    places: dict[str, object] = {f"self.{name}": value for name, value in vars(method).items()}
    marks: dict[str, object] = {}
    for owner in set(type(method).__mro__) - set(Method.__mro__):
        places |= {f"{owner.__name__}.{name}": value for name, value in _own(owner).items()}
        for name, value in _own(sys.modules.get(owner.__module__)).items():
            marks[name] = _mark(value, DEEPEST_IN_GLOBALS)
    marks |= {name: _mark(value, DEEPEST) for name, value in places.items()}
    marks |= {f"step.{name}": True for name in vars(learner.networks)}
    # What is saved may change, but only in place: a graph would go on reading the old tensor.
    marks |= {f"step.state[{name!r}]": id(tensor) for name, tensor in learner.networks.state.items()}
    for name, module in learner.modules.items():
        if name not in BASE_MODULES and name.removesuffix("_head") not in learner.copies:
            saved = module.state_dict()
            for path, part in module.named_modules(prefix=name):
                marks |= {f"{path}.{key}": _mark(value, DEEPEST) for key, value in _own(part).items()}
            for key, buffer in module.named_buffers():
                marks[f"{name}.{key}"] = buffer.data_ptr() if key in saved else _mark(buffer, 1)
    return marks


def _own(owner: object) -> dict[str, object]:
    """Its attributes, less Python's and PyTorch's."""
    found = getattr(owner, "__dict__", {}).items()
    return {name: value for name, value in found if name[:2] != "__" and name not in _MODULE_INTERNALS}


def _mark(value: Any, depth: int) -> object:
    """Something that differs once `value` has changed."""
    if isinstance(value, torch.Tensor) and not (value.is_meta or value.is_sparse or value.is_inference()):
        raw = value.detach().reshape(-1)[:MOST_ELEMENTS].cpu().contiguous().view(torch.uint8)
        return id(value), value._version, _mark(raw.numpy(), 1)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.flat[: 8 * MOST_ELEMENTS].tobytes())
    if isinstance(value, np.random.Generator):
        return str(value.bit_generator.state)
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value)
    if not depth or isinstance(value, type | ModuleType | FunctionType | torch.Tensor):
        return id(value)
    if isinstance(value, nn.Module):
        value = dict(value.named_parameters()) | dict(value.named_buffers()) | _own(value)
    if isinstance(value, dict):
        return len(value), [(key, _mark(value[key], depth - 1)) for key in islice(value, MOST_ITEMS)]
    if isinstance(value, list | tuple | set | deque):
        return len(value), [_mark(item, depth - 1) for item in islice(value, MOST_ITEMS)]
    # A library's own objects, such as a logger, keep caches that are no business of a checkpoint's.
    is_library = type(value).__module__.partition(".")[0] in ("logging", "triton", "typing", "builtins")
    return id(value) if is_library else _mark(getattr(value, "__dict__", id(value)), depth - 1)
