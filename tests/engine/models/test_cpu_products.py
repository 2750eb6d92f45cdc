"""The CPU's linear layers and attention against torch's own in float64."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastecb.engine.models.forward.cpu import with_cpu_products
from fastecb.engine.models.forward.selection import choose_forward

NETS = {
    "vit_tiny_patch16_224": {"embed_dim": 128, "depth": 3, "num_heads": 2, "img_size": 64},
    "convnext_tiny": {"dims": (16, 32, 64, 128), "depths": (1, 1, 2, 1), "ls_init_value": 1.0},
}
WIDE = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.name())
        return func(*args, **kwargs or {})


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NETS)
def test_an_encoder_is_as_close_to_float64_as_with_torchs_own_products(name, dtype):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this processor")
    torch.manual_seed(0)
    net, images = timm.create_model(name, num_classes=200, **NETS[name]), torch.randn(3, 3, 64, 64)
    exact, direction = copy.deepcopy(net).double(), torch.randn(3, 200)

    def outputs(forward, module, images):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            features = forward(images)
        gradients = torch.autograd.grad((features * direction).sum(), list(module.parameters()))
        return features, torch.cat([gradient.flatten() for gradient in gradients])

    forward = choose_forward(net, "none", lean=True, peers=None, convolve=nn.Conv2d.forward)[0]
    with Operators() as operators:
        ours = outputs(forward, net, images)
    assert "mkldnn::_linear_pointwise" in operators.names
    plain, expected = outputs(net, net, images), outputs(exact, exact, images.double())
    for each in zip(ours, plain, expected, strict=True):
        assert error(each[0], each[2]) < 2 * error(each[1], each[2])


@pytest.mark.parametrize("seed", range(12))
def test_a_linear_layer_of_any_layout_has_torchs_gradients_of_first_and_second_order(seed):
    torch.manual_seed(seed)
    x = [torch.randn(130), torch.randn(130, 7).T, torch.randn(2, 5, 260)[..., ::2], torch.randn(0, 130)]
    weight = [torch.randn(140, 130), torch.randn(130, 140).T, torch.randn(140, 200)[:, :130]]
    bias = [torch.randn(140), torch.randn(280)[::2]]
    leaves = [x[seed % 4], weight[seed % 3], bias[seed // 6]]

    def derivatives(linear, leaves):
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        result = linear(leaves)
        first = torch.autograd.grad(result.square().mean(-1).sum(), leaves, create_graph=True)
        return result, *first, *torch.autograd.grad(first[0].square().sum(), leaves)

    ours = derivatives(with_cpu_products(lambda parts: F.linear(*parts), WIDE), leaves)
    expected = derivatives(lambda parts: F.linear(*parts), [leaf.double() for leaf in leaves])
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"scale": 0.0}, {"attn_mask": torch.eye(9, dtype=torch.bool)}], ids=str
)
def test_attention_with_any_option_is_torchs_own(options):
    def attend(parts):
        return F.scaled_dot_product_attention(*parts, **options)

    parts = torch.randn((3, 2, 2, 9, 8), generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(with_cpu_products(attend, WIDE)(parts), attend(parts))
