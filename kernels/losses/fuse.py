"""Joins a loss's forward and backward launchers to autograd and to `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastecb.kernels.losses.last_program import keep_counters

Inputs = tuple[Any, ...]
Gradients = list[Tensor | None]
Saver = Callable[[Inputs, list[Tensor]], tuple[tuple[Tensor | None, ...], tuple[float, ...]]]


def fuse(
    name: str,
    *,
    allocate: Callable[..., list[Tensor]],
    forward: Callable[..., list[Tensor]],
    save: Saver,
    backward: Callable[..., None],
    differentiable: int,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Callable[..., list[Tensor]]:
    """Make `forward` differentiable in its first `differentiable` inputs.

    - `forward(*inputs)` returns the loss, then results that have no gradient.
    - `allocate(*inputs)` returns the same tensors, unfilled.
    - `save(inputs, results)` returns what backward needs: tensors, starting with the differentiable
      inputs, and floats.
    - `backward(grads, upstream, *tensors, *floats)` fills `grads`, which are None where unwanted.

    Dispatching a custom op costs more than these kernels do, so only compiled code goes through one.
    """

    def allocate_gradients(wanted: Sequence[bool], tensors: Sequence[Any]) -> Gradients:
        return [
            torch.empty_like(tensors[index], memory_format=memory_format) if is_wanted else None
            for index, is_wanted in enumerate(wanted)
        ]

    def differentiate(
        wanted: list[bool], upstream: Tensor, tensors: list[Tensor | None], values: list[float]
    ) -> list[Tensor]:
        grads = allocate_gradients(wanted, tensors)
        backward(grads, upstream, *tensors, *values)
        return _present(grads)

    forward_op = torch.library.custom_op(f"fastecb::{name}", forward, mutates_args=())
    backward_op = torch.library.custom_op(f"fastecb::{name}_backward", differentiate, mutates_args=())
    forward_op.register_fake(allocate)
    backward_op.register_fake(lambda wanted, _, tensors, __: _present(allocate_gradients(wanted, tensors)))

    def remember(ctx: Any, inputs: Inputs, output: list[Tensor]) -> None:
        tensors, ctx.values = save(inputs, output)
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*output[1:])

    def compiled_backward(ctx: Any, upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
        wanted = list(ctx.needs_input_grad[:differentiable])
        grads = iter(backward_op(wanted, upstream[0], list(ctx.saved_tensors), list(ctx.values)))
        unwanted = len(ctx.needs_input_grad) - differentiable
        return *(next(grads) if is_wanted else None for is_wanted in wanted), *[None] * unwanted

    forward_op.register_autograd(compiled_backward, setup_context=remember)

    def attach(ctx: Any, *args: Any) -> Tensor:
        inputs, results = args[-1]
        tensors, ctx.values = save(inputs, results)
        ctx.save_for_backward(*tensors)
        return results[0]

    def eager_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{name} has no second derivative: for create_graph=True use fastecb.kernels.reference"
            )
        tensors = ctx.saved_tensors
        grads = allocate_gradients(ctx.needs_input_grad[:differentiable], tensors)
        backward(grads, upstream, *tensors, *ctx.values)
        return *grads, None

    methods = {"forward": staticmethod(attach), "backward": staticmethod(eager_backward)}
    node: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> list[Tensor]:
        if torch.compiler.is_compiling():
            return forward_op(*inputs)
        # Never from the op: under mode="reduce-overhead" its allocations must not outlive it.
        keep_counters(inputs[0])
        # The launch comes first and autograd sees the loss alone: it charges for each input and output.
        results = forward(*inputs)
        results[0] = node.apply(*inputs[:differentiable], (inputs, results))
        return results

    return call


def _present(grads: Gradients) -> list[Tensor]:
    return [grad for grad in grads if grad is not None]
