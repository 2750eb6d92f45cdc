"""timm's plain ViT with a last block that computes only the class token, and optionally fused."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, LayerNorm, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, LayerScale, VisionTransformer
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastecb.engine.models.normalization import renormalized
from fastecb.engine.models.padding import padded
from fastecb.kernels.network.attention_heads import query_key_value
from fastecb.kernels.network.class_token import class_query_key_value
from fastecb.kernels.network.gelu import bias_gelu
from fastecb.kernels.network.layer_norm import (
    WIDEST,
    Branch,
    add_layer_norm,
    add_two_layer_norm,
    peek_layer_norm,
)

_BLOCK_PARTS = {
    Block, Attention, Mlp, LayerNorm, LayerScale, nn.LayerNorm, nn.Linear, nn.GELU, nn.Identity, nn.Dropout,
}  # fmt: skip
_BLOCK_PARAMETERS = {
    f"{layer}.{kind}"
    for layer in ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
    for kind in ("weight", "bias")
}
_LAYER_SCALES = {"ls1.gamma", "ls2.gamma"}
_BACKENDS_FOR_ONE_QUERY = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _is_plain_block(block: Any) -> bool:
    return (
        all(type(part) in _BLOCK_PARTS for part in block.modules())
        and {name for name, _ in block.named_parameters()} - _LAYER_SCALES == _BLOCK_PARAMETERS
        and sum(isinstance(part, nn.LayerNorm) for part in block.modules()) == 2
        and not any(part.p for part in block.modules() if isinstance(part, nn.Dropout))
        and getattr(block.mlp.act, "approximate", None) == "none"
    )


def is_plain_vit(vit: Any) -> bool:
    """Whether the passes below compute what this model does."""
    return (
        type(vit) is VisionTransformer
        and vit.global_pool == "token"
        and vit.attn_pool is None
        and vit.embed_dim <= WIDEST
        and type(vit.patch_embed) is PatchEmbed
        and vit.patch_embed.flatten
        and not vit.patch_embed.dynamic_img_pad
        and all(_is_plain_block(block) for block in vit.blocks)
    )


def _patches(vit: Any, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Patches do not overlap, so their convolution is one matrix product, which cuDNN does not see.

    Returns a view of (images, down, across, height, width, channels), and the matrix.
    """
    projection = vit.patch_embed.proj
    height, width = projection.kernel_size
    patches = images.permute(0, 2, 3, 1).unfold(1, height, height).unfold(2, width, width)
    return patches.permute(0, 1, 2, 4, 5, 3), projection.weight.permute(0, 2, 3, 1).flatten(1)


def _project(vit: Any, images: torch.Tensor) -> torch.Tensor:
    patches, weight = _patches(vit, images)
    return F.linear(patches.flatten(3).flatten(1, 2), weight, vit.patch_embed.proj.bias)


def _embed(vit: Any, tokens: torch.Tensor) -> torch.Tensor:
    return vit.norm_pre(vit.patch_drop(vit._pos_embed(vit.patch_embed.norm(tokens))))


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    # cuDNN's attention has been reported to give NaN gradients for a single query.
    with sdpa_kernel(_BACKENDS_FOR_ONE_QUERY) if query.shape[-2] == 1 else nullcontext():
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def _class_token_block(block: Any, stream: torch.Tensor, normed: torch.Tensor) -> torch.Tensor:
    """The class token comes first. Register tokens, like patches, are only attended to.

    With one query, no token needs its key or value: the query goes back through the keys' weights, and
    the tokens are mixed before the values' are applied.
    """
    attention = block.attn
    to_query, to_key, to_value = attention.qkv.weight.unflatten(0, (3, attention.num_heads, -1))
    query_bias, _, value_bias = attention.qkv.bias.view(3, attention.num_heads, -1)
    query = (torch.einsum("iw,hdw->ihd", normed[:, 0], to_query) + query_bias) * attention.scale
    # The keys' bias moves all scores alike, so its gradient is zero.
    scores = torch.einsum("ihd,hdw->ihw", query, to_key) @ normed.mT
    mixed = torch.einsum("ihw,hdw->ihd", scores.softmax(-1) @ normed, to_value) + value_bias
    token = stream[:, :1] + block.ls1(attention.proj(mixed.flatten(1)[:, None]))
    return token + block.ls2(block.mlp(block.norm2(token)))


