"""Launches every network kernel at the paper's sizes, on meta tensors, for compiling."""

import torch
from torch import nn

from fastecb.engine.execution.tuning.choice import VARIANTS
from fastecb.kernels.network.attention_heads import query_key_value
from fastecb.kernels.network.batch_norm import batch_norm, batch_norm_add_relu
from fastecb.kernels.network.gelu import bias_gelu
from fastecb.kernels.network.head_losses import cosine_cross_entropy, cosine_discrepancy
from fastecb.kernels.network.layer_norm import Branch, add_layer_norm, add_two_layer_norm, peek_layer_norm
from fastecb.kernels.network.stem_conv import fold, stem_conv
from fastecb.kernels.network.stem_pool import batch_norm_relu_pool
from fastecb.kernels.network.variants import Variant, using_variant


def launch_all(dtype=torch.bfloat16):
    wide = torch.promote_types(dtype, torch.float32)

    def leaf(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    with torch.device("meta"):
        norm, x = nn.BatchNorm2d(64, dtype=wide), leaf(64, 64, 56, 56)
        tokens, stream, bias = leaf(64, 197, 768), leaf(64, 197, 768, dtype=wide), leaf(768, dtype=wide)
        outputs = [
            batch_norm(x, norm, relu=True),
            *batch_norm_add_relu(x, norm, x),
            *batch_norm_add_relu(x, norm, x, None, norm),
            *batch_norm_relu_pool(
                stem_conv(fold([leaf(64, 3, 224, 224)]), leaf(64, 3, 7, 7)), norm, nn.MaxPool2d(3, 2, 1)
            ),
            *add_layer_norm(stream, tokens, bias, nn.LayerNorm(768, dtype=wide)),
            *add_layer_norm(stream, tokens, bias, nn.LayerNorm(768, dtype=wide), bias),
            *add_layer_norm(
                stream[..., :384], tokens[..., :384], bias[:384], nn.LayerNorm(384, dtype=wide), bias[:384]
            ),
            *add_layer_norm(stream[:1], tokens, None, nn.LayerNorm(768, dtype=wide)),
            *add_layer_norm(stream, tokens, bias, nn.LayerNorm(768, dtype=wide), first_only=True),
            bias_gelu(leaf(64, 197, 3072), leaf(3072, dtype=wide)),
            *query_key_value(tokens, nn.Linear(768, 2304, dtype=dtype), 12),
        ]
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
        for branch in (Branch(tokens, bias, None), Branch(tokens, bias, bias)):
            peek_layer_norm(stream, branch, nn.LayerNorm(768, dtype=wide))
            add_two_layer_norm(stream, branch, branch, nn.LayerNorm(768, dtype=wide))
            add_two_layer_norm(stream, branch, branch, nn.LayerNorm(768, dtype=wide), first_only=True)
        for classes in (31, 65, 126, 345):
            head = leaf(64, 512, dtype=wide), leaf(classes, 512, dtype=wide)
            cosine_cross_entropy(*head, torch.empty(64, dtype=torch.int64), 20).backward()
            for changed in head:
                cosine_discrepancy(*head, *head, 20).backward(inputs=[changed])


def launch_resnet_layers():
    """Batch norm at both ends of a ResNet-50, in each variant that tuning tries, and frozen."""
    for changes in ({}, VARIANTS["wide_norm_tiles"], VARIANTS["small_norm_programs"]):
        with torch.device("meta"), using_variant(Variant(**changes)):
            for shape in ((64, 64, 56, 56), (64, 2048, 7, 7)):
                norm, x = nn.BatchNorm2d(shape[1]), torch.empty(shape, dtype=torch.bfloat16).requires_grad_()
                outputs = [batch_norm(x, norm, relu=True), *batch_norm_add_relu(x, norm, x)]
                if shape[1] == 64:
                    outputs += batch_norm_relu_pool(x, norm, nn.MaxPool2d(3, 2, 1))
                torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    with torch.device("meta"), torch.no_grad():
        norm, x = nn.BatchNorm2d(64).eval(), torch.empty((64, 64, 56, 56), dtype=torch.bfloat16)
        batch_norm_add_relu(x, norm, x)
        batch_norm_relu_pool(x, norm, nn.MaxPool2d(3, 2, 1))


def launch_all_in_float64():
    launch_all(torch.float64)
