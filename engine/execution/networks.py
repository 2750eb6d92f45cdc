"""What a method is handed in a step: the networks, and the means to update them."""

from typing import Any

import torch
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.declarations import NO_VIT, State
from fastecb.engine.execution.streams import Streams
from fastecb.engine.methods.step import Branch, Sizes
from fastecb.engine.models.encoder import Encoder
from fastecb.engine.optim.base import Updater
from fastecb.engine.runs.storage import Tensors


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, world: World) -> torch.Tensor:
        ctx.world = world
        return world.gather(rows)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        # Every rank's loss depends on this rank's rows.
        total = grads[0].clone(memory_format=torch.contiguous_format)
        ctx.world.sum_(total)
        return total.chunk(ctx.world.size)[ctx.world.rank], None


class Networks:
    """The `Step` of `methods/step.py`."""

    def __init__(
        self,
        modules: nn.ModuleDict,
        branches: dict[str, Branch],
        sizes: Sizes,
        state: State,
        updaters: dict[str, Updater],
        streams: Streams,
        world: World,
        dtype: torch.dtype,
    ) -> None:
        self.modules, self.branches, self.sizes = modules, branches, sizes
        self.cnn, self.cnn_head = branches["cnn"]
        if "vit" in branches:
            self.vit, self.vit_head = branches["vit"]
        self.state: dict[str, torch.Tensor] = state
        self.number = torch.zeros((), dtype=torch.int64, device=world.device)
        self.progress = torch.zeros((), dtype=dtype, device=world.device)
        self.metrics: Tensors = {}
        self._one = torch.ones_like(self.progress)  # or backward would fill one for each update
        self._updaters = {modules[name]: updater for name, updater in updaters.items()}
        self.independently = streams.side_by_side
        self._streams, self._world = streams, world

    def __getattr__(self, name: str) -> Any:
        if name in ("vit", "vit_head"):
            raise InputError(NO_VIT.format("This method"))
        raise AttributeError(f"a step has no {name!r}")

    def update(self, name: str, loss: torch.Tensor, *modules: Encoder | nn.Module) -> None:
        self.metrics[f"loss/{name}"] = loss.detach()
        named = [module.module if isinstance(module, Encoder) else module for module in modules]
        if not all(isinstance(module, nn.Module) and module in self._updaters for module in named):
            raise InputError(
                f"The update {name!r} names something that cannot learn. It takes whole encoders, heads and "
                "modules from `extra_modules`, and a copy only if that `learns`."
            )
        updaters = [self._updaters[module] for module in named]
        parameters = [parameter for updater in updaters for parameter in updater.parameters]
        for parameter in parameters:
            parameter.grad = None
        try:
            loss.backward(self._one if loss.dim() == 0 else None, inputs=parameters)
        finally:  # a capture cannot end with a stream unjoined
            self._streams.join_gradients()
        for updater in updaters:
            updater.collect()
        for updater in updaters:
            updater.apply()
        for module in modules:
            if isinstance(module, Encoder):
                module.forget_features()

    def record(self, name: str, value: torch.Tensor) -> None:
        self.metrics[name] = value.detach().mean(dtype=self.progress.dtype)

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        return _Gather.apply(rows, self._world) if self._world.distributed else rows

    def share_of(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.chunk(self._world.size)[self._world.rank]
