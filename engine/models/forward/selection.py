"""Which forward pass an encoder gets."""

import os
from functools import partial

import torch
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.models.forward.compiled import blocks_of, compile_blocks, restore_blocks
from fastecb.engine.models.forward.cpu import Forward, with_cpu_products
from fastecb.engine.models.forward.global_batch_norm import GlobalBatchNorm
from fastecb.engine.models.forward.resnet import Convolve, FusedResNet, is_plain_resnet
from fastecb.engine.models.forward.vit import is_plain_vit, vit_forward
from fastecb.kernels.network.batch_statistics import Peers

_SERVES = {
    "triton": "the kernels are for timm's plain ResNets and ViTs",
    "compile": "it needs repeated blocks, and no batch norm over several ranks",
}


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in module.modules())


def is_repeatable(encoder: nn.Module) -> bool:
    """Whether an image's features are the same in every training pass, whatever else is in the batch."""
    drop_rates = (
        value
        for part in encoder.modules()
        for name, value in vars(part).items()
        if name in ("p", "prob") or "drop" in name
    )
    return not has_batch_norm(encoder) and not any(
        isinstance(rate, float) and rate > 0 for rate in drop_rates
    )


def choose_forward(
    encoder: nn.Module,
    fusion: str,
    *,
    lean: bool,
    peers: Peers | None,
    convolve: Convolve,
    setting: str = "this encoder",
) -> tuple[Forward, str]:
    """The pass, and the fusion that it has: "triton", "compile" or "none". Only "auto" settles for less."""
    if fusion == "triton" and next(encoder.parameters()).is_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("runtime.fusion=triton needs a GPU, but this run is on a CPU. Use auto.")
    forward, found = _best_forward(encoder, fusion, lean, peers, convolve)
    if fusion not in ("auto", found):
        raise InputError(f"runtime.fusion={fusion} cannot serve {setting}: {_SERVES[fusion]}. Use auto.")
    return forward, found


def _best_forward(
    encoder: nn.Module, fusion: str, lean: bool, peers: Peers | None, convolve: Convolve
) -> tuple[Forward, str]:
    restore_blocks(encoder)
    if fusion in ("auto", "triton"):
        if is_plain_resnet(encoder):
            return FusedResNet(encoder, peers, convolve), "triton"
        if is_plain_vit(encoder):
            return partial(vit_forward, encoder, fused=True), "triton"

    if peers is not None and has_batch_norm(encoder):

        def over_all_ranks(images: torch.Tensor) -> torch.Tensor:
            with GlobalBatchNorm(peers):
                return encoder(images)

        return over_all_ranks, "none"

    forward: Forward = (
        partial(vit_forward, encoder, fused=False) if lean and is_plain_vit(encoder) else encoder
    )
    if fusion in ("auto", "compile") and any(True for _ in blocks_of(encoder)):
        compile_blocks(encoder)
        return forward, "compile"
    return with_cpu_products(forward, encoder), "none"
