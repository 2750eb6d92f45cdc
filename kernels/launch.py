"""The one door through which every Triton kernel is started."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import triton.language as tl


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


class CompileError(RuntimeError):
    """Triton could not compile a kernel, build its launcher or driver module, or load it on this GPU."""


# Triton raises any type from these, assertions and a C compiler's exit included, so the place tells.
_COMPILER_MODULES = ("triton.compiler", "triton.runtime.build", "triton.runtime.driver", "triton.knobs")

_recordings: list[list[Launch]] = []
_enabled = True
_plain = False


def uses_kernels(tensor: torch.Tensor) -> bool:
    """CPU tensors take the plain references, unless Triton's interpreter is on."""
    return _enabled and not _plain and (not tensor.is_cpu or os.environ.get("TRITON_INTERPRET") == "1")


def disable_kernels() -> None:
    """From now on every tensor takes the plain references: for a machine where Triton cannot compile."""
    global _enabled
    _enabled = False


@contextmanager
def plain_references() -> Iterator[None]:
    """Inside the block every tensor takes the plain references, on every thread: autograd has its own."""
    global _plain
    before, _plain = _plain, True
    try:
        yield
    finally:
        _plain = before


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a kernel computes on inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def triton_accumulator(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of the tensor that comes first. On the meta device, only record it."""
    for recording in _recordings:
        recording.append(Launch(kernel, grid, args, options))
    first = args[0][0] if isinstance(args[0], tuple) else args[0]
    if first.is_meta:
        return
    on_gpu = first.is_cuda and not torch.compiler.is_compiling()
    if on_gpu:  # Triton 3.10 would stop fusing products with sums, and 3.9 warns of that.
        options = {"enable_fp_fusion": True} | options
    try:
        with torch.cuda.device(first.device) if on_gpu else nullcontext():
            kernel[grid](*args, **options)
    except Exception as error:
        if not _is_the_compilers(error):
            raise
        raise CompileError(f"Triton cannot compile {kernel.fn.__name__}: {_first_cause(error)}") from error


def _is_the_compilers(error: Exception) -> bool:
    # Triton's driver gives a full GPU no type of its own.
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_COMPILER_MODULES) for module in modules)


def _first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    # A CompilationError prints the kernel's source before its message.
    message = getattr(error, "error_message", None) or error
    return " ".join(f"{type(error).__name__}: {message}".split())


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect the launches made inside the block, to count them or to compile them for another GPU."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
