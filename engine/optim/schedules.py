"""How the learning rates change within a stage."""

import math

from fastecb.engine.config.schema import OptimizerConfig


def rate_factor(optimizer: OptimizerConfig, step: int, steps: int) -> float:
    """What multiplies every base rate at this step."""
    if optimizer.schedule == "constant":
        return 1.0
    if optimizer.schedule == "paper":
        return (1 + optimizer.lr_gamma * step) ** -optimizer.lr_power
    rising = int(optimizer.ramp * steps)
    if step < rising:
        return (step + 1) / (rising + 1)
    return (1 + math.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2
