"""The encoders' and the optimiser's kernels against the torch modules that they replace."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastecb.kernels.network.attention_heads import query_key_value
from fastecb.kernels.network.batch_norm import batch_norm, batch_norm_add_relu
from fastecb.kernels.network.gelu import bias_gelu
from fastecb.kernels.network.layer_norm import add_layer_norm
from fastecb.kernels.network.stem_conv import fold, stem_conv
from fastecb.kernels.network.stem_pool import batch_norm_relu_pool

# bf16 has 8 bits, and the interpreter truncates to them where a GPU rounds.
TOLERANCES = {torch.float64: 1e-12, torch.bfloat16: 2e-2}
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def randomised(module):
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(torch.randn_like(tensor).bfloat16())
    return module


def assert_same(fused, plain, module, shapes, dtype, device):
    """Outputs, gradients and buffers of `fused` in `dtype` follow those of `plain` in float64."""
    torch.manual_seed(0)
    randomised(module)
    inputs = [(torch.randn(shape) + 0.5).bfloat16() for shape in shapes]
    outcomes = []
    for function, kind in ((fused, dtype), (plain, torch.float64)):
        layer = copy.deepcopy(module).to(device, torch.promote_types(kind, torch.float32))
        leaves = [x.to(device, kind, copy=True).requires_grad_() for x in inputs]
        with torch.autocast(device.type, torch.bfloat16, enabled=kind == torch.bfloat16):
            outputs = function(layer, *leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        torch.autograd.backward(outputs, [torch.randn(y.shape).bfloat16().to(y) for y in outputs])
        grads = [leaf.grad for leaf in (*leaves, *layer.parameters()) if leaf.grad is not None]
        outcomes.append([*outputs, *grads, *layer.buffers()])
    for ours, expected in zip(*outcomes, strict=True):
        assert ours.shape == expected.shape
        assert (ours.double() - expected).norm() <= TOLERANCES[dtype] * expected.double().norm()


def image_shapes(device):
    large = [(16, 64, 56, 56), (8, 2048, 7, 7)] if device.type == "cuda" else []
    return [(3, 5, 7, 6), (2, 72, 4, 5), *large]


@both_dtypes
@pytest.mark.parametrize("relu", [False, True])
def test_batch_norm(relu, dtype, kernel_device):
    for shape in image_shapes(kernel_device):
        assert_same(
            lambda norm, x: batch_norm(x, norm, relu=relu),
            lambda norm, x: norm(x).relu() if relu else norm(x),
            nn.BatchNorm2d(shape[1]), [shape], dtype, kernel_device,
        )  # fmt: skip


@both_dtypes
def test_batch_norm_with_a_shortcut(dtype, kernel_device):
    for shape in image_shapes(kernel_device):
        assert_same(
            lambda norm, x, shortcut: batch_norm_add_relu(x, norm, shortcut),
            lambda norm, x, shortcut: ((norm(x) + shortcut).relu(),) * 2,
            nn.BatchNorm2d(shape[1]), [shape, shape], dtype, kernel_device,
        )  # fmt: skip


@both_dtypes
@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2, ceil_mode=True)], ids=["timm", "authors"]
)
def test_stem_pool(pool, dtype, kernel_device):
    for shape in image_shapes(kernel_device)[:3:2]:
        assert_same(
            lambda norm, x: batch_norm_relu_pool(x, norm, pool),
            lambda norm, x: (pool(norm(x).relu()),) * 2,
            nn.BatchNorm2d(shape[1]), [shape], dtype, kernel_device,
        )  # fmt: skip


@both_dtypes
def test_stem_conv(dtype, kernel_device):
    assert_same(
        lambda conv, x: stem_conv(fold(x.split(1)), conv.weight),
        lambda conv, x: conv(x.detach()),
        nn.Conv2d(3, 8, 7, 2, 3, bias=False), [(2, 3, 12, 9)], dtype, kernel_device,
    )  # fmt: skip


@both_dtypes
@pytest.mark.parametrize("shape", [(3, 5, 24), (1, 5, 768)], ids=str)
def test_add_layer_norm(shape, dtype, kernel_device):
    def plain(layers, stream, branch):
        summed = stream + branch + layers[0].bias
        return summed, layers[1](summed)

    assert_same(
        lambda layers, stream, branch: add_layer_norm(stream, branch, layers[0].bias, layers[1]),
        plain, nn.Sequential(nn.Linear(1, shape[-1]), nn.LayerNorm(shape[-1], 1e-6)),
        [shape, shape], dtype, kernel_device,
    )  # fmt: skip


@both_dtypes
@pytest.mark.parametrize("shape", [(3, 5, 24), (1, 9, 384)], ids=str)
def test_add_layer_norm_with_a_layer_scale(shape, dtype, kernel_device, monkeypatch):
    def plain(layers, stream, branch):
        summed = stream + (branch + layers[0].bias) * layers[0].weight
        return summed, layers[1](summed)

    monkeypatch.setattr("fastecb.kernels.network.tiling.PROGRAMS", 2)
    assert_same(
        lambda layers, *inputs: add_layer_norm(*inputs, layers[0].bias, layers[1], layers[0].weight),
        plain, nn.Sequential(nn.LayerNorm(shape[-1]), nn.LayerNorm(shape[-1], 1e-6)),
        [shape, shape], dtype, kernel_device,
    )  # fmt: skip


def test_without_a_layer_scale_the_branch_is_not_kept(kernel_device):
    stream, branch = torch.randn((2, 3, 8), device=kernel_device).requires_grad_()
    norm = nn.LayerNorm(8, device=kernel_device)
    summed, _ = add_layer_norm(stream, branch, norm.bias, norm)
    kept = [tensor.data_ptr() for tensor in summed.grad_fn.saved_tensors if tensor is not None]
    assert kept == [summed.data_ptr(), norm.weight.data_ptr()]


@both_dtypes
def test_bias_gelu(dtype, kernel_device):
    assert_same(
        lambda linear, x: bias_gelu(x, linear.bias),
        lambda linear, x: F.gelu(x + linear.bias),
        nn.Linear(1, 300), [(2, 7, 300)], dtype, kernel_device,
    )  # fmt: skip


@both_dtypes
def test_query_key_value(dtype, kernel_device):
    assert_same(
        lambda linear, x: query_key_value(x, linear, 3),
        lambda linear, x: tuple(y.unflatten(-1, (3, 8)).transpose(1, 2) for y in linear(x).chunk(3, -1)),
        nn.Linear(24, 72), [(2, 5, 24)], dtype, kernel_device,
    )  # fmt: skip
