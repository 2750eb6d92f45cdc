"""The lean and fused passes against timm's own, in float64."""

import copy
from collections import Counter
from functools import partial

import pytest
import timm
import torch

from fastecb.engine.models.forward.resnet import is_plain_resnet, resnet_forward
from fastecb.engine.models.forward.vit import is_plain_vit, vit_forward
from fastecb.engine.models.padding import pad_features_to
from fastecb.kernels.launch import record_launches

SMALL = {"embed_dim": 24, "depth": 3, "num_heads": 2, "img_size": 32}
VITS = {
    "layer scale": ("vit_small_patch14_dinov2", {}),
    "and registers": ("vit_small_patch14_reg4_dinov2", {}),
    "embedded registers": ("vit_tiny_patch16_224", {"reg_tokens": 2, "num_classes": 5}),
    "deit3": ("deit3_small_patch16_224", {"depth": 2, "num_classes": 5}),
}


def randomised(model, device):
    """LayerScale starts near zero, and biases at zero, which would hide a mistake in either."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.to(device, torch.float64)


def assert_same_values_and_gradients(forward, model, device):
    images = torch.randn((3, 3, 32, 32), dtype=torch.float64).to(device)
    theirs = copy.deepcopy(model)
    features, expected = forward(model, images), theirs(images)
    torch.testing.assert_close(features, expected, rtol=1e-10, atol=1e-11)
    upstream = torch.randn(expected.shape, dtype=torch.float64).to(device)
    features.backward(upstream)
    expected.backward(upstream)
    ours, plain = ({name: p.grad for name, p in net.named_parameters()} for net in (model, theirs))
    assert all(grad.any() for grad in plain.values())
    torch.testing.assert_close(ours, plain, rtol=1e-9, atol=1e-10)
    return features


@pytest.mark.parametrize("fused", [False, True], ids=["lean", "fused"])
@pytest.mark.parametrize("kind", VITS)
def test_vit_passes(kind, fused, kernel_device):
    name, kwargs = VITS[kind]
    vit = randomised(timm.create_model(name, **SMALL | kwargs), kernel_device)
    pad_features_to(vit, 30)
    assert is_plain_vit(vit)
    features = assert_same_values_and_gradients(partial(vit_forward, fused=fused), vit, kernel_device)
    assert features.shape == (3, 30)


def test_the_fused_resnet_pads_its_pooled_features(kernel_device):
    resnet = timm.create_model("resnet18", layers=[1] * 4, channels=[64, 8, 8, 8], num_classes=0)
    pad_features_to(randomised(resnet, kernel_device), 11)
    assert is_plain_resnet(resnet)
    images = torch.randn((3, 3, 16, 16), dtype=torch.float64).to(kernel_device)
    features = resnet_forward(resnet, images, peers=None)
    torch.testing.assert_close(features, resnet(images), rtol=1e-9, atol=1e-9)
    assert features.shape == (3, 11) and features[:, :8].any() and not features[:, 8:].any()


def test_layer_scale_adds_no_kernel_to_the_fused_blocks():
    def launches(**kwargs):
        with torch.device("meta"), record_launches() as recorded:
            vit = timm.create_model("vit_tiny_patch16_224", **SMALL, **kwargs)
            vit_forward(vit, torch.empty(2, 3, 32, 32), fused=True).sum().backward()
        return Counter(launch.kernel.fn.__name__ for launch in recorded)

    scaled = launches(init_values=0.1)
    assert scaled == launches() and scaled["layer_norm_backward"] == 2 * SMALL["depth"] + 1
