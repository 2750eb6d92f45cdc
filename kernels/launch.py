"""The one door through which every Triton kernel is started."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


class CompileError(RuntimeError):
    """Triton could not compile a kernel, build its launcher or driver module, or load it on this card."""


# Triton raises any type from these, assertions and a C compiler's exit included, so the place tells.
_COMPILER_MODULES = ("triton.compiler", "triton.runtime.build", "triton.runtime.driver", "triton.knobs")

_recordings: list[list[Launch]] = []
_enabled = True
_plain = False

# Starting a known binary directly uses Triton's private interfaces, so any other version is asked each time.
_TESTED_TRITON = ("3.8.",)
_direct = triton.__version__.startswith(_TESTED_TRITON)

# What Triton chose for each kind of call: the binary, and the arguments that follow the positional ones.
_binaries: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...]]] = {}
_MAX_BINARIES = 4096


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
    """Run `kernel` on the device of its first argument, a tensor. On the meta device, only record it."""
    for recording in _recordings:
        recording.append(Launch(kernel, grid, args, options))
    first = args[0]
    if first.is_cuda and not torch.compiler.is_compiling():
        device = first.get_device()
        if device == torch.cuda.current_device():
            _run_on_gpu(kernel, grid, args, options, device)
        else:
            with torch.cuda.device(device):
                _run_on_gpu(kernel, grid, args, options, device)
    elif not first.is_meta:
        _ask_triton(kernel, grid, args, options)


def _ask_triton(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Triton's public way to launch, which compiles at the first call of a kind. Returns the binary."""
    try:
        return kernel[grid](*args, **options)
    except Exception as error:
        if not _is_the_compilers(error):
            raise
        raise CompileError(f"Triton cannot compile {kernel.fn.__name__}: {_first_cause(error)}") from error


def _is_the_compilers(error: Exception) -> bool:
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


def _run_on_gpu(
    kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any], device: int
) -> None:
    """Triton takes longer to pick a binary than a small kernel takes to run, so ask it only once."""
    if not _direct:
        _ask_triton(kernel, grid, args, options)
        return
    traits: list[Any] = [kernel.fn, *options.items()]
    values = []
    for arg in args:
        kind = type(arg)
        if kind is float:
            traits.append(float)
        elif kind is not int and isinstance(arg, torch.Tensor):
            address = arg.data_ptr()
            traits.append((arg.dtype, address % 16, arg.get_device()))
            arg = address
        else:
            traits.append(arg)
        values.append(arg)
    key = tuple(traits)
    known = _binaries.get(key)
    if known is None:
        _remember(key, kernel, _ask_triton(kernel, grid, args, options), args, options)
        return
    binary, constants = known
    x, y, z = (*grid, 1, 1)[:3]
    stream = triton.runtime.driver.active.get_current_stream(device)
    binary.run(
        x, y, z, stream, binary.function, binary.packed_metadata, None, None, None, *values, *constants
    )


def _remember(
    key: tuple[Any, ...], kernel: Any, binary: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Keep `binary` if `key` tells all that it was specialised on, and holds no tensor."""
    if not isinstance(kernel, triton.JITFunction):
        return
    positional, named = kernel.params[: len(args)], kernel.params[len(args) :]
    for parameter, arg in zip(positional, args, strict=True):
        if isinstance(arg, tuple) or (parameter.is_constexpr and isinstance(arg, float)):
            return
    constants = tuple(options.get(parameter.name, parameter.default) for parameter in named)
    if any(isinstance(constant, torch.Tensor | tuple) for constant in constants):
        return
    if len(_binaries) >= _MAX_BINARIES:
        _binaries.clear()
    _binaries[key] = binary, constants


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect the launches made inside the block, to count them or to compile them for another GPU."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
