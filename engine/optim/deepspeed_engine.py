"""A DeepSpeed engine around one module, on our process group, whose optimiser step is ours."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.distributed.world import World


class _Delegate(torch.optim.Optimizer):
    def __init__(self, parameters: list[nn.Parameter], method: Callable[[], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._method: Any = weakref.WeakMethod(method)  # the engine's hooks outlive the updater

    def step(self, closure: Any = None) -> Any:
        self._method()()


def make_engine(module: nn.Module, step: Callable[[], None], stage: int, bucket: int, world: World) -> Any:
    """`engine.step()` calls the bound method `step`. Gradients are shared `bucket` elements at a time."""
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    float64 = parameters[0].dtype == torch.float64
    bucket = min(bucket, sum(parameter.numel() for parameter in parameters))
    variables = {"DS_ACCELERATOR": world.device.type, "LOCAL_RANK": str(world.device.index or 0)}
    with ExitStack() as stack:
        for name in variables.keys() - os.environ.keys():
            os.environ[name] = variables[name]
            stack.callback(os.environ.pop, name)
        deepspeed = _import_for(world)
        if float64 and stage:
            _allow_float64(deepspeed, stack)
        settings = _settings(stage, bucket, float64=float64)
        engine = deepspeed.initialize(model=module, optimizer=_Delegate(parameters, step), config=settings)[0]
    if float64:
        engine.communication_data_type = torch.float64
    return engine


def forget_gradients(engine: Any) -> None:
    """Stages 1 and 2 would add what a failed backward left in their buckets to the next update."""
    zero = engine.optimizer
    for bucket in zero.ipg_buckets.values():
        bucket.clear()
    zero._release_ipg_buffers()
    zero.extra_large_param_to_reduce.clear()
    zero.params_already_reduced = [False] * len(zero.params_already_reduced)
    zero.averaged_gradients.clear()
    zero.all_grad_tensors.clear()
    zero.zero_grad()


def _import_for(world: World) -> Any:
    try:
        import deepspeed
        from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
        from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator
        from deepspeed.utils import groups
    except ImportError as error:
        raise InputError(
            "runtime.zero_stage needs DeepSpeed: pip install '.[deepspeed]' in the checkout"
        ) from error
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a CPU would spend minutes compiling it
    deepspeed.utils.logger.setLevel("ERROR")
    if deepspeed.get_accelerator().device_name() != world.device.type:  # it keeps its first choice
        deepspeed.accelerator.set_accelerator(
            CUDA_Accelerator() if world.device.type == "cuda" else CPU_Accelerator()
        )
    # Its own group would have no order with ours and another timeout, and would outlive this world.
    _override(world.on_leaving, groups, "_WORLD_GROUP", dist.group.WORLD)
    return deepspeed


def _settings(stage: int, bucket: int, *, float64: bool) -> dict[str, Any]:
    # Each backward allocates a whole bucket, which by default is 2 GB.
    sharding = {"reduce_bucket_size": bucket, "reduce_scatter": not float64, "compute_grad_norm": False}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,  # DeepSpeed's default clips at 1
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage} | (sharding if stage else {}),
        "timers": {"throughput": {"enabled": False}},  # like the gradient norm, they wait for the GPU
    }


def _allow_float64(deepspeed: Any, stack: ExitStack) -> None:
    """DeepSpeed has no such setting, and would round weights and gradients to float32."""
    zero, wide = deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer, torch.float64
    configure = zero._configure_master_weights
    _override(stack, deepspeed.DeepSpeedEngine, "get_data_types", lambda _: (wide, wide))
    _override(stack, deepspeed.DeepSpeedEngine, "communication_data_type", property(lambda _: wide))
    _override(
        stack, zero, "_configure_master_weights", lambda *args, **more: configure(*args, **more) and wide
    )


def _override(until: ExitStack, owner: object, name: str, value: object) -> None:
    until.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
