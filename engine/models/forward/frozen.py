"""The pass of an encoder that is only asked for its features."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from fastecb.engine.models.forward.cpu import Forward, with_cpu_products
from fastecb.engine.models.forward.resnet import is_plain_resnet, resnet_forward
from fastecb.engine.models.forward.vit import is_plain_vit, vit_forward
from fastecb.kernels.launch import CompileError, disable_kernels, uses_kernels


def frozen_forward(encoder: nn.Module, warn: Callable[[str], None] = print) -> Forward:
    """`encoder(images)` with no graph, for an encoder in eval mode. It keeps no copy of any weight."""
    plain = fused = with_cpu_products(encoder, encoder)
    if is_plain_resnet(encoder):
        fused = partial(resnet_forward, encoder, peers=None)
    elif is_plain_vit(encoder):
        fused = partial(vit_forward, encoder, fused=True)

    @torch.no_grad()
    def forward(images: torch.Tensor) -> torch.Tensor:
        if uses_kernels(images):
            try:
                return fused(images)
            except CompileError as error:
                warn(f"{error}. PyTorch's own operators are used instead.")
                disable_kernels()
        return plain(images)

    return forward
