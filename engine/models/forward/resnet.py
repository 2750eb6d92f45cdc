"""timm's plain ResNet with everything between its convolutions fused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

from fastecb.engine.models.normalization import renormalized
from fastecb.engine.models.padding import padded
from fastecb.kernels.network.batch_norm import batch_norm, batch_norm_add_relu
from fastecb.kernels.network.batch_statistics import Peers
from fastecb.kernels.network.stem_conv import Folded, fold, is_stem_conv, stem_conv
from fastecb.kernels.network.stem_pool import batch_norm_relu_pool, is_stem_pool
from fastecb.kernels.network.variants import current_variant

Convolve = Callable[[nn.Conv2d, torch.Tensor], torch.Tensor]

_PARTS = {BasicBlock, Bottleneck, nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity}


def _blocks(resnet: Any) -> list[Any]:
    return [*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4]


def is_plain_resnet(resnet: Any) -> bool:
    """Whether `resnet_forward` computes what this model does."""
    return (
        type(resnet) is ResNet
        and is_stem_conv(resnet.conv1)
        and (type(resnet.bn1), type(resnet.act1)) == (nn.BatchNorm2d, nn.ReLU)
        and is_stem_pool(resnet.maxpool)
        and all(type(part) in _PARTS for block in _blocks(resnet) for part in block.modules())
        and all(
            type(block.bn1) is nn.BatchNorm2d and type(block.act1) is nn.ReLU for block in _blocks(resnet)
        )
        and all(block.downsample is None or len(block.downsample) == 2 for block in _blocks(resnet))
    )


class StemInput(NamedTuple):
    """Views as the first convolution reads them."""

    images: torch.Tensor | Folded


def _stem_input(resnet: nn.Module, views: Sequence[torch.Tensor]) -> StemInput:
    views = [renormalized(resnet, view) for view in views]
    if current_variant().folded_stem and not any(view.requires_grad for view in views):
        return StemInput(fold(views))
    return StemInput(views[0] if len(views) == 1 else torch.cat(views))


def _pooled_features(resnet: Any, x: torch.Tensor) -> torch.Tensor:
    """`resnet.forward_head(x)`, with no copy of the mean's gradient and no cast of the bias."""
    if resnet.drop_rate or resnet.global_pool.pool_type != "avg":
        return resnet.forward_head(x)
    pooled, last = F.avg_pool2d(x, x.shape[2:]).flatten(1), resnet.fc
    if type(last) is not nn.Linear or last.bias is None:
        return last(pooled)
    return F.linear(pooled, last.weight) + last.bias


def resnet_forward(
    resnet: Any,
    views: torch.Tensor | StemInput,
    *,
    peers: Peers | None,
    convolve: Convolve = nn.Conv2d.forward,
) -> torch.Tensor:
    (images,) = views if isinstance(views, StemInput) else _stem_input(resnet, [views])
    x = stem_conv(images, resnet.conv1.weight) if isinstance(images, Folded) else resnet.conv1(images)
    x, shortcut = batch_norm_relu_pool(x, resnet.bn1, resnet.maxpool, peers)
    for block in _blocks(resnet):
        layers = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
        if isinstance(block, Bottleneck):
            layers.append((block.conv3, block.bn3))
        for conv, norm in layers[:-1]:
            x = batch_norm(convolve(conv, x), norm, relu=True, peers=peers)
        shortcut_norm = None
        if block.downsample is not None:
            conv, shortcut_norm = block.downsample
            shortcut = convolve(conv, shortcut)
        conv, norm = layers[-1]
        x, shortcut = batch_norm_add_relu(convolve(conv, x), norm, shortcut, peers, shortcut_norm)
    return padded(resnet, _pooled_features(resnet, x))


@dataclass(frozen=True)
class FusedResNet:
    """A pass that also says how to `join` its views, so that an encoder can do that once for several."""

    resnet: nn.Module
    peers: Peers | None
    convolve: Convolve

    def join(self, views: Sequence[torch.Tensor]) -> StemInput:
        return _stem_input(self.resnet, views)

    def __call__(self, images: torch.Tensor | StemInput) -> torch.Tensor:
        # Frozen copies keep float32 weights for autocast to cast, and have no gradients to overlap.
        convolve = self.convolve if self.resnet.training else nn.Conv2d.forward
        return resnet_forward(self.resnet, images, peers=self.peers, convolve=convolve)
