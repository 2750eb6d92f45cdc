"""How the learning rates change within a stage."""

import math

from fastecb.engine.config.schema import OptimizerConfig


def rate_factor(optimizer: OptimizerConfig, step: int, steps: int) -> float:
    """What multiplies every base rate at this step."""
    match optimizer.schedule:
        case "paper":
            decay = (1 + optimizer.lr_gamma * step) ** -optimizer.lr_power
        case "cosine":
            decay = _cosine(step, steps, optimizer.ramp)
        case "constant":
            decay = 1.0
    return decay


def _cosine(step: int, steps: int, ramp: float) -> float:
    rising = int(ramp * steps)
    if step < rising:
        return (step + 1) / (rising + 1)
    return (1 + math.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2
