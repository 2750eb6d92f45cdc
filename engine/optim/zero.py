"""A module under a DeepSpeed engine, which shares its gradients and, from stage 1, shards the rule's state.

The weights stay at full precision, and autocast casts them.
"""

import torch
from torch import nn

from fastecb.engine.config.schema import OptimizerConfig
from fastecb.engine.distributed.world import World
from fastecb.engine.optim import flat
from fastecb.engine.optim.base import Tensors, unhook_with
from fastecb.engine.optim.deepspeed_engine import forget_gradients, make_engine
from fastecb.engine.optim.groups import flat_groups, rate_scales
from fastecb.engine.optim.rules import make_rule
from fastecb.kernels.launch import accumulator
from fastecb.kernels.network.learning_rates import LearningRates


class ReplicatedUpdater(flat.FlatUpdater):
    """Stage 0: every rank has the flat buffers of a single GPU."""

    needs_flat_gradients = True

    def __init__(self, module: nn.Module, config: OptimizerConfig, dtype: torch.dtype, world: World) -> None:
        self.engine = make_engine(module, self._step, 0, flat.BUCKET_ELEMENTS, world)
        unhook_with(self, module, self.engine.destroy)
        super().__init__(module, config, accumulator(dtype), World(world.device))

    def collect(self) -> None:
        super().collect()
        self.engine.allreduce_no_retain([self.grads], dp_group=self.engine.data_parallel_group)

    def apply(self) -> None:
        self.engine.step()


class ShardedUpdater:
    """Stages 1 and 2: the parameters are views of one buffer of DeepSpeed's, and a rank updates its share."""

    def __init__(self, module: nn.Module, config: OptimizerConfig, stage: int, world: World) -> None:
        self._named, self._world = dict(module.named_parameters()), world
        self._trained = {
            name: parameter for name, parameter in self._named.items() if parameter.requires_grad
        }
        self.parameters = list(self._trained.values())
        self.engine = make_engine(module, self._step, stage, flat.BUCKET_ELEMENTS, world)
        unhook_with(self, module, self.engine.destroy)

        (self._shard,) = self.engine.optimizer.param_groups[0]["params"]
        first = world.rank * len(self._shard)
        starts = {name: int(parameter.storage_offset()) - first for name, parameter in self._trained.items()}
        self.rates = LearningRates(self._shard, flat_groups(starts, rate_scales(module, config)))
        self.rule = make_rule(config, self._shard)

    def set_learning_rate(self, rate: float) -> None:
        self.rates.base.fill_(rate)

    def collect(self) -> None:
        self.engine.optimizer.setup_buckets()  # which the first gradient does, if any comes
        self.engine.allreduce_gradients()

    def apply(self) -> None:
        self.engine.step()

    def _step(self) -> None:
        self.rule.step(self._shard.detach(), self._shard.grad, None, self.rates)

    def discard(self) -> None:
        forget_gradients(self.engine)

    def weights(self) -> Tensors:
        return {name: parameter.detach() for name, parameter in self._named.items()}

    def momentum(self) -> Tensors:
        return self.rule.state(lambda shard: self._views(self._world.gather(shard)))

    def load(self, weights: Tensors, momentum: Tensors) -> None:
        for name, value in weights.items():
            self._named[name].detach().copy_(value)
        self.engine.optimizer.refresh_fp32_params()
        self.rule.load(momentum, self._pack)

    def _views(self, whole: torch.Tensor) -> Tensors:
        return {
            name: whole.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())
            for name, parameter in self._trained.items()
        }

    def _pack(self, shard: torch.Tensor, values: Tensors) -> None:
        whole = shard.new_zeros((self._world.size, len(shard)))
        for name, view in self._views(whole).items():
            if name in values:
                view.copy_(values[name])
        shard.copy_(whole[self._world.rank])
