"""Which updater a module gets."""

import torch
from torch import nn

from fastecb.engine.config.schema import OptimizerConfig
from fastecb.engine.distributed.world import World
from fastecb.engine.optim.apex_sgd import ApexUpdater
from fastecb.engine.optim.base import Updater, unhook
from fastecb.engine.optim.flat import FlatUpdater
from fastecb.engine.optim.zero import ReplicatedUpdater, ShardedUpdater


def make_updater(
    module: nn.Module, config: OptimizerConfig, dtype: torch.dtype, world: World, zero_stage: int | None
) -> Updater:
    unhook(module)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return FlatUpdater(module, config, dtype, world)
    if zero_stage == 0:
        return ReplicatedUpdater(module, config, dtype, world)
    if zero_stage is not None:
        return ShardedUpdater(module, config, zero_stage, world)
    return (ApexUpdater if config.backend == "apex" else FlatUpdater)(module, config, dtype, world)
