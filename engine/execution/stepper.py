"""One phase's step, on the fastest path that this machine can compile, capture and hold."""

import gc
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch._dynamo.exc import TorchDynamoException

from fastecb.data_pipeline.batch import Batch
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.execution.fast_path import FastPath
from fastecb.engine.execution.learner import Learner
from fastecb.kernels.launch import CompileError, disable_kernels, plain_references, uses_kernels
from fastecb.kernels.network.variants import using_variant

COMPILING, CAPTURING, MEMORY = "Compiling failed", "Capturing the step failed", "GPU memory is short"


class _Setback(NamedTuple):
    """In words, since the error itself would keep the failed step's tensors alive."""

    kind: str
    cause: str
    in_capture: bool = False

    @classmethod
    def of(cls, error: Exception, *, in_capture: bool) -> "_Setback":
        """Raises `error` unless it is the machine's doing."""
        traceback.clear_frames(error.__traceback__)  # autograd's thread may still hold the error
        # Once a capture is spoilt, CUDA also refuses the calls that tidy up after the first error.
        while isinstance(error, torch.AcceleratorError) and isinstance(error.__context__, Exception):
            error = error.__context__
        cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"
        if isinstance(error, torch.OutOfMemoryError):
            return cls(MEMORY, ". ".join(cause.split(". ")[:2]), in_capture)
        if isinstance(error, CompileError | TorchDynamoException):
            inner = getattr(error, "inner_exception", None)
            return cls(COMPILING, f"{type(inner).__name__}: {inner}"[:300] if inner else cause)
        # The same step has just run. If the capture is not to blame, the next trial raises the error again.
        if in_capture and isinstance(error, RuntimeError):
            return cls(CAPTURING, cause, in_capture)
        raise error


class Stepper:
    """`render` fills `batch`, whose tensors must keep their addresses, and is captured with the step.

    Building one takes trial steps on the batch as it stands, then puts the learner back as it was. What
    it gives up is given up for the phase, unless it is building only the `path` that it is given.
    """

    def __init__(
        self,
        learner: Learner,
        phase: str,
        batch: Batch,
        render: Callable[[], None] = lambda: None,
        warn: Callable[[str], None] = print,
        path: FastPath | None = None,
    ) -> None:
        self._learner, self._phase, self._batch, self._render = learner, phase, batch, render
        self._replay: Callable[[], None] | None = None
        self.names: list[str] = []
        self.path = path or learner.paths[phase]
        learner.take(self.path)
        if batch.labeled.is_cuda or "compile" in learner.fusion.values():
            self._settle(warn)
        if path is None:
            learner.paths[phase] = self.path
            if not self.path.kernels:
                disable_kernels()

    @property
    def captured(self) -> bool:
        return self._replay is not None

    def __call__(self, step: int) -> torch.Tensor:
        """The step's metrics in the order of `names`, valid until the next call."""
        self._learner.prepare(self._phase, step)
        return self.run_prepared()

    def run_prepared(self) -> torch.Tensor:
        if self._replay is None:
            return self._run()
        self._replay()
        return self._captured_metrics

    def _run(self) -> torch.Tensor:
        with nullcontext() if self.path.kernels else plain_references(), using_variant(self.path.variant):
            self._render()
            metrics = self._learner.step(self._phase, self._batch)
        if not metrics:
            raise InputError(f"{self._learner.stages[self._phase].step_name} never calls step.update")
        self.names = list(metrics)
        return torch.stack(list(metrics.values()))

    def _settle(self, warn: Callable[[str], None]) -> None:
        learner, before = self._learner, self._learner.state()
        first: dict[str, tuple[_Setback, FastPath]] = {}
        last: dict[str, FastPath] = {}
        try:
            while setback := self._attempt():
                first.setdefault(setback.kind, (setback, self.path))
                self.path = last[setback.kind] = self._retreat(setback)
                learner.take(self.path)
                release_memory()
        finally:
            learner.load(before)
        if COMPILING in first:  # the other phase would only find the same
            possible = replace(self.path, graph=self.path.kernels, streams=True)
            learner.paths |= {phase: path.within(possible) for phase, path in learner.paths.items()}
        # Only now: had the plainer path failed too, the fault would have been the method's.
        for kind, (setback, path) in first.items():
            lost = path.lost_in(last[kind])
            warn(f"{kind} ({setback.cause}). Training goes on, more slowly, without {lost}.")

    def _attempt(self) -> _Setback | None:
        """A trial step compiles the kernels and tunes cuDNN, which a capture could not."""
        self._learner.prepare(self._phase, 0)
        setback = None
        try:
            self._run()
        except Exception as error:
            setback = _Setback.of(error, in_capture=False)
        world = self._learner.world
        if world.any(setback is not None) and world.any(setback is None):
            cause = f"{setback.kind} on this rank ({setback.cause})" if setback else "Another rank failed"
            raise InputError(f"{cause}, so the ranks are out of step. Use GPUs that are alike and free.")
        if setback or not (self.path.graph and uses_kernels(self._batch.labeled)):
            return setback
        setback = self._capture()
        if world.any(setback is not None):
            self._replay = None
            kind = MEMORY if world.any(setback is not None and setback.kind == MEMORY) else CAPTURING
            return _Setback(kind, setback.cause if setback else "on another rank", in_capture=True)
        return None

    def _retreat(self, setback: _Setback) -> FastPath:
        path = self.path
        if path != path.untuned():  # the dry run went without it
            return path.untuned()
        if setback.kind == CAPTURING:
            return replace(path, graph=False)
        if setback.kind == MEMORY:
            # Without streams, a step that does not fit uncaptured will not fit in a graph either.
            if (smaller := path.smaller()) and (setback.in_capture or path.streams):
                return smaller
            raise torch.OutOfMemoryError(setback.cause)
        if path.fusion in ("triton", "compile"):
            raise InputError(
                f"runtime.fusion={path.fusion} cannot be compiled here ({setback.cause}). "
                "With runtime.fusion=auto, training goes on without it."
            )
        if not path.kernels:
            raise InputError(f"{setback.kind}: {setback.cause}")
        return replace(path, fusion="none") if path.fusion == "auto" else path.without_kernels()

    def _capture(self) -> _Setback | None:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        stream, pool = self._learner.streams.capture, torch.cuda.graph_pool_handle()
        # A collection during capture could free another graph or a pinned buffer, which CUDA forbids.
        gc.collect()
        errors: list[Exception] = []
        try:
            # Other threads prefetch images and write checkpoints meanwhile.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                try:
                    self._captured_metrics = self._run()
                except Exception as error:  # or ending the capture would hide it behind an error of its own
                    errors.append(error)
        except Exception as error:
            errors.append(error)
            torch.cuda.set_stream(main)
            _undo_capture(pool)
        if errors:
            return _Setback.of(errors[0], in_capture=True)
        self._replay = self._learner.world.watched(graph)
        return None


def release_memory() -> None:
    """Hand back what dropped steps and graphs held. Off a GPU there is nothing to gain."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _undo_capture(pool: tuple[int, int]) -> None:
    """Put right what torch leaves behind when a capture cannot be ended."""
    # Older versions keep the capture's memory for good (pytorch 180395, 190348).
    if torch.__version__ < "2.14.0a0":
        with suppress(RuntimeError):  # some have ended it
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with suppress(RuntimeError):  # a capture that could not begin has no pool
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
    # The random generator stays in capture mode until some capture ends well.
    scratch = torch.zeros(1, device="cuda")
    with torch.cuda.graph(
        torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(), capture_error_mode="thread_local"
    ):
        scratch.add_(1)
