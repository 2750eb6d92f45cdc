"""The fused ResNet's frozen pass, and the inputs that its encoder keeps, in float64."""

import copy

import pytest
import timm
import torch
from torch import nn

from fastecb.engine.models.encoder import Encoder
from fastecb.engine.models.forward.frozen import frozen_forward
from fastecb.engine.models.forward.resnet import FusedResNet
from fastecb.kernels.launch import CompileError, record_launches, uses_kernels
from fastecb.kernels.network.variants import Variant, using_variant


def small_resnet(device, name="resnet18"):
    torch.manual_seed(0)
    sizes = {"layers": [1] * 4, "channels": [8] * 4, "num_classes": 5, "zero_init_last": False}
    resnet = timm.create_model(name, **sizes).to(device, torch.float64)
    nn.init.normal_(resnet.fc.bias)
    return resnet


def images(device, count=2):
    return torch.randn((count, 3, 10, 10), dtype=torch.float64).to(device)


def fused_encoder(resnet):
    encoder = Encoder(resnet, torch.float64, lean=True)
    encoder.forward = FusedResNet(resnet, None, nn.Conv2d.forward)
    return encoder


def test_a_frozen_pass_follows_the_weights_as_they_are_now(kernel_device):
    resnet, views = small_resnet(kernel_device, "resnet26").eval(), images(kernel_device)
    forward = frozen_forward(resnet)
    for _ in range(2):
        with record_launches() as launches:
            features = forward(views)
        torch.testing.assert_close(features, resnet(views), rtol=1e-11, atol=1e-12)
        assert launches and not features.requires_grad
        for tensor in resnet.state_dict().values():
            if tensor.is_floating_point():
                tensor.data.add_(0.1 * torch.rand_like(tensor))  # unmarked, as our kernels' writes are


def test_a_frozen_pass_that_cannot_compile_is_timms(kernel_device, monkeypatch):
    def fail(*_, **__):
        raise CompileError("planted")

    monkeypatch.setattr("fastecb.kernels.launch._enabled", True)  # so that it is put back
    monkeypatch.setattr("fastecb.kernels.network.stem_conv.launch", fail)
    resnet, views = small_resnet(kernel_device).eval(), images(kernel_device)
    assert torch.equal(frozen_forward(resnet)(views), resnet(views)) and not uses_kernels(views)


def test_views_are_folded_once_for_a_step_unless_written_to():
    encoder, (first, second) = fused_encoder(small_resnet("meta")), (images("meta"), images("meta"))

    def folds(*views):
        with record_launches() as launches:
            encoder.frozen(*views)
        return sum(launch.kernel.fn.__name__ == "_fold" for launch in launches)

    assert [folds(first, second), folds(first, second), folds(second, first)] == [2, 0, 2]
    encoder.forget_features()
    assert folds(first, second) == 0
    encoder.forget()
    assert folds(first, second) == 2
    first.mul_(2)
    assert folds(first, second) == 2
    encoder.module.eval()
    assert [folds(first), folds(first)] == [1, 1]


@pytest.mark.parametrize("to_images", [False, True], ids=["as a variant", "for the images' gradient"])
def test_with_the_vendors_stem(to_images, kernel_device):
    resnet, outcomes = small_resnet(kernel_device), []
    views, plain = images(kernel_device, 4).requires_grad_(to_images), copy.deepcopy(resnet)
    with using_variant(Variant(folded_stem=to_images)):
        ours = fused_encoder(resnet)(*views.split(2))
    for net, features in ((resnet, ours), (plain, plain(views))):
        wanted = [*net.parameters(), *([views] if to_images else [])]
        outcomes.append((features, torch.autograd.grad(features.square().sum(), wanted)))
    torch.testing.assert_close(*outcomes, rtol=1e-8, atol=1e-9)
