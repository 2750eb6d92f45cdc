"""A module whose weights, gradients and rule's state each lie in one flat buffer."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fastecb.engine.config.schema import OptimizerConfig
from fastecb.engine.distributed.world import World, is_capturing
from fastecb.engine.optim.base import Tensors, unhook_with
from fastecb.engine.optim.groups import flat_groups, rate_scales
from fastecb.engine.optim.rules import make_rule
from fastecb.kernels.launch import accumulator, uses_kernels
from fastecb.kernels.network.gradients import ALIGNMENT, MOST_SCATTERED, Scattered, block_table
from fastecb.kernels.network.learning_rates import LearningRates

BUCKET_ELEMENTS = 8 * 2**20


@dataclass
class _Bucket:
    """Neighbouring parameters whose gradients are shared with the other ranks in one collective."""

    names: list[str]
    span: slice
    arrived: int = 0
    collected: bool = False


def _take_gradient(parameter: nn.Parameter) -> torch.Tensor:
    """In the order of the flat buffers, which is how backward leaves it."""
    grad, parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad, None
    return (grad.permute(0, 2, 3, 1) if grad.dim() == 4 else grad).contiguous()


class FlatUpdater:
    """Rebinds the module's parameters as views of the buffers.

    In bf16, the weights of convolutions and linear layers are views of a bf16 copy that the rule's
    kernel refreshes, so autocast has nothing to cast. The rest stay views of the master weights.
    Frozen parameters come last, beyond the end of the gradients and the rule's state.

    On one rank the kernel reads the gradients where backward left them, and `grads` stays unused.
    """

    needs_flat_gradients = False

    def __init__(self, module: nn.Module, config: OptimizerConfig, dtype: torch.dtype, world: World) -> None:
        self._world = world
        self._named = dict(sorted(module.named_parameters(), key=lambda item: not item[1].requires_grad))
        self._trained = {
            name: parameter for name, parameter in self._named.items() if parameter.requires_grad
        }
        self.parameters = list(self._trained.values())
        self._starts, size, trained_size = {}, 0, 0
        for name, parameter in self._named.items():
            self._starts[name] = size
            size += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
            trained_size = size if parameter.requires_grad else trained_size

        self.master = torch.zeros(size, dtype=accumulator(dtype), device=world.device)
        self.copy = torch.zeros_like(self.master, dtype=dtype) if dtype != self.master.dtype else None
        self.grads = self.master.new_zeros(trained_size)
        starts = {name: self._starts[name] for name in self._trained}
        self.rates = LearningRates(self.master, flat_groups(starts, rate_scales(module, config)))
        self.rule = make_rule(config, self.grads)
        self.load({name: parameter.detach() for name, parameter in self._named.items()}, {})
        self._bind(module)

        self._grad_views = self._unpack(self.grads)
        self._buckets = self._make_buckets(BUCKET_ELEMENTS if world.distributed else size + 1)
        self._waits: list[Callable[[], None]] = []
        self._waits_are_captured = False
        self._blocks: torch.Tensor | None = None
        self._scattered: Scattered | None = None
        if world.distributed:
            self._hook(module)
        elif not self.needs_flat_gradients and 0 < len(starts) <= MOST_SCATTERED:
            sizes = [parameter.numel() for parameter in self.parameters]
            self._blocks = block_table(list(starts.values()), sizes, world.device)

    def _views(self, flat: torch.Tensor, parameters: dict[str, nn.Parameter]) -> Tensors:
        views = {}
        for name, parameter in parameters.items():
            piece = flat.narrow(0, self._starts[name], parameter.numel())
            if parameter.dim() == 4:
                views[name] = piece.view(parameter.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
            else:
                views[name] = piece.view(parameter.shape)
        return views

    def _unpack(self, flat: torch.Tensor) -> Tensors:
        return self._views(flat, self._trained)

    def _pack(self, flat: torch.Tensor, values: Tensors) -> None:
        for name, view in self._unpack(flat).items():
            view.copy_(values[name]) if name in values else view.zero_()

    def _bind(self, module: nn.Module) -> None:
        # Exact types only: a subclass may compute with its weight before the product.
        products = {id(part.weight) for part in module.modules() if type(part) in (nn.Linear, nn.Conv2d)}
        full, low = self.weights(), self._views(self.master if self.copy is None else self.copy, self._named)
        for name, parameter in self._named.items():
            parameter.data = low[name] if id(parameter) in products else full[name]

    def _make_buckets(self, elements: int) -> list[_Bucket]:
        """From the last parameter to the first, which is about the order in which backward ends."""
        buckets, names, stop = [], [], len(self.grads)
        for name in reversed(self._trained):
            names.append(name)
            start = self._starts[name]
            if stop - start >= elements or start == 0:
                buckets.append(_Bucket(names, slice(start, stop)))
                names, stop = [], start
        return buckets

    def _hook(self, module: nn.Module) -> None:
        hooks = ExitStack()
        for bucket in self._buckets:
            arrived = partial(FlatUpdater._arrived, weakref.proxy(self), bucket)
            for name in bucket.names:
                hooks.enter_context(self._named[name].register_post_accumulate_grad_hook(arrived))
        unhook_with(self, module, hooks.close)

    def _arrived(self, bucket: _Bucket, _: torch.Tensor) -> None:
        bucket.arrived += 1
        if bucket.arrived == len(bucket.names):
            self._collect(bucket)

    def _collect(self, bucket: _Bucket) -> None:
        by_dtype: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for name in bucket.names:
            parameter, view = self._named[name], self._grad_views[name]
            if parameter.grad is None:
                view.zero_()
                continue
            targets, sources = by_dtype.setdefault(parameter.dtype, ([], []))
            targets.append(view)
            sources.append(parameter.grad)
            parameter.grad = None
        for targets, sources in by_dtype.values():
            torch._foreach_copy_(targets, sources)
        bucket.collected = True
        if self._world.distributed:
            self._waits.append(self._world.start_mean(self.grads[bucket.span]))
            self._waits_are_captured = is_capturing()

    def set_learning_rate(self, rate: float) -> None:
        self.rates.base.fill_(rate)

    def collect(self) -> None:
        if self._blocks is not None and uses_kernels(self.master):
            self._scattered = Scattered(tuple(map(_take_gradient, self.parameters)), self._blocks)
            return
        for bucket in self._buckets:
            if not bucket.collected:
                self._collect(bucket)
            bucket.arrived, bucket.collected = 0, False

    def apply(self) -> None:
        self._wait()
        self._step()

    def _wait(self) -> None:
        while self._waits:
            self._waits.pop(0)()

    def discard(self) -> None:
        self._scattered = None
        for bucket in self._buckets:
            bucket.arrived, bucket.collected = 0, False
        for parameter in self.parameters:
            parameter.grad = None
        if not self._waits_are_captured:
            self._wait()  # or a collective still under way would write over the next gradients
        elif is_capturing():
            with suppress(RuntimeError):  # joins NCCL's stream, unless CUDA has given up on the capture
                self._wait()
        self._waits.clear()

    def _step(self) -> None:
        grads, self._scattered = self._scattered or self.grads, None
        if trained := len(self.grads):
            copy = None if self.copy is None else self.copy[:trained]
            self.rule.step(self.master[:trained], grads, copy, self.rates)

    def weights(self) -> Tensors:
        return self._views(self.master, self._named)

    def momentum(self) -> Tensors:
        return self.rule.state(self._unpack)

    def load(self, weights: Tensors, momentum: Tensors) -> None:
        views = self.weights()
        for name, value in weights.items():
            views[name].copy_(value)
        if self.copy is not None:
            self.copy.copy_(self.master)
        self.rule.load(momentum, self._pack)
