"""How the rates change within a phase."""

import math

from fastecb.engine.config.schema import Config, Phase


def rate_factor(config: Config, phase: Phase, step: int) -> float:
    """What multiplies every base rate at this step."""
    optimizer = config.optimizer
    match optimizer.schedule:
        case "paper":
            decay = (1 + optimizer.lr_gamma * step) ** -optimizer.lr_power
        case "cosine":
            decay = _cosine(step, config.steps(phase), optimizer.ramp)
        case "constant":
            decay = 1.0
    return decay * (optimizer.adapt_lr_scale if phase == "adapt" else 1)


def _cosine(step: int, steps: int, ramp: float) -> float:
    rising = int(ramp * steps)
    if step < rising:
        return (step + 1) / (rising + 1)
    return (1 + math.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2