def _fused_embed(vit: Any, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The stream and its first norm. Bias, positions and prefix tokens are one table for all images."""
    bias, norm, prefix = vit.patch_embed.proj.bias, vit.blocks[0].norm1, vit.num_prefix_tokens
    between = vit.patch_embed.norm, vit.patch_drop, vit.norm_pre
    if bias is None or vit.pos_drop.p or any(type(part) is not nn.Identity for part in between):
        tokens = _project(vit, images)
        stream = _embed(vit, tokens)
        return stream, norm(stream).to(tokens.dtype)
    patches, weight = _patches(vit, images)
    table = vit._pos_embed(bias.expand(1, patches.shape[1] * patches.shape[2], -1))
    rows = images.new_empty((len(images), table.shape[1], weight.shape[1]))
    rows[:, :prefix].zero_()
    rows[:, prefix:].view(patches.shape).copy_(patches)
    return add_layer_norm(table, F.linear(rows, weight), None, norm)


def _gamma(layer_scale: nn.Module) -> torch.Tensor | None:
    return getattr(layer_scale, "gamma", None)


def _fused_mlp(block: Any, normed: torch.Tensor) -> Branch:
    mlp = block.mlp
    hidden = bias_gelu(F.linear(normed, mlp.fc1.weight), mlp.fc1.bias)
    return Branch(F.linear(hidden, mlp.fc2.weight), mlp.fc2.bias, _gamma(block.ls2))


def _add(
    stream: torch.Tensor, branch: Branch, norm: nn.LayerNorm, first_only: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    return add_layer_norm(stream, branch.product, branch.bias, norm, branch.scale, first_only=first_only)


def _fused_attention(block: Any, parts: tuple[torch.Tensor, ...]) -> Branch:
    projection = block.attn.proj
    return Branch(F.linear(_attend(*parts), projection.weight), projection.bias, _gamma(block.ls1))


def _fused_block(
    block: Any, qkv_bias: torch.Tensor, next_norm: nn.LayerNorm, stream: torch.Tensor, normed: torch.Tensor,
    first_only: bool,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """Each bias is added by the kernel that reads the product, which then sums its gradient for free."""
    attended = _fused_attention(
        block, query_key_value(normed, block.attn.qkv, block.attn.num_heads, qkv_bias)
    )
    if not torch.is_grad_enabled():  # only backward needs the stream between the two branches
        normed = peek_layer_norm(stream, attended, block.norm2)
        return add_two_layer_norm(
            stream, attended, _fused_mlp(block, normed), next_norm, first_only=first_only
        )
    stream, normed = _add(stream, attended, block.norm2)
    return _add(stream, _fused_mlp(block, normed), next_norm, first_only)


def _fused_features(
    vit: Any, qkv_bias: torch.Tensor, stream: torch.Tensor, normed: torch.Tensor
) -> torch.Tensor:
    """The last block and what follows it, for the class token alone."""
    block = vit.blocks[-1]
    parts = class_query_key_value(normed, block.attn.qkv, block.attn.num_heads, qkv_bias)
    token, normed = _add(stream[:, :1], _fused_attention(block, parts), block.norm2)
    branch = _fused_mlp(block, normed)
    is_affine = type(vit.norm) in (LayerNorm, nn.LayerNorm) and vit.norm.bias is not None
    if is_affine and _has_plain_head(vit):
        return _head(vit, _add(token, branch, vit.norm)[1])
    return _head(vit, vit.norm(token + block.ls2(branch.product + block.mlp.fc2.bias)))


def _has_plain_head(vit: Any) -> bool:
    return type(vit.fc_norm) is nn.Identity and type(vit.head) is nn.Linear and vit.head.bias is not None


def _head(vit: Any, token: torch.Tensor) -> torch.Tensor:
    """The bias stays out of autocast on both paths, or the step check would find its rounding a gap."""
    if not _has_plain_head(vit):
        return vit.forward_head(token)
    return F.linear(vit.head_drop(token.squeeze(1)), vit.head.weight) + vit.head.bias


def vit_forward(vit: Any, images: torch.Tensor, *, fused: bool) -> torch.Tensor:
    *blocks, last = vit.blocks
    images = renormalized(vit, images)
    if not fused:
        stream = _embed(vit, _project(vit, images))
        for block in blocks:
            stream = block(stream)
        return padded(vit, _head(vit, vit.norm(_class_token_block(last, stream, last.norm1(stream)))))
    stream, normed = _fused_embed(vit, images)
    # Autocast would take a launch for each.
    qkv_biases = torch.stack([block.attn.qkv.bias.detach() for block in vit.blocks]).to(normed.dtype)
    for block, bias, following in zip(blocks, qkv_biases[:-1], vit.blocks[1:], strict=True):
        stream, normed = _fused_block(block, bias, following.norm1, stream, normed, following is last)
    return padded(vit, _fused_features(vit, qkv_biases[-1], stream, normed))
