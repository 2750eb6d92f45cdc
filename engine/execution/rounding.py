"""Whether two steps differ by more than rounding, judged by how much the plain step differs from itself.

How far rounding moves an update depends on the networks and their state by orders of magnitude, so no
fixed limit serves. Nudging the weights by less than a rounding error makes every later rounding fall
another way, which measures that on the very step in question.
"""

from collections import defaultdict
from typing import NamedTuple

import torch

from fastecb.engine.runs.checkpoints import SAMPLING, STATE
from fastecb.engine.runs.storage import Tensors

# A step may be this many times as far from the plain one as that is from itself.
ALLOWED_RATIO = 4.0
# An eighth of bf16's rounding error, and about TF32's.
NUDGES = {torch.bfloat16: 2**-11, torch.float32: 2**-11, torch.float64: 2**-40}
SAMPLED_ELEMENTS = 2**15


class Change(NamedTuple):
    """Of the tensors that play one part in every layer, such as `vit.blocks.mlp.fc1.bias`."""

    values: torch.Tensor
    # What storing the new values rounds away, however the change was computed.
    resolution: float


Outcome = dict[str, Change]


def nudged(state: Tensors, dtype: torch.dtype, seed: int) -> Tensors:
    generator = torch.Generator().manual_seed(seed)
    return {
        name: tensor
        * torch.empty_like(tensor).uniform_(-1, 1, generator=generator).mul_(NUDGES[dtype]).add_(1)
        if tensor.is_floating_point() and not name.startswith((STATE, SAMPLING))
        else tensor
        for name, tensor in state.items()
    }


def outcome(before: Tensors, after: Tensors, metrics: torch.Tensor) -> Outcome:
    changes: dict[str, list[torch.Tensor]] = defaultdict(list)
    squares: dict[str, float] = defaultdict(float)
    for name, tensor in after.items():
        if tensor.is_floating_point():
            part = ".".join(word for word in name.split(".") if not word.removeprefix("layer").isdigit())
            stride = tensor.numel() // SAMPLED_ELEMENTS | 1  # odd, so that it falls on every lane of a tile
            old, new = (values.reshape(-1)[::stride].double() for values in (before[name], tensor))
            changes[part].append(new - old)
            squares[part] += (old.nan_to_num(0, 0, 0).norm().item() * torch.finfo(tensor.dtype).eps) ** 2
    found = {part: Change(torch.cat(values), squares[part] ** 0.5) for part, values in changes.items()}
    return found | {"the losses": Change(metrics.double().cpu(), 0.0)}


def worst_ratio(
    fast: Outcome, plain: Outcome, others: list[Outcome], dtype: torch.dtype
) -> tuple[float, str]:
    """The largest gap between `fast` and `plain` over that between `plain` and `others`, and where it is."""
    ratios = {}
    for part, (expected, resolution) in plain.items():
        # Where the plain step itself diverges there is nothing to compare, and the loop will say so.
        finite = torch.stack([each[part].values.isfinite() for each in (plain, *others)]).all(0)
        noise = max((other[part].values - expected)[finite].norm().item() for other in others)
        noise += resolution + NUDGES[dtype] * expected[finite].norm().item()
        gap = (fast[part].values - expected)[finite].norm().nan_to_num(torch.inf, torch.inf).item()
        ratios[part] = gap / max(noise, torch.finfo(torch.float64).tiny)
    worst = max(ratios, key=ratios.__getitem__)
    return ratios[worst], worst
