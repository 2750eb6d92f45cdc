"""NVIDIA apex's `FusedSGD` in place of our SGD kernel, over the same flat buffers."""

import importlib
from typing import Any

import torch
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import OptimizerConfig
from fastecb.engine.distributed.world import World
from fastecb.engine.optim.flat import FlatUpdater
from fastecb.engine.optim.rules import Nesterov


def fused_sgd_class() -> Any:
    try:
        importlib.import_module("amp_C")  # apex imports without its CUDA extension too
        return importlib.import_module("apex.optimizers").FusedSGD
    except ImportError as error:
        raise InputError(
            "optimizer.backend=apex needs NVIDIA apex with its CUDA extension. It comes in NVIDIA's PyTorch "
            "containers, or build it from https://github.com/NVIDIA/apex with APEX_CPP_EXT=1 "
            "APEX_CUDA_EXT=1. PyPI's `apex` is an unrelated package."
        ) from error


class ApexUpdater(FlatUpdater):
    """apex takes its learning rate as a host float, so a step that uses it cannot be captured."""

    needs_flat_gradients = True

    def __init__(self, module: nn.Module, config: OptimizerConfig, dtype: torch.dtype, world: World) -> None:
        if config.rule != "sgd":
            raise InputError(
                f"optimizer.backend=apex has only SGD: use optimizer.backend=fused for rule={config.rule}"
            )
        fused_sgd = fused_sgd_class()
        if dtype == torch.float64:
            raise InputError("optimizer.backend=apex has no float64: use runtime.precision=bf16 or fp32")
        super().__init__(module, config, dtype, world)
        assert isinstance(self.rule, Nesterov)
        # apex silently skips bf16 parameters, so it gets the master weights.
        trained = self.master[: len(self.grads)]
        self._parts = [
            (trained[span], span, scale) for span, scale in self.rates.spans() if len(trained[span])
        ]
        self._optimizer = fused_sgd(
            [{"params": [part]} for part, _, _ in self._parts], lr=0.0, momentum=config.momentum,
            weight_decay=config.weight_decay, nesterov=True, set_grad_none=True,
        )  # fmt: skip
        for part, span, _ in self._parts:
            part.grad = self.grads[span]
            self._optimizer.state[part]["momentum_buffer"] = self.rule.velocity[span]

    def set_learning_rate(self, rate: float) -> None:
        for group, (_, _, scale) in zip(self._optimizer.param_groups, self._parts, strict=True):
            group["lr"] = rate * scale

    def _step(self) -> None:
        self._optimizer.step()
        if self.copy is not None:
            self.copy.copy_(self.master)
