"""How the rates change within a phase."""

import math

from fastecb.engine.config import Config, Phase


def rate_factor(config: Config, phase: Phase, step: int) -> float:
    """What multiplies every base rate at this step."""
    optimizer = config.optimizer
    match optimizer.schedule:
        case "paper":
            decay = (1 + optimizer.lr_gamma * step) ** -optimizer.lr_power
        case "cosine":
            decay = (1 + math.cos(math.pi * step / max(1, config.steps(phase)))) / 2
        case "constant":
            decay = 1.0
    return decay * (optimizer.adapt_lr_scale if phase == "adapt" else 1)
