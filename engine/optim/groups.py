"""Which of a module's parameters learn at a multiple of its learning rate."""

from collections.abc import Mapping

from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import OptimizerConfig


def rate_scales(module: nn.Module, config: OptimizerConfig) -> dict[str, float]:
    """Each parameter's multiplier: that of its longest prefix in the module's `rate_scales`, or 1."""
    names = [name for name, _ in module.named_parameters()]
    declared: Mapping[str, float] = getattr(module, "rate_scales", {})
    scales = dict.fromkeys(names, 1.0)
    for prefix in sorted(declared, key=len):
        if not (members := [name for name in names if name.startswith(prefix)]):
            raise InputError(
                f"{type(module).__name__}.rate_scales has {prefix!r}, which starts no parameter's name"
            )
        scales |= dict.fromkeys(members, declared[prefix])
    if config.classifier_lr_scale is not None:
        scales |= {name: config.classifier_lr_scale for name in names if "classifier" in name}
    return scales


def flat_groups(starts: Mapping[str, int], scales: Mapping[str, float]) -> list[tuple[int, float]]:
    """Each place where the multiplier changes in a buffer with parameters at `starts`, and its new value."""
    groups, current = [], 1.0
    for name in sorted(starts, key=starts.__getitem__):
        if scales[name] != current:
            current = scales[name]
            groups.append((max(0, starts[name]), current))  # a shard may begin after the parameter does
    return groups
