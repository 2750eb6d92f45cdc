"""`torch.compile` block by block, for encoders that have no fused pass of their own."""

from collections.abc import Iterator

import torch
from torch import nn


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost repeated units: compiling one serves all that are like it."""
    for child in module.children():
        inner = list(blocks_of(child))
        if inner:
            yield from inner
        elif isinstance(module, nn.Sequential | nn.ModuleList) and next(child.children(), None) is not None:
            yield child


def compile_blocks(encoder: nn.Module) -> None:
    # Blocks of one class share their code, and each width, batch and mode is a recompile of it. Past
    # the default of 8 the rest would run eagerly; `fullgraph` makes any such fallback an error.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    for block in blocks_of(encoder):
        block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)


def restore_blocks(encoder: nn.Module) -> None:
    for block in blocks_of(encoder):
        vars(block).pop("forward", None)
